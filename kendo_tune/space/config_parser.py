"""Parse a config into parameter values, and collect its mismatches with the space."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from kendo_tune.space.option_index import OptionIndex
from kendo_tune.space.parameters import Parameter, ParameterRef, join_path
from kendo_tune.space.placeholders import (
    Objects,
    are_equal,
    find_values,
    is_placeholder,
    is_sampled,
    is_unresolved,
    resolve_placeholders,
    select_flattened_items,
)

# Mismatch penalty of a constant that matches only by its text. Other inexact matches cost 1.
LABEL_MATCH_PENALTY = 2
TRIAL_INDEX_KEY = "__trial_index__"  # numbers the trials of one config, as under Tune's Repeater


@dataclass
class ParseResult:
    values: dict[int, Any] = field(default_factory=dict)  # by parameter index
    missing: list[str] = field(default_factory=list)  # names of parameters without a value
    invalid: list[str] = field(default_factory=list)  # values of the wrong type, unknown options
    out_of_range: list[str] = field(default_factory=list)  # numbers out of bounds or off the grid
    unexpected: list[str] = field(default_factory=list)  # unknown keys and changed constants
    replaced: list[str] = field(default_factory=list)  # values that a new trial would not receive
    # Ranks the options of a choice that all match: 0 is an exact match.
    mismatch_penalty: int = 0

    @property
    def errors(self) -> list[str]:
        """One message for each parameter that received no value."""
        return self.invalid + [f"{name!r} is missing" for name in self.missing]

    def merge(self, other: ParseResult) -> None:
        self.values |= other.values
        self.missing += other.missing
        self.invalid += other.invalid
        self.unexpected += other.unexpected
        self.replaced += other.replaced
        self.mismatch_penalty += other.mismatch_penalty


class ConfigParser:
    """Matches a config against the template of a space."""

    def __init__(
        self,
        parameters: Sequence[Parameter],
        objects: Objects,
        option_indices: Sequence[OptionIndex],
    ) -> None:
        self._parameters, self._objects, self._option_indices = parameters, objects, option_indices

    def parse_value(self, template: Any, value: Any, path: str = "") -> ParseResult:
        if isinstance(template, ParameterRef):
            if self._parameters[template.index].options:
                return self._parse_choice(template.index, value)
            return self._parse_number(template.index, value)
        if is_sampled(template):
            message = f"{path!r} is computed by sample_from, so it cannot be set to {value!r}"
            return ParseResult(replaced=[] if is_unresolved(value) else [message])
        if is_placeholder(template):
            if not is_placeholder(value):
                template = resolve_placeholders(template, self._objects)
        elif isinstance(template, dict) and isinstance(value, dict):
            return self._parse_dict(template, value, path)
        elif _is_sequence(template) and _is_sequence(value) and len(template) == len(value):
            result = ParseResult(mismatch_penalty=_compute_type_penalty(template, value))
            for index, (child, item) in enumerate(zip(template, value, strict=True)):
                result.merge(self.parse_value(child, item, join_path(path, index)))
            return result
        if are_equal(template, value):
            return ParseResult(mismatch_penalty=_compute_type_penalty(template, value))
        has_same_type_name = type(value).__name__ == type(template).__name__
        if has_same_type_name and format_label(template) == format_label(value):
            if _format_attributes(template) == _format_attributes(value):
                return ParseResult(mismatch_penalty=LABEL_MATCH_PENALTY)
            # The trainable of an earlier trial may have mutated its copy of the object.
            message = f"{path!r} has other attributes than the space's {type(value).__name__}"
            return ParseResult(replaced=[message], mismatch_penalty=LABEL_MATCH_PENALTY + 1)
        return ParseResult(
            unexpected=[f"{path!r} must equal the constant in the space; got {value!r}"]
        )

    def _parse_dict(
        self, template: dict[Any, Any], config: dict[Any, Any], path: str
    ) -> ParseResult:
        result = ParseResult()
        for key, child in template.items():
            if (number := self._read_plain_number(child, config.get(key))) is not None:
                result.values[child.index] = number
            elif values := find_values(config, key):
                value = values[0]
                if isinstance(value, dict):  # a config may mix nested and flattened keys
                    value = select_flattened_items(config, key) | value
                result.merge(self.parse_value(child, value, join_path(path, key)))
            elif isinstance(child, dict):
                result.merge(self._parse_dict(child, {}, join_path(path, key)))
            elif _contains_parameter(child):
                result.merge(self._parse_missing(child, join_path(path, key)))
            else:  # an omitted constant
                result.mismatch_penalty += 1
        for key in config.keys() - template.keys() - {TRIAL_INDEX_KEY}:
            parents = [parent for parent in template if f"{key}/".startswith(f"{parent}/")]
            message = f"{join_path(path, key)!r} is not in the space"
            if not parents:
                result.unexpected.append(message)
            elif str(key) != str(parents[0]) and not isinstance(config.get(parents[0], {}), dict):
                result.replaced.append(message)
        return result

    def _read_plain_number(self, template: Any, value: Any) -> float | None:
        """Return a number in its parameter's range: the common case, without a `ParseResult`."""
        if type(template) is not ParameterRef or type(value) not in (float, int):
            return None
        parameter = self._parameters[template.index]
        if parameter.options or not parameter.low <= value <= parameter.high:
            return None
        return float(self._adjust_number(parameter, value))

    def _adjust_number(self, parameter: Parameter, value: Any) -> Any:
        return value

    def _parse_missing(self, template: Any, path: str) -> ParseResult:
        return ParseResult(missing=[path])

    def _parse_number(self, index: int, value: Any) -> ParseResult:
        parameter = self._parameters[index]
        value = self._adjust_number(parameter, value)
        if not (isinstance(value, Real) and math.isfinite(value)):
            return ParseResult(invalid=[f"{parameter.name!r} must be a number, not {value!r}"])
        in_range = parameter.low <= float(value) <= parameter.high
        return ParseResult({index: float(value)}, mismatch_penalty=0 if in_range else 1)

    def _parse_choice(self, index: int, value: Any) -> ParseResult:
        """Select the first exact match, or else the option with the uniquely lowest penalty."""
        choice, lookup = self._parameters[index], self._option_indices[index]
        matches = []
        for option_index in lookup.find_candidates(value):
            result = self.parse_value(choice.options[option_index], value, choice.name)
            if result.invalid or result.unexpected:
                continue
            result.values[index] = option_index
            penalty = len(result.missing) + result.mismatch_penalty
            if penalty == 0:
                return result
            matches.append((penalty, result))
        matches.sort(key=lambda match: match[0])
        if len(matches) == 1 or (matches and matches[0][0] < matches[1][0]):
            return matches[0][1]
        quantity = "several" if matches else "none"
        message = f"{value!r} matches {quantity} of the options of {choice.name!r}"
        options = (choice.options[option_index] for option_index in lookup.unindexed)
        if any(is_placeholder(resolve_placeholders(o, self._objects)) for o in options):
            message += (
                ", which are objects that Tune replaced with placeholders: also pass the space as "
                "KendoSearch(space=...)"
            )
        return ParseResult(invalid=[message])


