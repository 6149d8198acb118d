"""Externally evaluated trials, and the initial points of a search."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from kendo_tune.space.placeholders import resolve_placeholders
from kendo_tune.space.priors import Prior
from kendo_tune.space.sampler import Sampler
from kendo_tune.space.search_space import Config, SearchSpace
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.objectives import ObjectiveSpec, get_metric
from kendo_tune.trials.repeats import RepeatGroup

logger = logging.getLogger(__name__)

EVALUATED_ID_PREFIX = "evaluated-"  # of trials that the user passed as values or as table rows
_CONSTRAINT_VIOLATION = "the config violates a constraint"
_OUT_OF_RANGE_HINT = (
    "Use the nearest value in the space, or widen the space; for 0 on a log scale, search "
    "tune.choice([0, tune.loguniform(low, high)])."
)


class ExternalTrial(NamedTuple):
    """A trial whose results did not arrive through the searcher's hooks."""

    trial_id: str
    config: Config
    reports: Sequence[Any]  # each a result dict, a number, or one number per objective
    end_reason: EndReason
    objective: str | None = None  # the key of the search's single objective in `reports`
    group: RepeatGroup | None = None  # if it is one of several repeats of its config
    origin: tuple[str, bytes] | None = None  # its experiment's directory and pickled filesystem


def generate_evaluated_id() -> str:
    return EVALUATED_ID_PREFIX + uuid.uuid4().hex[:12]


def build_evaluated_trial(
    config: Config,
    value: Any,
    end_reason: EndReason,
    intermediate_values: Sequence[Any] | None = None,
) -> ExternalTrial:
    """Validate a config and its user-supplied values, and return them as a trial."""
    if not isinstance(config, dict):
        raise TypeError(f"An evaluated point must be a config dict; got {config!r}.")
    reports = [] if intermediate_values is None else list(intermediate_values)
    if value is not None and not (reports and np.array_equal(reports[-1], value)):
        reports.append(value)
    for report in reports:
        items = report if isinstance(report, list | tuple) else [report]
        if not all(v is None or isinstance(v, Real | Mapping) or hasattr(v, "item") for v in items):
            raise TypeError(
                "evaluated_rewards and values must be numbers, lists of numbers or result dicts; "
                f"got {report!r}."
            )
    # The trial may be buffered, so copy the dicts that a caller's loop could reuse.
    config, reports = resolve_placeholders([config, reports], {})
    return ExternalTrial(generate_evaluated_id(), config, reports, end_reason)


def split_initial_points(
    configs: Sequence[Config] | None, rewards: Sequence[Any] | None
) -> tuple[list[Config], list[ExternalTrial]]:
    """Split `points_to_evaluate` into configs to run and trials with `evaluated_rewards`."""
    configs = [] if configs is None else configs
    if not (isinstance(configs, list | tuple) and all(isinstance(c, dict) for c in configs)):
        raise TypeError(f"points_to_evaluate must be a list of config dicts; got {configs!r}.")
    if rewards is None:
        return list(configs), []
    if not hasattr(rewards, "__len__") or len(rewards) not in (0, len(configs)):
        raise ValueError(
            f"evaluated_rewards needs one entry for each of the {len(configs)} "
            f"points_to_evaluate; got {rewards!r}."
        )
    trials = [
        build_evaluated_trial(config, reward, EndReason.COMPLETED)
        for config, reward in zip(configs, rewards, strict=False)
    ]
    return list(configs[len(trials) :]), trials


def convert_to_results(trial: ExternalTrial, objectives: ObjectiveSpec) -> list[Mapping[str, Any]]:
    """Return a trial's reports as result dicts. Several bare values become steps 1, 2, ..."""
    results: list[Mapping[str, Any]] = []
    for step, report in enumerate(trial.reports, 1):
        if not isinstance(report, Mapping):
            values = report.tolist() if hasattr(report, "tolist") else report
            values = values if isinstance(values, list | tuple) else [values]
            if len(values) != objectives.objective_count:
                raise ValueError(
                    f"evaluated_rewards and values need a number for each of "
                    f"{list(objectives.metrics)}; got {report!r}."
                )
            progress = {objectives.time_attr: step} if len(trial.reports) > 1 else {}
            report = dict(zip(objectives.metrics, values, strict=True)) | progress
        elif trial.objective and objectives.objective_count == 1:
            report = {**report, objectives.metrics[0]: get_metric(report, trial.objective)}
        results.append(report)
    return results


def parse_external_configs(
    configs: Sequence[Config], space: SearchSpace, sampler: Sampler
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(n, P)` points of `configs`, and the `(n,)` mask of those in the search space."""
    points, parse_results = space.parse_configs(configs)
    in_search_space = np.ones(len(configs), bool)
    exclusion_reasons = []
    for row, parsed in enumerate(parse_results):
        errors = parsed.errors + parsed.out_of_range
        if not errors and not sampler.satisfies_constraints(points[row]):
            errors.append(_CONSTRAINT_VIOLATION)
        if errors:
            in_search_space[row] = False
            exclusion_reasons.append(errors[0])
    if exclusion_reasons:
        logger.warning(
            "%d of %d earlier trials are outside the search space (first cause: %s). They are "
            "used as training data, but cannot be the best trial.",
            len(exclusion_reasons),
            len(configs),
            exclusion_reasons[0],
        )
    return points, in_search_space


def parse_initial_points(
    configs: Sequence[Config], space: SearchSpace, sampler: Sampler
) -> list[np.ndarray]:
    """Validate `points_to_evaluate`, and return them as points with NaN for omitted values."""
    points = []
    for index, config in enumerate(configs):
        point, parsed = space.parse_config(config)
        errors = parsed.invalid + parsed.out_of_range + parsed.unexpected + parsed.replaced
        rng = np.random.default_rng(0)
        if not errors and sampler.complete_partial_point(point, set(), rng) is None:
            errors.append(_CONSTRAINT_VIOLATION)
        if errors:
            hint = f" {_OUT_OF_RANGE_HINT}" if parsed.out_of_range else ""
            raise ValueError(f"points_to_evaluate[{index}] is invalid: {'; '.join(errors)}.{hint}")
        points.append(point)
    return points


def parse_prior_point(argument: Config, space: SearchSpace, sampler: Sampler) -> np.ndarray:
    """Validate `prior`, and return its single values as a point with NaN for the others."""
    prior = Prior(space, argument)
    errors, values = prior.errors, prior.exact_values
    if not errors:
        point = sampler.complete_partial_point(values, set(), np.random.default_rng(0), prior)
        if point is None:
            errors.append(_CONSTRAINT_VIOLATION)
        else:
            errors += [
                f"{space.parameters[index].name!r} is outside the range that the define-by-run "
                "function gives it with the other values"
                for index in np.flatnonzero(abs(point - values) > 0)
            ]
    if errors:
        raise ValueError(f"prior is invalid: {'; '.join(errors)}.")
    return values
