"""The search space of a define-by-run function.

Each name is one parameter, whose range spans those of all its `suggest_*` calls. Running the
function on a point determines which parameters are active, and their ranges at that point.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Collection, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from kendo_tune.space.config_parser import TRIAL_INDEX_KEY, ConfigParser, ParseResult
from kendo_tune.space.define_by_run import (
    Call,
    DefineByRunTrial,
    Distribution,
    ParameterDiscovery,
    SpaceFunction,
    run_function,
)
from kendo_tune.space.domains import ChoiceDomain, NumericDomain
from kendo_tune.space.encoding import Encoding, hash_points
from kendo_tune.space.parameters import Parameter, ParameterRef, select_distinct_options
from kendo_tune.space.paths import find_path, iter_paths, unflatten_config
from kendo_tune.space.placeholders import are_equal
from kendo_tune.space.search_space import GRID_RTOL, Config, SearchSpace

_MAX_GRID_SIZE = 10**6  # the union of several grids counts as continuous if it is finer


class _ProjectedEncoding(Encoding):
    """An encoding whose `from_unit` returns only points that the function can suggest."""

    def __init__(
        self, parameters: Sequence[Parameter], project_points: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        super().__init__(parameters)
        self._project_points = project_points

    def from_unit(self, unit: np.ndarray, fixed: np.ndarray | None = None) -> np.ndarray:
        return self._project_points(super().from_unit(unit, fixed))

    def build_slice(self, unit: np.ndarray, fixed: np.ndarray, index: int) -> np.ndarray:
        value, points = super().from_unit(unit, fixed)[0, index], self.from_unit(unit, fixed)
        is_kept = points[:, index] == value
        points[:, index] = value  # for a value that none of these points can take
        return points[is_kept] if is_kept.any() else points


class FunctionSpace(SearchSpace):
    """A config has the suggested values, then the returned ones. A "/" in a name nests."""

    def __init__(self, function: SpaceFunction) -> None:
        discovery = ParameterDiscovery(function)
        distributions = {name: list(d.values()) for name, d in discovery.distributions.items()}
        super().__init__({name: _merge_distributions(d) for name, d in distributions.items()})
        self.definition = self._function = function
        self.required_names = [name for name in distributions if name in discovery.required_names]
        self._returned_keys = discovery.returned_keys
        self._index_by_name = {name: index for index, name in enumerate(distributions)}
        # By name, the index in the call's choices of each option, which may be sorted.
        self._choice_indices = {
            parameter.name: select_distinct_options(choices, parameter.ordered)
            for parameter, (first, *_) in zip(self.parameters, distributions.values(), strict=True)
            if (choices := first.choices)
        }
        is_static = len(self.required_names) == len(distributions) and all(
            len(group) == 1 and (group[0].choices or group[0].value_count == size)
            for group, size in zip(distributions.values(), self.encoding.sizes, strict=True)
        )
        if not is_static:
            self.encoding = _ProjectedEncoding(self.parameters, self._project_points)

    def _run_function(self, point: np.ndarray, number: int = 0) -> DefineByRunTrial:
        """Run the function on the values of `point`, each moved into the range of its call."""
        values = point.tolist()

        def select_value(name: str, distribution: Distribution, calls: dict[str, Call]) -> float:
            index = self._index_by_name.get(name)
            if index is None or math.isnan(values[index]):
                # Missing, or in a branch that discovery did not reach: a function of the calls.
                seed = repr([name, *(call.value for call in calls.values())])
                return distribution.from_unit(random.Random(seed).random())
            value = values[index]
            if distribution.choices:
                return self._choice_indices[name][int(value)]
            if distribution.low <= value <= distribution.high:
                return distribution.round_value(value)
            # Rescale the value, since clipping would concentrate the samples on a bound.
            return distribution.from_unit(float(self.encoding.to_unit(point)[index]))

        return run_function(self._function, select_value, number)

    def _get_trial_point(self, trial: DefineByRunTrial, point: np.ndarray) -> np.ndarray:
        """Return the values that `trial` took from `point`, with NaN for the other parameters."""
        projected = np.full(len(point), np.nan)
        for name, (distribution, value) in trial.calls.items():
            index = self._index_by_name.get(name)
            if index is not None and not math.isnan(point[index]):
                projected[index] = point[index] if distribution.choices else value
        return projected

    def _project_points(self, points: np.ndarray) -> np.ndarray:
        projected = [self._get_trial_point(self._run_function(point), point) for point in points]
        return np.reshape(projected, points.shape)

    def enumerate_points(self) -> np.ndarray:
        """Return the distinct points. `size` is only an upper bound on their number."""
        points = super().enumerate_points()
        if isinstance(self.encoding, _ProjectedEncoding):
            points = self._project_points(points)
        return points[list({key: row for row, key in enumerate(hash_points(points))}.values())]

    def _get_values(self, point: np.ndarray, names: Collection[str] = ()) -> Config:
        """Return the flat values of the parameters that have one or that are in `names`."""
        values = point.tolist()
        return {
            name: self._fill_template(ParameterRef(index), values)
            for name, index in self._index_by_name.items()
            if name in names or not math.isnan(values[index])
        }

    def to_unresolved_config(self, point: np.ndarray) -> Config:
        return unflatten_config(self._get_values(point))

    def to_config(self, point: np.ndarray) -> Config:
        trial = self._run_function(point)
        # An earlier trial's values may be missing or out of range.
        values = trial.params | self._get_values(point, trial.params)
        return unflatten_config(values | trial.returned)

    def to_parsable_config(self, point: np.ndarray) -> Config:
        return unflatten_config(self._run_function(point).returned | self._get_values(point))

    def to_suggestion(self, point: np.ndarray, trial_number: int = 0) -> Config:
        trial = self._run_function(point, trial_number)
        return unflatten_config(trial.params | trial.returned)

    def match_config(self, config: Config, parser_type: type[ConfigParser]) -> ParseResult:
        values = {name: value for name in self._index_by_name for value in find_path(config, name)}
        result = super().match_config(values, parser_type)
        prefixes = tuple(f"{key}/" for key in (*values, *self._returned_keys, TRIAL_INDEX_KEY))
        for path, _ in iter_paths(config):
            if not f"{path}/".startswith(prefixes):
                result.unexpected.append(f"{path!r} is not in the space")
        return result

    def parse_configs(
        self, configs: Sequence[Config], parser_type: type[ConfigParser] = ConfigParser
    ) -> tuple[np.ndarray, list[ParseResult]]:
        points, results = super().parse_configs(configs, parser_type)
        for config, point, result in zip(configs, points, results, strict=True):
            trial = self._run_function(point)
            result.missing = [name for name in result.missing if name in trial.calls]
            if not result.errors:  # otherwise the run may have taken another branch
                self._check_against_trial(config, point, trial, result)
        return points, results

    def _check_against_trial(
        self, config: Config, point: np.ndarray, trial: DefineByRunTrial, result: ParseResult
    ) -> None:
        """Clear the inactive values of `point`, and record what the function would not suggest."""
        projected = self._get_trial_point(trial, point)
        is_inactive = np.isnan(projected)
        is_changed = ~is_inactive & ~np.isclose(projected, point, rtol=GRID_RTOL, atol=0)
        result.out_of_range = []
        for index in np.flatnonzero(is_changed):
            name = self.parameters[index].name
            low, high, step, *_ = trial.calls[name].distribution
            step_suffix = f" in steps of {step:g}" if step else ""
            result.out_of_range.append(
                f"{name!r} must be in [{low:.12g}, {high:.12g}]{step_suffix}; "
                f"got {point[index]:.12g}"
            )
        point[~is_changed] = projected[~is_changed]
        for key, expected in trial.returned.items():
            if isinstance(expected, int | float | str | None) and key not in trial.params:
                result.replaced += [
                    f"the function returns {key}={expected!r}, so it cannot be set to {value!r}"
                    for value in find_path(config, key)
                    if not are_equal(value, expected)
                ]


def _merge_distributions(distributions: Sequence[Distribution]) -> Any:
    """Return the smallest domain that contains the values of all `distributions`."""
    if distributions[0].choices:
        return ChoiceDomain(distributions[0].choices)
    low = min(distribution.low for distribution in distributions)
    high = max(distribution.round_value(distribution.high) for distribution in distributions)
    integer = all(distribution.integer for distribution in distributions)
    step = Fraction(0)
    if all(distribution.step for distribution in distributions):
        # A domain's grid passes through 0, so its step must also divide each lower bound.
        numbers = [Fraction(str(number)) for d in distributions for number in (d.low, d.step)]
        denominator = math.lcm(*(number.denominator for number in numbers))
        step = Fraction(math.gcd(*(int(number * denominator) for number in numbers)), denominator)
        if not integer and (high - low) / step > _MAX_GRID_SIZE:
            step = Fraction(0)
    # A log scale needs positive bounds, but is also right for a linear range that has them.
    log = low > step / 2 and any(distribution.log for distribution in distributions)
    return NumericDomain(low, high, step, log, integer)
