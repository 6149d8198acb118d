"""Format a config, and a narrowed search space, as Python source code."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kendo_tune.space.config_parser import format_label
from kendo_tune.space.parameters import Parameter, ParameterRef, parse_domains
from kendo_tune.space.placeholders import is_unresolved, resolve_placeholders
from kendo_tune.space.search_space import Config, SearchSpace

_MAX_INLINE_LENGTH = 60  # of a nested dict that stays on one line


class _Source(NamedTuple):
    text: str


def format_source(value: Any, indent: str = "") -> str:
    """Return a Python expression. A class or function is given by its name, an object by repr."""
    if isinstance(value, _Source):
        return value.text
    if is_unresolved(value):
        return "..."
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, dict):
        inner = indent + "    "
        items = [f"{format_source(k)}: {format_source(v, inner)}" for k, v in value.items()]
        if not items or (indent and len(", ".join(items)) <= _MAX_INLINE_LENGTH):
            return "{" + ", ".join(items) + "}"
        return "{\n" + "".join(f"{inner}{item},\n" for item in items) + indent + "}"
    if type(value) in (list, tuple):
        text = ", ".join(format_source(item, indent or "    ") for item in value)
        if isinstance(value, list):
            return f"[{text}]"
        return f"({text},)" if len(value) == 1 else f"({text})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, str):
        return repr(value)
    return getattr(value, "__name__", None) or format_label(value)


def format_narrowed_space(
    space: SearchSpace, selections: Sequence[np.ndarray], constants: Config
) -> str:
    """Return a `param_space` with each parameter restricted to its entry of `selections`.

    Args:
        constants: A config that supplies the keys that `space` lacks.
    """

    def convert_node(node: Any) -> Any:
        if isinstance(node, ParameterRef):
            parameter, values = space.parameters[node.index], selections[node.index]
            if not parameter.options:
                return _Source(_format_range(parameter, values[0], values[-1]))
            indices = np.arange(values[0], values[-1] + 1) if parameter.ordered else values
            options = [convert_node(parameter.options[int(index)]) for index in indices]
            if len(options) == 1:
                return options[0]
            return _Source(f"tune.choice({format_source(options)})")
        if type(node) is dict:
            return {key: convert_node(item) for key, item in node.items()}
        if type(node) in (list, tuple) and not is_unresolved(node):
            return type(node)(map(convert_node, node))
        return resolve_placeholders(node, space.objects)

    template, _ = parse_domains(space.domains, space.objects)
    source = format_source(_merge_configs(constants, convert_node(template)))
    if callable(space.definition):
        return f"# Ranges for the suggest calls of the define-by-run function\n{source}"
    return source


def _merge_configs(base: Any, override: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    return base | {key: _merge_configs(base.get(key), item) for key, item in override.items()}


def _format_range(parameter: Parameter, low: float, high: float) -> str:
    number = int if parameter.integer else float
    if low == high:
        return repr(number(low))
    log = "log" if parameter.log else ""
    if parameter.integer and parameter.step == 1:
        return f"tune.{log}randint({int(low)}, {int(high) + 1})"
    if parameter.step:
        name = "randint" if parameter.integer else "uniform"
        return f"tune.q{log}{name}({number(low)}, {number(high)}, {number(parameter.step)})"
    # Round outwards, to two digits of the width or, on a log scale, of a smaller bound.
    width = high - low
    low = max(_round_outwards(low, min(width, low) if log else width, math.floor), parameter.low)
    high = min(_round_outwards(high, width, math.ceil), parameter.high)
    return f"tune.{log}uniform({float(low)!r}, {float(high)!r})"


def _round_outwards(value: float, scale: float, round_function: Any) -> float:
    exponent = math.floor(math.log10(scale)) - 1
    return float(f"{round_function(value / 10.0**exponent)}e{exponent}")
