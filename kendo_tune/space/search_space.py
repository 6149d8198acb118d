"""A search space, with the conversions between configs and points."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from kendo_tune.space.config_parser import ConfigParser, ParseResult
from kendo_tune.space.domains import FunctionDomain
from kendo_tune.space.encoding import Encoding
from kendo_tune.space.option_index import OptionIndex
from kendo_tune.space.parameters import Branch, ParameterRef, parse_domains
from kendo_tune.space.placeholders import (
    Objects,
    is_placeholder,
    is_sampled,
    iter_leaves,
    match_objects,
    resolve_placeholders,
)

Config = dict[Any, Any]
# Relative error up to which a value counts as on its grid: Tune's quantised samples are inexact.
GRID_RTOL = 1e-12


class SearchSpace:
    """The parameters of a search, their encoding, and the structure of its configs.

    Args:
        domains: Domains and constants in nested dicts and lists. May contain Tune's placeholders.
        plain: The same space with the objects that those placeholders represent.
        definition: What `domains` was converted from, which a state file stores.
        objects: The objects behind the placeholders. They take precedence over those in `plain`.
    """

    def __init__(
        self,
        domains: Config,
        plain: Config | None = None,
        definition: Config | None = None,
        objects: Objects | None = None,
    ) -> None:
        self.domains = domains
        self.definition: Any = definition or plain or domains
        self.objects: Objects = match_objects(domains, plain) | (objects or {})
        self._template, self.parameters = parse_domains(domains, self.objects)
        self.encoding = Encoding(self.parameters)
        self.required_names = [p.name for p in self.parameters if p.branch is None]
        self.has_placeholders = any(map(is_placeholder, iter_leaves(domains)))
        self.has_sampled_values = any(map(is_sampled, iter_leaves(domains)))
        self._has_functions = any(isinstance(leaf, FunctionDomain) for leaf in iter_leaves(domains))

    @cached_property
    def layout(self) -> list[str]:
        """One signature per parameter, ignoring objects. State files store these exact strings."""
        return [
            f"{p.name} {float(p.low)} {float(p.high)} {p.step} {p.log} {p.branch} "
            f"{_format_template(list(p.options))}"
            for p in self.parameters
        ]

    def to_unresolved_config(self, point: np.ndarray) -> Config:
        """Return the config of a point, with placeholders and functions unresolved."""
        config: Config = self._fill_template(self._template, point.tolist())
        return config

    def to_config(self, point: np.ndarray) -> Config:
        """Return the config of a point, with the placeholders of known objects resolved."""
        config = self.to_unresolved_config(point)
        return resolve_placeholders(config, self.objects) if self.objects else config

    def to_parsable_config(self, point: np.ndarray) -> Config:
        """Return a config from which `parse_config` recovers the point, also in another space."""
        return self.to_config(point)

    def to_suggestion(self, point: np.ndarray, trial_number: int = 0) -> Config:
        """Return the config of a point for Tune: placeholders kept, functions evaluated."""
        config = self.to_unresolved_config(point)
        if self._has_functions:
            # Tune evaluates only the sample_from functions in its own param_space.
            _evaluate_functions(config, config)
        return config

    def _fill_template(self, template: Any, values: list[float]) -> Any:
        node_type = type(template)
        if node_type is ParameterRef:
            parameter, value = self.parameters[template.index], values[template.index]
            if math.isnan(value):
                return math.nan
            if parameter.options:
                return self._fill_template(parameter.options[int(value)], values)
            return int(value) if parameter.integer and value.is_integer() else value
        if node_type is dict:
            return {key: self._fill_template(item, values) for key, item in template.items()}
        if node_type is list or node_type is tuple:
            return node_type([self._fill_template(item, values) for item in template])
        return template

    def to_numeric_values(self, points: np.ndarray) -> np.ndarray:
        """Return `points` with option indices replaced by their values, NaN if not numeric."""
        numeric = points.copy()
        for index, parameter in enumerate(self.parameters):
            if not parameter.options:
                continue
            if not parameter.ordered:
                numeric[:, index] = np.nan
                continue
            options = resolve_placeholders(parameter.options, self.objects)
            # fmin maps the NaN of an inactive choice to the index of the appended NaN.
            option_indices = np.fmin(points[:, index], len(options)).astype(int)
            numeric[:, index] = np.array([*options, np.nan], float)[option_indices]
        return numeric

    def register_objects(self, unresolved_config: Config, config: Config) -> None:
        """Record the objects that Tune substituted for the placeholders in a trial's config."""
        self.objects = match_objects(unresolved_config, config) | self.objects

    def match_config(self, config: Config, parser_type: type[ConfigParser]) -> ParseResult:
        """Match a config against the template, without any check of ranges."""
        parser = parser_type(self.parameters, self.objects, self._option_indices)
        return parser.parse_value(self._template, config)

    def parse_config(
        self, config: Config, parser_type: type[ConfigParser] = ConfigParser
    ) -> tuple[np.ndarray, ParseResult]:
        """Return the point of a nested or flattened config, NaN where it has no valid value."""
        points, results = self.parse_configs([config], parser_type)
        return points[0], results[0]

    def parse_configs(
        self, configs: Sequence[Config], parser_type: type[ConfigParser] = ConfigParser
    ) -> tuple[np.ndarray, list[ParseResult]]:
        """Return the `(n, P)` points of `configs`; see `parse_config`."""
        results = [self.match_config(config, parser_type) for config in configs]
        points = np.full((len(configs), len(self.parameters)), np.nan)
        for row, result in enumerate(results):
            for index, value in result.values.items():
                points[row, index] = value
        rounded = self.encoding.round_to_grid(points)
        points = np.where(abs(rounded - points) <= GRID_RTOL * abs(points), rounded, points)
        for row, index in zip(*self.encoding.is_out_of_range(points).nonzero(), strict=True):
            parameter = self.parameters[index]
            step_suffix = f" and a multiple of {float(parameter.step):g}" if parameter.step else ""
            results[row].out_of_range.append(
                f"{parameter.name!r} must be in [{parameter.low:.12g}, {parameter.high:.12g}]"
                f"{step_suffix}; got {points[row, index]:.12g}"
            )
        return points, results

    @cached_property
    def _option_indices(self) -> list[OptionIndex]:
        return [OptionIndex(parameter.options, self.objects) for parameter in self.parameters]

    @cached_property
    def size(self) -> float:
        """The number of distinct points; infinite if a parameter is continuous."""
        size_by_branch: dict[Branch, float] = {}
        # In reverse, so that the size of every option is known before that of its choice.
        for index, parameter in reversed(list(enumerate(self.parameters))):
            if parameter.options:
                size = sum(size_by_branch.get((index, i), 1) for i in range(len(parameter.options)))
            else:
                size = float(self.encoding.sizes[index])
            size_by_branch[parameter.branch] = size_by_branch.get(parameter.branch, 1.0) * size
        return size_by_branch.get(None, 1)

    def enumerate_points(self) -> np.ndarray:
        """Return all `(size, P)` points of a finite space."""
        points = np.full((1, len(self.parameters)), np.nan)
        for index, parameter in enumerate(self.parameters):
            is_active = np.ones(len(points), bool)
            if parameter.branch:
                choice_index, option_index = parameter.branch
                is_active = points[:, choice_index] == option_index
            values = np.linspace(parameter.low, parameter.high, int(self.encoding.sizes[index]))
            expanded = points[is_active].repeat(len(values), 0)
            expanded[:, index] = np.tile(values, is_active.sum())
            points = np.concatenate([points[~is_active], expanded])
        return self.encoding.round_to_grid(points)


def _format_template(template: Any) -> str:
    """Format a template for `layout`. The literals are part of the state file format."""
    if isinstance(template, ParameterRef):
        return f"Slot(index={template.index})"
    if isinstance(template, dict):
        items = {str(key): _format_template(item) for key, item in template.items()}
        return "{" + ", ".join(f"{key!r}: {text}" for key, text in items.items()) + "}"
    if isinstance(template, list | tuple) and not is_placeholder(template):
        return "[" + ", ".join(map(_format_template, template)) + "]"
    return repr(template) if isinstance(template, int | float | str | None) else "Ellipsis"


def _evaluate_functions(node: Any, config: Config) -> Any:
    """Evaluate the functions in `node` in order and in place, so that each sees earlier values."""
    if isinstance(node, FunctionDomain):
        return node.sample(config=config)
    if type(node) is tuple:
        return tuple(_evaluate_functions(item, config) for item in node)
    if type(node) in (dict, list):
        for key in list(node) if type(node) is dict else range(len(node)):
            node[key] = _evaluate_functions(node[key], config)
    return node
