"""A state file written by 0.2.0, with a conditional space, object options, rungs and transfer."""

import json

import numpy as np
import pytest

from kendo_tune import KendoSearch
from kendo_tune.study.state_file import decode_state
from tests.fixtures.release_0_2_0 import SPACE, STATE_FILE, query_restored_search


def restore_search(space):
    search = KendoSearch(space, dispatch="local")
    search.restore(STATE_FILE)
    return search


@pytest.mark.parametrize("space", [None, SPACE], ids=["saved space", "given space"])
def test_restored_search_matches_release(space):
    expected = json.loads(STATE_FILE.with_suffix(".json").read_text())
    search = restore_search(space)
    assert len(search.study.history) == 15
    assert "related[0]" in search.kernel_weights()["loss"]
    actual = query_restored_search(restore_search(space))
    assert actual["front"] == pytest.approx(expected["front"], rel=1e-4)
    # The default model's priors and members differ from the release's.
    errors = np.subtract(actual["mean"], expected["mean"]) / expected["std"]
    assert abs(errors).max() < 0.05
    assert actual["std"] == pytest.approx(expected["std"], rel=0.1)
    other = query_restored_search(restore_search(SPACE if space is None else None))
    assert actual["next_trials"] == other["next_trials"]


@pytest.mark.parametrize("key", ["settings", "layout", "history", "optimizer", "related", "rungs"])
def test_restore_and_save_preserve_state(key, tmp_path):
    restore_search(SPACE).save(tmp_path / "state")
    expected = decode_state(STATE_FILE.read_bytes(), "fixture")[key]
    assert expected
    np.testing.assert_equal(decode_state((tmp_path / "state").read_bytes(), "copy")[key], expected)
