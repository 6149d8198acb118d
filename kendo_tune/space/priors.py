"""The user's prior over the location of the optimum: one independent marginal per parameter."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from kendo_tune.space.config_parser import ParseResult, PartialConfigParser
from kendo_tune.space.domains import NORMAL_TRUNCATION_STDS, ChoiceDomain, NumericDomain
from kendo_tune.space.parameters import Parameter, ParameterRef
from kendo_tune.space.placeholders import resolve_placeholders
from kendo_tune.space.search_space import GRID_RTOL, Config, SearchSpace

_LEVELS = (np.arange(1024) + 0.5) / 1024  # the probabilities at which quantiles are tabulated
_VALUE_STD = 0.15  # of the marginal around a single value, in the unit interval
_PREFERRED_OPTION_SHARE = 0.7  # of the marginal of a single option; the rest is uniform
_UNSPECIFIED_SHRINKAGE = 4  # contracts the parameters without a prior in the prior's config
_COMPLETION_DRAWS = 32


class Marginal(NamedTuple):
    quantiles: np.ndarray  # at `_LEVELS`, as unit coordinates
    values: tuple[float, ...]  # the mode, or several equally probable entries of a point
    is_exact: bool  # whether the user gave one value rather than a domain


class Prior:
    """The marginals of a `prior` argument, and those of the space's normal domains.

    Attributes:
        marginals: By parameter index.
        errors: Why entries of the argument do not fit the space. Those entries are ignored.
        exact_values: The partial point of the argument's single values.
    """

    def __init__(self, space: SearchSpace, argument: Config | None) -> None:
        self._encoding, self._parameters = space.encoding, space.parameters
        parsed = space.match_config(argument, _PriorParser) if argument else ParseResult()
        self.errors = parsed.invalid + parsed.unexpected + parsed.replaced
        entries = {
            index: NumericDomain(parameter.low, parameter.high, bounded=False)
            for index, parameter in enumerate(space.parameters)
            if not parameter.bounded
        }
        self.marginals: dict[int, Marginal] = {}
        for index, entry in (entries | parsed.values).items():
            try:
                self.marginals[index] = self._build_marginal(index, entry)
            except ValueError as error:
                self.errors.append(str(error))
        self.exact_values, self._modes = np.full((2, len(space.parameters)), np.nan)
        for index, (_, values, is_exact) in self.marginals.items():
            self._modes[index] = values[0] if len(values) == 1 else np.nan
            self.exact_values[index] = values[0] if is_exact else np.nan

    def transform_unit(self, unit: np.ndarray) -> np.ndarray:
        """Map uniform `(n, P)` unit coordinates to those of samples from the prior."""
        unit = unit.copy()
        for index, marginal in self.marginals.items():
            levels = (unit[:, index] * len(marginal.quantiles)).astype(int)
            unit[:, index] = marginal.quantiles.take(levels, mode="clip")
        return unit

    def sample_completions(self, partial: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return points with the values of `partial`: first with the modes, then with samples."""
        encoding = self._encoding
        unit = self.transform_unit(rng.random((_COMPLETION_DRAWS, len(partial))))
        contracted = np.where(encoding.unordered, unit, 0.5 + (unit - 0.5) / _UNSPECIFIED_SHRINKAGE)
        contracted[:, list(self.marginals)] = unit[:, list(self.marginals)]
        with_modes = encoding.from_unit(
            contracted, np.where(np.isnan(partial), self._modes, partial)
        )
        return np.concatenate([with_modes, encoding.from_unit(unit, partial)])

    def _build_marginal(self, index: int, entry: Any) -> Marginal:
        """`entry` is a number, a tuple of numbers or of option indices, or a `NumericDomain`."""
        parameter = self._parameters[index]
        if isinstance(entry, NumericDomain):
            return self._build_range_marginal(index, entry)
        values = entry if isinstance(entry, tuple) else (entry,)
        values = tuple(self._validate_value(index, value) for value in values)
        unit = self._to_unit(index, np.array(values)).clip(0, 1)
        if len(values) > 1:
            quantiles = unit[(_LEVELS * len(values)).astype(int)]
        elif parameter.ordered:
            quantiles = _compute_normal_quantiles(unit[0], _VALUE_STD, 0, 1)
        else:
            uniform = (_LEVELS - _PREFERRED_OPTION_SHARE) / (1 - _PREFERRED_OPTION_SHARE)
            quantiles = np.where(uniform < 0, unit, uniform)
        return Marginal(quantiles, values, is_exact=len(values) == 1)

    def _build_range_marginal(self, index: int, domain: NumericDomain) -> Marginal:
        parameter, low, high = self._parameters[index], domain.low, domain.high
        if not low <= high:
            raise ValueError(f"{parameter.name!r} has no value in [{low}, {high}]")
        mode = math.sqrt(low * high) if domain.log else (low + high) / 2
        for value in (low, high) if domain.bounded else (mode,):
            _validate_range(parameter, value)
        if not domain.bounded:
            std = (high - low) / (2 * NORMAL_TRUNCATION_STDS)
            values = _compute_normal_quantiles(mode, std, parameter.low, parameter.high)
        elif domain.log:
            values = low * (high / low) ** _LEVELS
        else:
            values = low + (high - low) * _LEVELS
        quantiles = self._to_unit(index, values).clip(0, 1)
        if parameter.step:
            mode = min(max(self._round_value(index, mode), parameter.low), parameter.high)
        return Marginal(quantiles, (mode,), is_exact=False)

    def _validate_value(self, index: int, value: float) -> float:
        """Return `value` exactly on the parameter's grid, or raise if it is not in the space."""
        parameter, rounded = self._parameters[index], self._round_value(index, value)
        _validate_range(parameter, value)
        if not math.isclose(value, rounded, rel_tol=GRID_RTOL):
            raise ValueError(
                f"{parameter.name!r} must be a multiple of {float(parameter.step):g}; got "
                f"{value:.12g}. Use {rounded:.12g}"
            )
        return rounded

    def _round_value(self, index: int, value: float) -> float:
        point = np.full(len(self._parameters), float(value))
        return float(self._encoding.round_to_grid(point)[index])

    def _to_unit(self, index: int, values: np.ndarray) -> np.ndarray:
        points = np.full((len(values), len(self._parameters)), np.nan)
        points[:, index] = values
        return self._encoding.to_unit(points)[:, index]


