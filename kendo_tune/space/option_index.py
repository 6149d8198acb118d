"""Hash lookup of the options of a choice that can match a value."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from kendo_tune.space.placeholders import Objects, is_placeholder, resolve_placeholders

FLOAT_RTOL = 1e-12  # the default parser of pandas can change the last digits of a float
_SCALAR_TYPES = (str, int, float, bool, type(None))


class OptionIndex:
    """Narrows a choice to a few candidate options, which a `ConfigParser` then compares.

    Attributes:
        unindexed: Indices of the options that are not scalars. They are always candidates.
    """

    def __init__(self, options: Sequence[Any], objects: Objects) -> None:
        self._option_count = len(options)
        self._indices_by_key: dict[Hashable, list[int]] = {}
        self.unindexed: list[int] = []
        for index, option in enumerate(options):
            keys = _compute_keys(resolve_placeholders(option, objects))
            if not keys:
                self.unindexed.append(index)
            elif is_placeholder(option):
                keys.add(tuple(option))
            for key in keys:
                self._indices_by_key.setdefault(key, []).append(index)

    def find_candidates(self, value: Any) -> Sequence[int]:
        """Return a sorted superset of the indices of the options that match `value`."""
        keys = {tuple(value)} if is_placeholder(value) else _compute_keys(value)
        if not keys:
            return range(self._option_count)
        indices = {index for key in keys for index in self._indices_by_key.get(key, ())}
        return sorted(indices.union(self.unindexed))


def _compute_keys(value: Any) -> set[Hashable]:
    """Return keys of which a scalar shares at least one with each of its serialised forms."""
    if not (type(value) in _SCALAR_TYPES or isinstance(value, np.generic)):
        return set()
    text = str(value).strip().casefold()
    keys: set[Hashable] = {text}
    # The text and the value of a float32 are different float64 numbers.
    for form in (text, value) if isinstance(value, np.floating) else (text,):
        with contextlib.suppress(ValueError):
            # Round both ends of the tolerance interval, which may contain a rounding boundary.
            number = float(form) + 0.0
            keys.update(f"{number * (1 + error):.9e}" for error in (-FLOAT_RTOL, FLOAT_RTOL))
    return keys
