"""Run a define-by-run function with Optuna's trial interface, and discover its parameters."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from kendo_tune.space.config_parser import format_label

SpaceFunction = Callable[[Any], dict[str, Any] | None]
_BOUND_MARGIN = 1e-6  # in the unit interval; a function may fail on a bound, such as 0
# Discovery ends after this many consecutive probes without a new parameter or value.
_MAX_IDLE_PROBES, _MAX_PROBES = 300, 5000
_MAX_ENUMERATED_VALUES = 1000  # discovery tries each value of a parameter with at most this many
_MUTATION_RATES = (0.3, 1.0)  # shares of an earlier probe's values that a new probe redraws
_BOUND_PROBABILITY = 0.15  # of drawing each bound, where dependent ranges are widest


class Distribution(NamedTuple):
    """The arguments of one `suggest_*` call. A categorical one ranges over its choices' indices."""

    low: float
    high: float
    step: float = 0  # the values are low, low + step, ...; 0 if continuous
    log: bool = False
    integer: bool = False
    choices: Sequence[Any] | None = None

    @property
    def value_count(self) -> float:
        return _count_grid_values(self.low, self.high, self.step) if self.step else math.inf

    def get_grid_value(self, index: float) -> float:
        return _compute_grid_value(self.low, self.step, int(index))

    def round_value(self, value: float) -> float:
        """Return the nearest value of the distribution."""
        value = min(max(value, self.low), self.high)
        if not self.step:
            return float(value)
        return self.get_grid_value(min(round((value - self.low) / self.step), self.value_count - 1))

    def from_unit(self, unit: float) -> float:
        if not 0 < unit < 1:
            return self.round_value(self.high if unit >= 1 else self.low)
        if self.log:
            return self.round_value(self.low * (self.high / self.low) ** unit)
        if self.step:
            return self.get_grid_value(unit * self.value_count)
        return self.round_value(self.low + unit * (self.high - self.low))


@lru_cache(4096)
def _count_grid_values(low: float, high: float, step: float) -> int:
    return (Fraction(str(high)) - Fraction(str(low))) // Fraction(str(step)) + 1


@lru_cache(4096)
def _compute_grid_value(low: float, step: float, index: int) -> float:
    # In decimal arithmetic, so that 3 steps of 0.05 give 0.15 and not 0.15000000000000002.
    return float(Fraction(str(low)) + index * Fraction(str(step)))


class Call(NamedTuple):
    distribution: Distribution
    value: float  # a number, or the index of a choice


# Maps a parameter's name, its distribution and the earlier calls to the value of a `Call`.
ValueSelector = Callable[[str, Distribution, dict[str, Call]], float]


class DefineByRunTrial:
    """The part of `optuna.Trial` that defines a space."""

    def __init__(self, select_value: ValueSelector, number: int, avoids_bounds: bool) -> None:
        self._select_value, self._avoids_bounds = select_value, avoids_bounds
        self.number = number
        self.calls: dict[str, Call] = {}
        self.params: dict[str, Any] = {}
        self.user_attrs: dict[str, Any] = {}
        self.returned: dict[str, Any] = {}

    def suggest_float(
        self, name: str, low: float, high: float, *, step: float | None = None, log: bool = False
    ) -> Any:
        if step is not None and (log or not step > 0):
            raise ValueError(f"{name!r} needs a positive step and log=False, or no step")
        return self._suggest_value(name, Distribution(low, high, step or 0, log))

    def suggest_int(self, name: str, low: int, high: int, step: int = 1, log: bool = False) -> Any:
        if step < 1 or (log and step != 1):
            raise ValueError(f"{name!r} needs a positive step, which must be 1 if log=True")
        return self._suggest_value(name, Distribution(int(low), int(high), int(step), log, True))

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        choices = tuple(choices)
        if not choices:
            raise ValueError(f"{name!r} needs at least one choice")
        return self._suggest_value(name, Distribution(0, len(choices) - 1, 1, choices=choices))

    def suggest_uniform(self, name: str, low: float, high: float) -> Any:
        return self.suggest_float(name, low, high)

    def suggest_loguniform(self, name: str, low: float, high: float) -> Any:
        return self.suggest_float(name, low, high, log=True)

    def suggest_discrete_uniform(self, name: str, low: float, high: float, q: float) -> Any:
        return self.suggest_float(name, low, high, step=q)

    def set_user_attr(self, key: str, value: Any) -> None:
        self.user_attrs[key] = value

    def _suggest_value(self, name: str, distribution: Distribution) -> Any:
        if name in self.params:
            return self.params[name]
        low, high, step, log, integer, choices = distribution
        if not (isinstance(name, str) and 0 <= high - low < math.inf and (low > 0 or not log)):
            raise ValueError(
                f"{name!r} needs a str name and finite bounds with low <= high, positive if "
                f"log=True; got [{low}, {high}]"
            )
        value = self._select_value(name, distribution, self.calls)
        if self._avoids_bounds and not step and value in (low, high):
            value = distribution.from_unit(_BOUND_MARGIN if value == low else 1 - _BOUND_MARGIN)
        self.calls[name] = Call(distribution, value)
        self.params[name] = choices[int(value)] if choices else int(value) if integer else value
        return self.params[name]


