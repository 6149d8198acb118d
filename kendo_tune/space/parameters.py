"""Parse nested domains into a flat list of parameters and a config template that refers to them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from kendo_tune.space.domains import ChoiceDomain, NumericDomain
from kendo_tune.space.placeholders import Objects, are_equal, is_unresolved, resolve_placeholders

MAX_PARAMETERS = 500
MAX_ORDERED_OPTIONS = 100_000
MAX_UNORDERED_OPTIONS = 1000
# In steps: a bound computed in floating point may miss its grid value by this much.
_GRID_TOLERANCE = Fraction(1, 10**9)
# (index of a choice, index of its option) under which a parameter is active; None if always.
Branch = tuple[int, int] | None


@dataclass(frozen=True)
class ParameterRef:
    """A template node that stands for the value of the parameter at `index`."""

    index: int


@dataclass(frozen=True)
class Parameter:
    """An inclusive numeric range. A choice ranges over the indices of its options."""

    name: str
    low: float
    high: float
    step: Fraction = Fraction(0)  # 0 if continuous
    log: bool = False
    integer: bool = False
    bounded: bool = True  # False if `low` and `high` truncate an unbounded distribution
    options: tuple[Any, ...] = ()  # one template per option
    ordered: bool = True
    branch: Branch = None


def join_path(path: str, key: Any) -> str:
    return f"{path}/{key}" if path else str(key)


def parse_domains(
    domains: dict[Any, Any], objects: Objects
) -> tuple[dict[Any, Any], list[Parameter]]:
    """Return the template and the parameters. A choice precedes the parameters in its options."""
    parser = _DomainParser(objects)
    return parser.parse_node(domains, "", None), parser.parameters


class _DomainParser:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self.parameters: list[Parameter] = []

    def parse_node(self, node: Any, path: str, branch: Branch) -> Any:
        """Append the parameters in `node`, and return its template."""
        if is_unresolved(node):
            return node
        index = len(self.parameters)
        if isinstance(node, ChoiceDomain | NumericDomain):
            if index == MAX_PARAMETERS:
                raise ValueError(f"The space has more parameters than the limit, {MAX_PARAMETERS}.")
            if isinstance(node, ChoiceDomain):
                self._add_choice(node.options, path, branch)
            else:
                self.parameters.append(_build_numeric_parameter(node, path, branch))
            return ParameterRef(index)
        template: Any
        if isinstance(node, dict):
            template = {
                key: self.parse_node(item, join_path(path, key), branch)
                for key, item in node.items()
            }
        elif isinstance(node, list | tuple):
            items = [self.parse_node(v, join_path(path, i), branch) for i, v in enumerate(node)]
            template = items if isinstance(node, list) else tuple(items)
        else:
            return node
        # A constant of a container subclass, such as a named tuple, keeps its type.
        is_constant = len(self.parameters) == index
        return node if is_constant and type(node) is not type(template) else template

    def _add_choice(self, options: Sequence[Any], name: str, branch: Branch) -> None:
        values = resolve_placeholders(options, self._objects)
        ordered = all(isinstance(v, Real) and not isinstance(v, bool) and v == v for v in values)
        limit = MAX_ORDERED_OPTIONS if ordered else MAX_UNORDERED_OPTIONS
        if not 0 < len(options) <= limit:
            raise ValueError(f"{name!r} has {len(options)} options; expected 1 to {limit}.")
        distinct = select_distinct_options(values, ordered)
        index = len(self.parameters)
        choice = Parameter(name, 0, len(distinct) - 1, Fraction(1), ordered=ordered, branch=branch)
        self.parameters.append(choice)
        templates = tuple(
            self.parse_node(options[original_index], name, (index, option_index))
            for option_index, original_index in enumerate(distinct)
        )
        self.parameters[index] = replace(choice, options=templates)


def select_distinct_options(values: Sequence[Any], ordered: bool) -> list[int]:
    """Return the indices of the distinct values, sorted by value if `ordered`.

    1 and 1.0 are distinct: scikit-learn reads one as a count and the other as a fraction.
    """
    if ordered:
        index_by_key = {(v, isinstance(v, float | np.floating)): i for i, v in enumerate(values)}
        return [index_by_key[key] for key in sorted(index_by_key)]
    distinct: list[int] = []
    buckets: dict[tuple[type, str | None], list[Any]] = {}  # values that may be equal
    for index, value in enumerate(values):
        bucket = buckets.setdefault((type(value), value if isinstance(value, str) else None), [])
        if not any(are_equal(value, other) for other in bucket):
            bucket.append(value)
            distinct.append(index)
    return distinct


def _build_numeric_parameter(domain: NumericDomain, name: str, branch: Branch) -> Parameter:
    low, high = domain.low, domain.high
    if not math.isfinite(high - low):
        raise ValueError(f"{name!r} needs finite bounds; got [{low}, {high}].")
    # Parsed as a decimal, so that 3 steps of 0.05 give 0.15 and not 0.15000000000000002.
    step = Fraction(str(domain.step))
    if domain.integer and not step:
        step = Fraction(1)
    if step:
        low = float(math.ceil(Fraction(str(low)) / step - _GRID_TOLERANCE) * step)
        high = float(math.floor(Fraction(str(high)) / step + _GRID_TOLERANCE) * step)
    if low > high:
        raise ValueError(f"{name!r} has no value in its range [{domain.low}, {domain.high}].")
    return Parameter(
        name, low, high, step, domain.log, domain.integer, domain.bounded, branch=branch
    )
