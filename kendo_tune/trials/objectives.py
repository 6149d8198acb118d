"""The objectives and outcome constraints of a search, and the scoring of one result."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import numpy as np

MAX_OBJECTIVES = 6
MAX_OUTCOME_CONSTRAINTS = 16
# Scores are clipped to this magnitude, so that their differences and squares stay finite.
MAX_ABS_VALUE = 1e150
SCOPES = ("last", "all", "avg", "last-5-avg", "last-10-avg")
# Groups: metric, comparison operator, threshold.
_CONSTRAINT_PATTERN = re.compile(
    r"\s*([^<>=]*[^<>=\s])\s*(<=|>=|<|>)\s*([-+]?[\d_.]+(?:[eE][-+]?\d+)?)\s*"
)

Names = str | Sequence[str] | None


class Outcome(NamedTuple):
    """The score `sign * metric`, which is maximised or must be at least `lower_bound`."""

    metric: str
    sign: int
    lower_bound: float = -math.inf


@dataclass(frozen=True)
class ObjectiveSpec:
    """Defines a trial's *scores*, a row of Q outcomes: K objectives, then outcome constraints.

    A score is NaN if its metric was not reported, and -inf if it was not a finite number.
    """

    ARGUMENTS: ClassVar = (
        "metric",
        "mode",
        "outcome_constraints",
        "scope",
        "time_attr",
        "cost",
        "fidelity",
        "repeats",
    )

    metrics: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    outcome_constraints: tuple[str, ...] = ()
    scope: str = "last"
    time_attr: str = "training_iteration"
    cost: str | None = None  # name of the metric that measures a trial's cost
    fidelity: str | None = None  # name of the parameter at whose upper bound scores count
    repeats: int | None = None  # the maximum number of trials of a config, whose mean counts

    @classmethod
    def parse(
        cls,
        metric: Names,
        mode: Names,
        outcome_constraints: Sequence[str] = (),
        scope: str = "last",
        time_attr: str = "training_iteration",
        cost: str | None = None,
        fidelity: str | None = None,
        repeats: int | None = None,
    ) -> ObjectiveSpec:
        """Validate the user's arguments. `metric` and `mode` may be None."""
        metrics, modes = _parse_names("metric", metric), _parse_names("mode", mode)
        if invalid_modes := [name for name in modes if name not in ("min", "max")]:
            raise ValueError(f"mode must be 'min' or 'max'; got {invalid_modes[0]!r}.")
        if (len(metrics) > 1 or len(modes) > 1) and len(metrics) != len(modes):
            raise ValueError(
                f"Expected one mode for each metric; got metric={metric!r}, mode={mode!r}."
            )
        if len(set(metrics)) < len(metrics):
            raise ValueError(f"metric lists an objective twice: {metric!r}.")
        constraints = _parse_names("outcome_constraints", outcome_constraints or None)
        if len(metrics) > MAX_OBJECTIVES or len(constraints) > MAX_OUTCOME_CONSTRAINTS:
            raise ValueError(
                f"Got {len(metrics)} objectives and {len(constraints)} outcome_constraints; the "
                f"limits are {MAX_OBJECTIVES} and {MAX_OUTCOME_CONSTRAINTS}."
            )
        _check_satisfiable([_parse_constraint(text) for text in constraints])
        scope = "all" if scope == "best" else scope
        if scope not in SCOPES:
            raise ValueError(f"scope must be 'best' or one of {SCOPES}; got {scope!r}.")
        if not isinstance(time_attr, str):
            raise TypeError(f"time_attr must be a metric name; got {time_attr!r}.")
        if not isinstance(cost, str | None):
            raise TypeError(f"cost must be a metric name; got {cost!r}.")
        if not (fidelity is None or (isinstance(fidelity, str) and fidelity)):
            raise TypeError(f"fidelity must be the name of one parameter; got {fidelity!r}.")
        if repeats is not None:
            if isinstance(repeats, bool) or not isinstance(repeats, Integral) or repeats < 1:
                raise ValueError(f"repeats must be a positive integer; got {repeats!r}.")
            repeats = int(repeats)
        return cls(metrics, modes, constraints, scope, time_attr, cost, fidelity, repeats)

    def with_defaults(self, metric: Names, mode: Names, default_metric: str) -> ObjectiveSpec:
        """Fill in missing metrics and modes from Tune's `metric` and `mode`.

        `default_metric` is the key of a trainable's bare return value. It applies if only a mode
        is known.
        """
        defaults = ObjectiveSpec.parse(metric, mode)
        for name, tune_mode in defaults._mode_by_metric.items():
            own_mode = self._mode_by_metric.get(name, tune_mode)
            if own_mode != tune_mode:
                raise ValueError(f"{name!r} has mode {own_mode!r} here and {tune_mode!r} in Tune.")
        modes = self.modes or defaults.modes
        metrics = self.metrics or defaults.metrics or (default_metric,) * len(modes)
        return replace(self, metrics=metrics, modes=modes)

    def to_arguments(self) -> dict[str, Any]:
        """Return the arguments from which `parse` builds this spec."""
        return {
            name: value or None for name, value in zip(self.ARGUMENTS, astuple(self), strict=True)
        }

    def with_overrides(self, default_metric: str, **changes: Any) -> ObjectiveSpec:
        """Apply the arguments of `parse` that are not None. None turns off `fidelity` or `repeats`.

        A known metric keeps its mode, and one that replaces `default_metric` takes over its mode.
        """
        arguments = self.to_arguments() | {
            k: v for k, v in changes.items() if v is not None or k in ("fidelity", "repeats")
        }
        if changes.get("metric") is not None and changes.get("mode") is None:
            metrics = _parse_names("metric", changes["metric"])
            known_modes = [self._mode_by_metric.get(name) for name in metrics]
            if all(known_modes):
                arguments["mode"] = known_modes
            else:
                arguments["mode"] = self.modes if self.metrics == (default_metric,) else None
        return ObjectiveSpec.parse(**arguments)

    def has_same_objectives(self, other: ObjectiveSpec) -> bool:
        return (self.metrics, self.modes) == (other.metrics, other.modes)

    @property
    def _mode_by_metric(self) -> dict[str, str]:
        return dict(zip(self.metrics, self.modes, strict=False))

    @property
    def is_complete(self) -> bool:
        return bool(self.metrics and self.modes)

    @property
    def cost_metric(self) -> str | None:
        """The metric that is recorded as a trial's cost."""
        return self.cost or ("time_total_s" if self.fidelity else None)

    @cached_property
    def outcomes(self) -> tuple[Outcome, ...]:
        signs = (1 if mode == "max" else -1 for mode in self.modes)
        objectives = map(Outcome, self.metrics, signs)
        return (*objectives, *map(_parse_constraint, self.outcome_constraints))

    @property
    def objective_count(self) -> int:
        return len(self.metrics)

    @cached_property
    def signs(self) -> np.ndarray:
        return np.array([outcome.sign for outcome in self.outcomes])

    @cached_property
    def lower_bounds(self) -> np.ndarray:
        return np.array([outcome.lower_bound for outcome in self.outcomes])

    def compute_scores(self, result: Mapping[str, Any]) -> list[float]:
        """Return the Q scores of one result."""
        scores = []
        for metric, sign, _ in self.outcomes:
            value = get_metric(result, metric)
            if value is None:
                scores.append(math.nan)
            elif math.isfinite(score := sign * to_float(value)):
                scores.append(min(max(score, -MAX_ABS_VALUE), MAX_ABS_VALUE))
            else:
                scores.append(-math.inf)
        return scores

    def get_scope(self, outcome_index: int) -> str:
        """Return an outcome's scope. Outcome constraints apply to the last value."""
        return self.scope if outcome_index < self.objective_count else "last"

    def is_feasible(self, scores: np.ndarray) -> np.ndarray:
        """Return a mask of the `(..., Q)` rows that are finite and satisfy every lower bound."""
        return (np.isfinite(scores) & (scores >= self.lower_bounds)).all(-1)