def run_function(
    function: SpaceFunction, select_value: ValueSelector, number: int = 0
) -> DefineByRunTrial:
    """Return the trial of one run. After an error, retry with no continuous value on a bound."""
    for avoids_bounds in (False, True):
        trial = DefineByRunTrial(select_value, number, avoids_bounds)
        try:
            returned = function(trial)
            break
        except Exception as error:  # user code
            if avoids_bounds:
                raise ValueError(
                    f"The define-by-run function failed after suggesting {trial.params}: "
                    f"{error!r}. To exclude such configs, use constraints."
                ) from error
    if returned is not None:
        if not (isinstance(returned, dict) and all(isinstance(key, str) for key in returned)):
            raise TypeError(
                "The define-by-run function must return None or a dict with str keys; got "
                f"{returned!r}. Train in the trainable, not in this function."
            )
        trial.returned = returned
    return trial


class ParameterDiscovery:
    """Finds a function's parameters by coverage-guided random probing, with a fixed seed.

    Attributes:
        distributions: By name, in order of discovery, the distinct distributions of a parameter.
        required_names: The parameters that every probe has suggested.
        returned_keys: The keys that any probe has returned.
    """

    def __init__(self, function: SpaceFunction) -> None:
        self.distributions: dict[str, dict[tuple[Any, ...], Distribution]] = {}
        self.returned_keys: set[str] = set()
        self._rng = random.Random(0)
        self._bounds: dict[str, tuple[float, float]] = {}
        self._untried_units: dict[str, list[float]] = {}
        self._units: dict[str, float] = {}  # of the current probe, by name
        self._idle_count = 0
        seeds: list[dict[str, float]] = [{}]  # the probes that found a new parameter or range
        name_sets: list[set[str]] = []
        while self._idle_count < _MAX_IDLE_PROBES and len(name_sets) < _MAX_PROBES:
            self._idle_count += 1
            rate, seed = self._rng.choice(_MUTATION_RATES), self._rng.choice(seeds)
            self._units = {name: unit for name, unit in seed.items() if self._rng.random() > rate}
            trial = run_function(function, self._select_value)
            name_sets.append(set(trial.calls))
            self.returned_keys.update(trial.returned)
            if sum(
                self._record_call(name, call.distribution) for name, call in trial.calls.items()
            ):
                seeds.append(self._units)
        self.required_names = set.intersection(*name_sets)
        if not self.distributions:
            raise ValueError("The define-by-run function suggests no parameter.")

    def _select_value(self, name: str, distribution: Distribution, _: dict[str, Call]) -> float:
        if name not in self._untried_units:
            count = distribution.value_count
            units = [0.0, 1.0]
            if count <= _MAX_ENUMERATED_VALUES:
                units = [(index + 0.5) / count for index in range(int(count))]
            self._untried_units[name] = self._rng.sample(units, len(units))
        if name not in self._units:
            if self._untried_units[name]:
                self._units[name], self._idle_count = self._untried_units[name].pop(), 0
            else:  # `from_unit` maps the values outside [0, 1] to the bounds
                margin = _BOUND_PROBABILITY / (1 - 2 * _BOUND_PROBABILITY)
                self._units[name] = self._rng.uniform(-margin, 1 + margin)
        return distribution.from_unit(self._units[name])

    def _record_call(self, name: str, distribution: Distribution) -> bool:
        """Record a distribution, and return whether it extends the parameter's known range."""
        known = self.distributions.setdefault(name, {})
        labels = distribution.choices and format_label(distribution.choices)
        known.setdefault((*distribution[:-1], labels), distribution)
        if len(known) > 1 and (labels or next(iter(known.values())).choices):
            raise ValueError(
                f"The define-by-run function suggests the categorical parameter {name!r} with "
                "different choices or types. Use one name for each list of choices."
            )
        old_bounds = low, high = self._bounds.get(name, (math.inf, -math.inf))
        self._bounds[name] = min(low, distribution.low), max(high, distribution.high)
        return self._bounds[name] != old_bounds