class PartialConfigParser(ConfigParser):
    """Matches values for some parameters. A dict or list applies to each option that accepts it.

    The value of a choice is the tuple of the indices of the matching options.
    """

    def _parse_choice(self, index: int, value: Any) -> ParseResult:
        choice, result = self._parameters[index], super()._parse_choice(index, value)
        matches = {} if result.invalid else {int(result.values[index]): result}
        is_exact = matches and not (result.missing or result.mismatch_penalty)
        if isinstance(value, dict | list | tuple) and not is_exact:
            for option_index, option in enumerate(choice.options):
                parsed = self.parse_value(option, value, choice.name)
                if not (parsed.invalid or parsed.unexpected):
                    matches[option_index] = parsed
        if not matches:
            return result
        merged = ParseResult()
        for parsed in matches.values():
            merged.merge(parsed)
        merged.values[index] = tuple(sorted(matches))
        return merged


def _is_sequence(node: Any) -> bool:
    return isinstance(node, list | tuple)


def _compute_type_penalty(template: Any, value: Any) -> int:
    first, second = (v.item() if isinstance(v, np.generic) else v for v in (template, value))
    return 0 if type(first) is type(second) else 1


def _format_attributes(value: Any) -> str:
    """Format the attributes of an instance whose default repr omits them."""
    has_default_repr = repr(value) == object.__repr__(value)
    return format_label(getattr(value, "__dict__", None)) if has_default_repr else ""


def _contains_parameter(template: Any) -> bool:
    if isinstance(template, dict):
        return any(map(_contains_parameter, template.values()))
    if _is_sequence(template):
        return any(map(_contains_parameter, template))
    return isinstance(template, ParameterRef)


def format_label(value: Any, formatter: Callable[[Any], str] = repr) -> str:
    """Format `value` without memory addresses, so that the text is equal across processes."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", formatter(value))


def drop_trial_index(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != TRIAL_INDEX_KEY}