def _compute_normal_quantiles(mean: float, std: float, low: float, high: float) -> np.ndarray:
    """Return the quantiles of a normal distribution that is truncated to [`low`, `high`]."""
    if not std:
        return np.full(len(_LEVELS), mean)
    start, end = ndtr((np.array([low, high]) - mean) / std)
    return np.clip(mean + std * ndtri(start + (end - start) * _LEVELS), low, high)


def _validate_range(parameter: Parameter, value: float) -> None:
    low, high = parameter.low, parameter.high
    if not parameter.bounded or low <= value <= high:
        return
    remedy = "widen the space"
    if parameter.log and value <= 0:
        domain = f"tune.choice([{value:g}, tune.loguniform({low:g}, {high:g})])"
        remedy = f"search {domain}, since a log scale cannot contain {value:g}"
    raise ValueError(
        f"{parameter.name!r} must be in [{low:.12g}, {high:.12g}]; got {value:.12g}. Use the "
        f"nearest bound, {min(max(value, low), high):.12g}, or {remedy}"
    )


class _PriorParser(PartialConfigParser):
    """Also accepts a domain in place of a value."""

    def _parse_number(self, index: int, value: Any) -> ParseResult:
        if isinstance(value, NumericDomain):
            return ParseResult({index: value})
        if not isinstance(value, ChoiceDomain):
            return super()._parse_number(index, value)
        results = [PartialConfigParser._parse_number(self, index, v) for v in value.options]
        return self._merge_options(index, results, [r.values.get(index) for r in results])

    def _parse_choice(self, index: int, value: Any) -> ParseResult:
        if isinstance(value, NumericDomain):
            results = self._match_range(index, value)
        elif isinstance(value, ChoiceDomain):
            results = [self._parse_choice(index, option) for option in value.options]
        else:
            return super()._parse_choice(index, value)
        indices = [i for result in results for i in result.values.get(index, ())]
        return self._merge_options(index, results, indices)

    def _match_range(self, index: int, domain: NumericDomain) -> list[ParseResult]:
        """Return a result for each option that is a number in `domain`, or a numeric domain."""
        results = []
        options = resolve_placeholders(self._parameters[index].options, self._objects)
        for option_index, option in enumerate(options):
            if isinstance(option, ParameterRef) and not self._parameters[option.index].options:
                results.append(ParseResult({index: (option_index,), option.index: domain}))
            elif (
                isinstance(option, int | float | np.number) and domain.low <= option <= domain.high
            ):
                results.append(ParseResult({index: (option_index,)}))
        return results

    def _merge_options(
        self, index: int, results: list[ParseResult], values: list[Any]
    ) -> ParseResult:
        merged = ParseResult()
        for result in results:
            merged.merge(result)
        if not results:
            merged.invalid.append(f"the domain has no value of {self._parameters[index].name!r}")
        if merged.invalid:
            return ParseResult(invalid=merged.invalid)
        merged.values[index] = tuple(sorted(set(values)))
        return merged
