"""Convert Tune's and Optuna's spaces to a `SearchSpace`, and infer domains from configs."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from fractions import Fraction
from itertools import islice
from numbers import Integral, Real
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search import sample

from kendo_tune.space.config_parser import format_label
from kendo_tune.space.define_by_run import Distribution, SpaceFunction
from kendo_tune.space.domains import (
    NORMAL_TRUNCATION_STDS,
    ChoiceDomain,
    Domain,
    FunctionDomain,
    NumericDomain,
)
from kendo_tune.space.function_space import FunctionSpace
from kendo_tune.space.parameters import MAX_ORDERED_OPTIONS, join_path
from kendo_tune.space.paths import unflatten_config
from kendo_tune.space.placeholders import (
    Objects,
    are_equal,
    is_placeholder,
    iter_leaves,
    resolve_placeholders,
)
from kendo_tune.space.search_space import Config, SearchSpace

_MAX_NUMERIC_OPTIONS = 8  # with more distinct numbers, a key is inferred as a range, not a choice
_MAX_INFERRED_OPTIONS = 30  # with more distinct non-numeric values, a key is an id and is ignored
_MIN_LOG_RANGE_RATIO = 10  # a log scale is inferred only if high / low exceeds this
_MAX_INSPECTED_ATTRIBUTES = 1000  # per object, in the breadth-first search for a nested domain


def build_search_space(
    domains: Config | SpaceFunction,
    plain: Config | SpaceFunction | None = None,
    objects: Objects | None = None,
) -> SearchSpace:
    """Return the space of a define-by-run function, or of `domains` that may contain placeholders.

    Args:
        plain: The same space with objects instead of placeholders.
        objects: The objects behind the placeholders, if Tune provides them.
    """
    if callable(domains):
        return FunctionSpace(domains)
    if not isinstance(domains, dict):
        raise TypeError(
            "The search space must be a dict of Tune domains or Optuna distributions, or a "
            f"define-by-run function; got {type(domains).__name__}."
        )
    if any(map(_is_optuna_distribution, iter_leaves(domains))):
        domains = unflatten_config(domains)  # as OptunaSearch does
    plain = plain if isinstance(plain, dict) else None
    converted_plain = _convert_node(plain, "", {}, {})
    converted = _convert_node(domains, "", {}, objects or {})
    space = SearchSpace(converted, converted_plain, plain or domains, objects)
    if not (plain and _has_same_parameters(space, SearchSpace(converted_plain))):
        # The order of a choice depends on its numbers, so a saved definition must contain them.
        scalars = {key: v for key, v in space.objects.items() if isinstance(v, np.generic)}
        space.definition = _inline_objects(domains, scalars) if scalars else domains
    return space


def convert_prior(prior: Config | None) -> Config | None:
    """Return the `prior` argument with Ray-free domains."""
    if not isinstance(prior, dict | None):
        raise TypeError(f"prior must be a dict of values or Tune domains; got {prior!r}.")
    converted = _convert_node(prior, "prior", {}, {})
    if any(isinstance(leaf, FunctionDomain) for leaf in iter_leaves(converted)):
        raise TypeError("prior cannot contain sample_from; use a value or another Tune domain.")
    return resolve_placeholders(converted, {}) or None  # a copy, which the caller cannot change


def _has_same_parameters(first: SearchSpace, second: SearchSpace) -> bool:
    """Whether the layouts are equal, and the numeric options too, which `layout` may omit."""
    numeric_options = [
        [resolve_placeholders(p.options, space.objects) for p in space.parameters if p.ordered]
        for space in (first, second)
    ]
    return first.layout == second.layout and are_equal(*numeric_options)


def _inline_objects(node: Any, objects: Objects) -> Any:
    """Copy Tune domains, replacing each placeholder that `objects` has an entry for."""
    if isinstance(node, sample.Categorical):
        return tune.choice(_inline_objects(node.categories, objects))
    if type(node) is dict:
        return {key: _inline_objects(item, objects) for key, item in node.items()}
    if type(node) in (list, tuple) and not is_placeholder(node):
        return type(node)(_inline_objects(item, objects) for item in node)
    return resolve_placeholders(node, objects)


def _reject_nested_domain(value: Any, path: str) -> None:
    """Raise if an object holds a Tune domain, which would reach the trial unsampled."""
    queue = [value]
    for node in queue:
        if isinstance(node, sample.Domain):
            raise TypeError(
                f"{path!r} is a {type(value).__name__} that contains a Tune domain, which Tune "
                "samples only in dicts, lists and tuples. Use a dict in the space, and construct "
                "the object in the trainable."
            )
        queue += islice(_list_children(node), _MAX_INSPECTED_ATTRIBUTES - len(queue))


def _list_children(node: Any) -> Iterable[Any]:
    if isinstance(node, dict | list | tuple | set | frozenset):
        return node.values() if isinstance(node, dict) else node
    if inspect.isclass(node) or inspect.ismodule(node) or isinstance(node, Enum):
        return ()
    if is_dataclass(node):  # it may have slots instead of a __dict__
        return [getattr(node, field.name, None) for field in fields(node)]
    return getattr(node, "__dict__", {}).values()


def _convert_node(node: Any, path: str, cache: dict[int, Domain], objects: Objects) -> Any:
    """Return `node` with Ray-free domains, or `node` itself if it contains no Tune domain."""
    is_domain = isinstance(node, sample.Domain)
    if (isinstance(node, dict) and "grid_search" in node) or (is_domain and node.is_grid()):
        raise ValueError(
            f"{path!r} uses grid_search, which a searcher cannot run. Use tune.choice, or "
            "ray.tune.search.Repeater to evaluate each config several times."
        )
    if is_domain:
        # Duplicate options are detected by the identity of their domains, so preserve it.
        if id(node) not in cache:
            cache[id(node)] = _convert_domain(node, path, cache, objects)
        return cache[id(node)]
    if _is_optuna_distribution(node):
        return _convert_optuna_distribution(node, path)
    if is_placeholder(node) or not isinstance(node, dict | list | tuple):
        _reject_nested_domain(resolve_placeholders(node, objects), path)
        return node
    children = node if isinstance(node, dict) else dict(enumerate(node))
    converted = {
        k: _convert_node(v, join_path(path, k), cache, objects) for k, v in children.items()
    }
    if all(converted[key] is child for key, child in children.items()):
        return node
    if isinstance(node, dict):
        return converted
    return list(converted.values()) if isinstance(node, list) else tuple(converted.values())


def _is_optuna_distribution(node: Any) -> bool:
    module = sys.modules.get("optuna.distributions")  # it is loaded if an instance exists
    return module is not None and isinstance(node, module.BaseDistribution)


def _convert_optuna_distribution(node: Any, name: str) -> Domain:
    if hasattr(node, "choices"):
        return ChoiceDomain(list(node.choices))
    integer, step = isinstance(node.low, int), node.step or 0
    if not (step and Fraction(str(node.low)) % Fraction(str(step))):
        return NumericDomain(node.low, node.high, step, node.log, integer)
    # Optuna's grid starts at `low`, whereas that of a `NumericDomain` passes through 0.
    grid = Distribution(node.low, node.high, step)
    if grid.value_count > MAX_ORDERED_OPTIONS:
        raise ValueError(
            f"{name!r} has more than {MAX_ORDERED_OPTIONS} values, so low={node.low} must be a "
            f"multiple of step={step}."
        )
    values = map(grid.get_grid_value, range(int(grid.value_count)))
    return ChoiceDomain([int(value) if integer else value for value in values])


def _convert_domain(
    domain: sample.Domain, name: str, cache: dict[int, Domain], objects: Objects
) -> Domain:
    if isinstance(domain, sample.Function):
        return FunctionDomain(domain.sample)
    if isinstance(domain, sample.Categorical):
        return ChoiceDomain(
            [_convert_node(option, name, cache, objects) for option in domain.categories]
        )
    return _convert_numeric_domain(domain, name)


def _convert_numeric_domain(domain: sample.Domain, name: str) -> NumericDomain:
    sampler, step = domain.get_sampler(), Fraction(0)
    if isinstance(sampler, sample.Quantized):
        if not sampler.q > 0:
            raise ValueError(f"{name!r} needs a positive step q; got {sampler.q}.")
        sampler, step = sampler.get_sampler(), Fraction(str(sampler.q))
    is_supported = isinstance(sampler, sample.Uniform | sample.LogUniform | sample.Normal)
    if not (isinstance(domain, sample.Float | sample.Integer) and is_supported):
        raise TypeError(
            f"{name!r} is a {type(domain).__name__} with a {type(sampler).__name__} sampler, "
            "which KendoSearch cannot model. Use one of Tune's built-in domains."
        )
    low, high = domain.lower, domain.upper
    if isinstance(sampler, sample.Normal):
        half_width = max(NORMAL_TRUNCATION_STDS * sampler.sd, float(step))
        low, high = sampler.mean - half_width, sampler.mean + half_width
    integer = isinstance(domain, sample.Integer)
    if integer and step in (0, 1) and math.isfinite(high):
        high = math.ceil(high) - 1  # Tune excludes the upper bound only for a step of 1
    log, bounded = isinstance(sampler, sample.LogUniform), not isinstance(sampler, sample.Normal)
    return NumericDomain(low, high, step, log, integer, bounded)


def infer_domains(configs: Sequence[Config]) -> Config:
    """Return Tune domains that span the values of every key that varies across `configs`."""
    domains = {}
    for key in dict.fromkeys(key for config in configs for key in config):
        values = [config[key] for config in configs if key in config]
        is_nested = all(isinstance(value, dict) for value in values)
        domain = infer_domains(values) if is_nested else _infer_domain(values)
        if domain:
            domains[key] = domain
    return domains


def _infer_domain(values: list[Any]) -> Any:
    options = list({format_label(value): value for value in values}.values())
    is_numeric = all(isinstance(value, Real) and math.isfinite(value) for value in options)
    if not is_numeric or len(options) <= _MAX_NUMERIC_OPTIONS:
        return tune.choice(options) if 1 < len(options) <= _MAX_INFERRED_OPTIONS else None
    low, median, high = np.quantile(np.array(options, float), [0, 0.5, 1]).tolist()
    is_log = False
    if low > 0 and high > _MIN_LOG_RANGE_RATIO * low:
        # The median of log-uniform samples is nearer the geometric mean than the midpoint.
        is_log = median < (math.sqrt(low * high) + (low + high) / 2) / 2
    if all(isinstance(value, Integral) for value in options):
        return (tune.lograndint if is_log else tune.randint)(int(low), int(high) + 1)
    return (tune.loguniform if is_log else tune.uniform)(low, high)
