"""Keep the object options of a `param_space` at the indices that a saved study knows them by.

Tune's placeholder for an option depends only on its index, and Tune resolves the configs of
restored trials again. Options that are given in another order would exchange their results.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from kendo_tune.ray_adapter.internals import TuneContext, get_unresolved_config
from kendo_tune.space.config_parser import format_label
from kendo_tune.space.placeholders import Objects, is_placeholder, iter_leaves, match_objects
from kendo_tune.space.search_space import SearchSpace
from kendo_tune.study.state_file import StateError

Fingerprints = Mapping[str, list[str]]  # by placeholder hash: [name, details]
_MAX_DETAILS_LENGTH = 1000  # characters


def fingerprint_options(space: SearchSpace) -> dict[str, list[str]]:
    """Return the fingerprints of the known objects in the options of the space's choices."""
    leaves = iter_leaves([parameter.options for parameter in space.parameters])
    keys = (leaf[1] for leaf in leaves if is_placeholder(leaf))
    return {key: _fingerprint_object(space.objects[key]) for key in keys if key in space.objects}


def restore_option_order(context: TuneContext, saved: Fingerprints) -> None:
    """Make each of Tune's placeholders resolve to the object that has its saved fingerprint."""
    if not saved:  # state formats 1 and 2 have none, but restored trials hold their objects
        objects: Objects = {}
        for trial in context.restored_trials or ():
            objects |= match_objects(get_unresolved_config(trial), trial.config)
        saved = {key: _fingerprint_object(value) for key, value in objects.items()}
    for options in context.list_object_groups():
        if len(options) > 1 and saved.keys() & options.keys():
            context.replace_objects(_match_options(saved, options))


def _match_options(saved: Fingerprints, options: Objects) -> Objects:
    """Return `options` with their values permuted to agree with `saved`."""
    unused = {key: _fingerprint_object(value) for key, value in options.items()}
    matched: Objects = {}
    # Match by name and details, then by name, then by position, which allows updated objects.
    for length in (2, 1, 0):
        candidates: dict[tuple[str, ...], list[str]] = {}
        for key in reversed(unused):
            candidates.setdefault(tuple(unused[key][:length]), []).append(key)
        for key in options:
            sources = candidates.get(tuple(saved.get(key, ())[:length]))
            if key in matched or not sources:
                continue
            source = sources.pop()
            matched[key], (name, _) = options[source], unused.pop(source)
            if not length and key in saved and _is_named(matched[key]):
                raise StateError(
                    f"param_space has the option {name} instead of {saved[key][0]}, which the "
                    "state was saved with. To change the options, start a new run with "
                    "KendoSearch.from_experiment(path)."
                )
    return matched


def _is_named(value: Any) -> bool:
    return inspect.isclass(value) or inspect.isroutine(value)


def _fingerprint_object(value: Any) -> list[str]:
    """Return a name and details that are equal across processes."""
    details: Any
    if inspect.isfunction(value):
        code = value.__code__
        details = inspect.getclosurevars(value).nonlocals, code.co_names, code.co_consts
        details += value.__defaults__, code.co_code
    elif _is_named(value):
        details = value
    else:
        details = value, getattr(value, "__dict__", None)
    name = (value if _is_named(value) else type(value)).__name__
    return [name, format_label(details)[:_MAX_DETAILS_LENGTH]]
