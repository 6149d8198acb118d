"""Complete the configs of earlier trials with the values of parameters that they lack."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kendo_tune.space.config_parser import PartialConfigParser
from kendo_tune.space.paths import find_path, iter_paths, replace_path
from kendo_tune.space.search_space import Config, SearchSpace

logger = logging.getLogger(__name__)


def fill_previous_values(
    configs: Sequence[Config], space: SearchSpace, previous_values: Config
) -> list[Config]:
    """Return `configs` with `previous_values` for the active parameters that they have none for."""
    for path, value in iter_paths(previous_values):
        parsed = space.match_config({path: value}, PartialConfigParser)
        errors = parsed.invalid + parsed.unexpected + parsed.replaced
        if errors or not parsed.values:
            cause = "; ".join(errors) or f"{path!r} is a constant, not a parameter"
            raise ValueError(f"previous_values is invalid: {cause}.")
    used_paths: set[str] = set()
    filled = [_fill_config(config, space, previous_values, used_paths) for config in configs]
    unused_paths = [
        path
        for path, _ in iter_paths(previous_values)
        if not any(
            f"{path}/".startswith(f"{used}/") or used.startswith(f"{path}/") for used in used_paths
        )
    ]
    if unused_paths:
        logger.warning(
            "previous_values is not used for %s: no earlier trial lacks a value there.",
            unused_paths,
        )
    return filled


def complete_config(config: Config, space: SearchSpace, point: np.ndarray) -> Config:
    """Return an earlier trial's config with the values that only its `point` has."""
    return _fill_config(config, space, _drop_nan(space.to_config(point)), set())


def _fill_config(
    config: Config, space: SearchSpace, previous_values: Config, used_paths: set[str]
) -> Config:
    # A filled choice can activate further parameters, so repeat until nothing changes.
    filled_paths: set[str] = set()
    while True:
        missing = set(space.parse_config(_drop_nan(config))[1].missing) - filled_paths
        values = {path: value for path in missing for value in find_path(previous_values, path)}
        if not values:
            used_paths |= filled_paths
            return config
        for path, value in values.items():
            config = replace_path(config, path, value)
        filled_paths |= values.keys()


def _drop_nan(node: Any) -> Any:
    """Remove the NaN entries that stand for the values that an earlier warm start lacked."""
    if type(node) is list:
        return [_drop_nan(item) for item in node]
    if type(node) is not dict:
        return node
    return {
        key: _drop_nan(item)
        for key, item in node.items()
        if not (isinstance(item, float) and math.isnan(item))
    }
