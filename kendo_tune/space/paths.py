"""Read and write the values of a nested config by their "/"-separated paths."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from kendo_tune.space.parameters import join_path
from kendo_tune.space.placeholders import find_values


def iter_paths(node: dict[Any, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of each entry that is not a non-empty dict."""
    for key, child in node.items():
        if isinstance(child, dict) and child:
            yield from iter_paths(child, join_path(path, key))
        else:
            yield join_path(path, key), child


def find_path(node: Any, path: str) -> list[Any]:
    """Return `[value]` for the value at `path`, or `[]`. Keys may be nested or flattened."""
    if isinstance(node, list | tuple):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        return []
    children = {str(key): child for key, child in node.items()}
    if path in children:
        return [children[path]]
    for key, child in children.items():
        if path.startswith(f"{key}/") and (found := find_path(child, path[len(key) + 1 :])):
            return found
    return find_values(children, path)


def replace_path(node: Any, path: str, value: Any) -> Any:
    """Return a copy of `node` with `value` at `path`. Missing parents are created as dicts."""
    if isinstance(node, list | tuple):
        items = replace_path(dict(enumerate(node)), path, value).values()
        return list(items) if isinstance(node, list) else tuple(items)
    for key, child in node.items():
        if str(key) == path:
            return node | {key: value}
        if path.startswith(f"{key}/") and isinstance(child, dict | list | tuple):
            return node | {key: replace_path(child, path.removeprefix(f"{key}/"), value)}
    key, separator, rest = path.partition("/")
    return node | {key: replace_path({}, rest, value) if separator else value}


def unflatten_config(config: dict[Any, Any]) -> dict[Any, Any]:
    """Return `config` with each key that contains "/" replaced by nested dicts."""
    nested: dict[Any, Any] = {}
    for key, value in config.items():
        if isinstance(key, str) and "/" in key:
            nested = replace_path(nested, key, value)
        elif isinstance(value, dict) and isinstance(nested.get(key), dict):
            nested[key] = nested[key] | value
        else:
            nested[key] = value
    return nested
