"""Modified presets for tests that switch one heuristic off."""

import contextlib
from unittest import mock

from kendo_tune.models.presets import PRESETS, register_preset


@contextlib.contextmanager
def use_modified_preset(**changes):
    """Register the default preset with `changes` for the duration of the block; yield its name."""
    with mock.patch.dict(PRESETS):
        register_preset("modified", PRESETS["default"].override(**changes))
        yield "modified"
