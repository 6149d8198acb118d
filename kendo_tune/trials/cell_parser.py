"""Parse a table row as a config, undoing the type conversions of a CSV round trip."""

from __future__ import annotations

import ast
import contextlib
import math
from numbers import Real
from typing import Any

from kendo_tune.space.config_parser import (
    LABEL_MATCH_PENALTY,
    ConfigParser,
    ParseResult,
    format_label,
)
from kendo_tune.space.option_index import FLOAT_RTOL
from kendo_tune.space.parameters import Parameter, ParameterRef
from kendo_tune.space.placeholders import resolve_placeholders

# The strings that pandas reads as missing values.
_NA_STRINGS = {"", "None", "NA", "N/A", "n/a", "<NA>", "null", "NULL", "nan", "NaN"}
# Names in the repr or the JSON of a container that are not Python literals.
_NAMED_CONSTANTS = {"true": True, "false": False, "null": None} | {
    name: float(name) for name in ("nan", "NaN", "inf", "Infinity")
}


def parse_numeric_string(cell: Any) -> Any:
    """Return a numeric string as a float, and any other value unchanged."""
    if isinstance(cell, str):
        with contextlib.suppress(ValueError):
            return float(cell)
    return cell


class _ConstantResolver(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_NAMED_CONSTANTS[node.id]) if node.id in _NAMED_CONSTANTS else node


def parse_container_string(cell: Any) -> Any:
    """Return the value of a dict, list or tuple in repr or JSON form; other cells are unchanged."""
    if isinstance(cell, str) and cell.lstrip().startswith(("{", "[", "(")):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(_ConstantResolver().visit(ast.parse(cell.strip(), mode="eval")))
    return cell


class CellParser(ConfigParser):
    """Parses a flat `{path: cell}` dict from which blank cells have been removed."""

    def parse_value(self, template: Any, value: Any, path: str = "") -> ParseResult:
        if isinstance(template, dict | list | tuple):
            value = parse_container_string(value)
        result = super().parse_value(template, value, path)
        if result.unexpected and not isinstance(template, ParameterRef | dict):
            constant = resolve_placeholders(template, self._objects)
            if _matches_constant(value, constant):
                return ParseResult(mismatch_penalty=LABEL_MATCH_PENALTY)
        return result

    def _adjust_number(self, parameter: Parameter, value: Any) -> Any:
        value = parse_numeric_string(value)
        for bound in (parameter.low, parameter.high):
            if isinstance(value, float) and math.isclose(value, bound, rel_tol=FLOAT_RTOL):
                value = bound
        return value

    def _parse_missing(self, template: Any, path: str) -> ParseResult:
        """Read a blank cell as the one option, such as None, that pandas treats as missing."""
        if isinstance(template, ParameterRef):
            options = self._parameters[template.index].options
            lookup = self._option_indices[template.index]
            na_indices = [
                index
                for index in {i for text in _NA_STRINGS for i in lookup.find_candidates(text)}
                if isinstance(options[index], str | None) and str(options[index]) in _NA_STRINGS
            ]
            if len(na_indices) == 1:
                return ParseResult({template.index: na_indices[0]}, mismatch_penalty=1)
        return super()._parse_missing(template, path)


def _matches_constant(cell: Any, constant: Any) -> bool:
    """Whether `cell` is a serialised form of `constant`."""
    expected, actual = parse_numeric_string(constant), parse_numeric_string(cell)
    if all(isinstance(v, Real) and not isinstance(v, bool) for v in (expected, actual)):
        # The text of a float32 differs from its exact value.
        numbers = (expected, parse_numeric_string(str(constant)))
        return any(
            isinstance(v, Real) and math.isclose(v, actual, rel_tol=FLOAT_RTOL) for v in numbers
        )
    forms = {str(constant), format_label(constant), getattr(constant, "__name__", str(constant))}
    text = format_label(cell, str).strip().casefold()
    return text in {form.strip().casefold() for form in forms}