def get_metric(result: Mapping[str, Any], metric: str) -> Any:
    """Return `metric` from a flat or nested result, or None if it is absent."""
    if metric in result or "/" not in metric:
        return result.get(metric)
    for key, child in result.items():
        if isinstance(child, Mapping) and metric.startswith(f"{key}/"):
            return get_metric(child, metric.removeprefix(f"{key}/"))
    return None


def to_float(value: Any) -> float:
    """Convert a Python, NumPy or torch scalar to a float, and any other value to NaN."""
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return math.nan


def _parse_names(argument: str, value: Names) -> tuple[str, ...]:
    if value is None:
        return ()
    names = (value,) if isinstance(value, str) else value
    if not (isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names)):
        raise TypeError(f"{argument} must be a string or a list of strings; got {value!r}.")
    return tuple(names)


def _parse_constraint(text: str) -> Outcome:
    match = _CONSTRAINT_PATTERN.fullmatch(text)
    if not (match and math.isfinite(to_float(match[3]))):
        raise ValueError(f"outcome_constraints must look like 'latency_ms <= 20'; got {text!r}.")
    metric, operator, threshold = match.groups()
    sign = 1 if ">" in operator else -1
    lower_bound = sign * float(threshold)
    if "=" not in operator:  # a strict inequality excludes the threshold
        lower_bound = math.nextafter(lower_bound, math.inf)
    return Outcome(metric, sign, lower_bound)


def _check_satisfiable(constraints: list[Outcome]) -> None:
    for first in constraints:
        for second in constraints:
            are_opposed = first.metric == second.metric and first.sign != second.sign
            if are_opposed and first.lower_bound > -second.lower_bound:
                raise ValueError(f"No value of {first.metric!r} satisfies its outcome_constraints.")
