"""Config values that are unresolved at suggestion time.

Before Tune passes `param_space` to a searcher, it replaces every object and every `sample_from`
with a placeholder, a `(tag, hash)` pair. It resolves the placeholders when it creates a trial.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from kendo_tune.space.domains import ChoiceDomain, Domain, FunctionDomain

OBJECT_TAG, FUNCTION_TAG = "__ref_ph", "__fn_ph"
Objects = dict[str, Any]  # placeholder hash -> object


class UnresolvedValueError(ValueError):
    """A constraint read a value that Tune resolves only after the suggestion."""


def _get_tag(value: Any) -> str | None:
    # Tune's JSON files store a placeholder as a list.
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    return value[0] if is_pair and isinstance(value[0], str) else None


def is_placeholder(value: Any) -> bool:
    return _get_tag(value) in (OBJECT_TAG, FUNCTION_TAG)


def is_sampled(value: Any) -> bool:
    """Whether `value` represents a `sample_from`, which is evaluated once per trial."""
    return _get_tag(value) == FUNCTION_TAG or isinstance(value, FunctionDomain)


def is_unresolved(value: Any) -> bool:
    return is_placeholder(value) or is_sampled(value)


def iter_leaves(node: Any) -> Iterator[Any]:
    """Yield every node of a config or a space that is neither a container nor a choice."""
    if isinstance(node, ChoiceDomain):
        node = node.options
    if isinstance(node, dict | list | tuple) and not is_placeholder(node):
        for item in node.values() if isinstance(node, dict) else node:
            yield from iter_leaves(item)
    else:
        yield node


def match_objects(unresolved: Any, resolved: Any) -> Objects:
    """Map each placeholder in `unresolved` to the object at the same path in `resolved`."""
    if is_placeholder(unresolved):
        if is_sampled(unresolved) or is_unresolved(resolved) or isinstance(resolved, Domain):
            return {}
        return {unresolved[1]: resolved}
    if isinstance(unresolved, ChoiceDomain) and isinstance(resolved, ChoiceDomain):
        unresolved, resolved = unresolved.options, resolved.options
    pairs: Iterable[tuple[Any, Any]] = ()
    if isinstance(unresolved, dict) and isinstance(resolved, dict):
        pairs = (
            (item, value)
            for key, item in unresolved.items()
            for value in find_values(resolved, key)
        )
    elif isinstance(unresolved, list | tuple) and isinstance(resolved, list | tuple):
        # An index identifies an object only if the two sequences have the same length.
        pairs = zip(unresolved, resolved, strict=True) if len(unresolved) == len(resolved) else ()
    return {key: value for pair in pairs for key, value in match_objects(*pair).items()}


def find_values(config: dict[Any, Any], key: Any) -> list[Any]:
    """Return `[config[key]]`, or `[]` if absent. Keys that Tune flattened with "/" also match."""
    for candidate in (key, str(key)):
        if candidate in config:
            return [config[candidate]]
    nested = select_flattened_items(config, key)
    return [nested] if nested else []


def select_flattened_items(config: dict[Any, Any], key: Any) -> dict[str, Any]:
    """Return the items whose keys start with `key` and "/", without that prefix."""
    prefix = f"{key}/"
    return {
        path.removeprefix(prefix): value
        for path, value in config.items()
        if isinstance(path, str) and path.startswith(prefix)
    }


def resolve_placeholders(node: Any, objects: Objects) -> Any:
    """Copy a config or a space, replacing each placeholder that `objects` has an entry for."""
    if is_placeholder(node):
        return objects.get(node[1], node)
    if isinstance(node, ChoiceDomain):
        return ChoiceDomain(resolve_placeholders(node.options, objects))
    if type(node) is dict:
        return {key: resolve_placeholders(item, objects) for key, item in node.items()}
    if type(node) in (list, tuple):
        return type(node)(resolve_placeholders(item, objects) for item in node)
    return node


def are_equal(left: Any, right: Any) -> bool:
    """Compare two constants by value: NaN equals NaN, and a bool never equals a number."""
    if left is right:
        return True
    if isinstance(left, bool | np.bool_) != isinstance(right, bool | np.bool_):
        return False
    if isinstance(left, np.generic) or isinstance(right, np.generic):
        # A float32 equals both its exact value and the decimal number that it prints as.
        if isinstance(left, np.floating) and isinstance(right, float) and float(str(left)) == right:
            return True
        left, right = (v.item() if isinstance(v, np.generic) else v for v in (left, right))
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(are_equal(left[k], right[k]) for k in left)
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(are_equal, left, right))
    if hasattr(left, "shape") and hasattr(right, "shape") and not isinstance(left, type):
        return bool(np.array_equal(left, right))
    return (left == right) is True or (isinstance(left, float) and left != left and right != right)


def guard_unresolved(config: Any, path: str = "") -> Any:
    """Return a view of `config` that raises `UnresolvedValueError` on reading such a value."""
    if isinstance(config, dict) and any(map(is_unresolved, iter_leaves(config))):
        return _GuardedConfig(config, path)
    if isinstance(config, list | tuple) or is_unresolved(config):
        if any(map(is_sampled, iter_leaves(config))):
            raise UnresolvedValueError(
                f"A constraint read {path!r}, which contains a sample_from value. Tune evaluates "
                "sample_from after the suggestion; compute the value inside the constraint instead."
            )
        if any(map(is_unresolved, iter_leaves(config))):
            raise UnresolvedValueError(
                f"A constraint read {path!r}, which contains an object that Tune replaced with a "
                "placeholder. Also pass the space as KendoSearch(space=...), or use string options."
            )
    return config


class _GuardedConfig(Mapping[Any, Any]):
    """A `Mapping`, because the C methods of a `dict` subclass would bypass `__getitem__`."""

    def __init__(self, items: dict[Any, Any], path: str) -> None:
        self._items = items
        self._prefix = f"{path}/" if path else ""

    def __getitem__(self, key: Any) -> Any:
        return guard_unresolved(self._items[key], f"{self._prefix}{key}")

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)
