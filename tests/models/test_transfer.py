"""Transfer learning from related runs."""

import numpy as np
import pandas as pd
import pytest
from ray import tune

from kendo_tune import KendoSearch
from tests.searcher_helpers import make_searcher, run_trials

SPACE = {name: tune.uniform(0, 1) for name in "abcdef"}


def evaluate_cone(config, shift=0.0):
    x = np.array([config[name] for name in SPACE])
    return np.sqrt(np.square(x.T - np.linspace(0.1, 0.9, 6) - shift).sum(-1))


def make_source_table(shift, sign=1):
    table = pd.DataFrame(np.random.default_rng(0).random((80, 6)), columns=list(SPACE))
    return table.assign(loss=50 + sign * 7 * evaluate_cone(table, shift))


def run_searches(trial_count, **options):
    """Return the mean best loss over three seeds, and the searchers."""
    searches = [make_searcher(SPACE, seed, **options) for seed in range(3)]
    losses = [min(run_trials(search, evaluate_cone, trial_count)[1]) for search in searches]
    return np.mean(losses), searches


def test_similar_source_tasks_save_trials():
    loss, searches = run_searches(6, related=[make_source_table(0.05), make_source_table(-0.05)])
    assert loss < 0.75 * run_searches(10)[0]
    assert all(len(search.study.history) == 6 for search in searches)
    source_weights = [
        sum(weight for name, weight in search.kernel_weights()["loss"].items() if "related" in name)
        for search in searches
    ]
    # The prior odds are 1 to 2 (two members of six), and the evidence must multiply them by 6.
    assert np.median(source_weights) > 0.75
    # Six points give weak evidence, so a single seed can fall below that.
    assert min(source_weights) > 0.6


def test_search_recovers_from_negative_transfer():
    assert run_searches(25, related=[make_source_table(0, sign=-1)])[0] < run_searches(18)[0]


def test_multi_objective_source_tasks_are_saved_and_restored(tmp_path):
    def evaluate_metrics(config):
        return {"loss": evaluate_cone(config), "ms": config["a"]}

    table = make_source_table(0.05)
    options = {"metric": ["loss", "ms"], "mode": ["min", "max"], "outcome_constraints": ["ms<0.9"]}
    search = make_searcher(SPACE, related=[table.assign(ms=table["a"])], cost="ms", **options)
    run_trials(search, evaluate_metrics, 7)
    search.save(tmp_path / "state")
    restored = KendoSearch()
    restored.restore(tmp_path / "state")
    expected, _ = run_trials(search, evaluate_metrics, 3)
    assert run_trials(restored, evaluate_metrics, 3)[0] == expected
    assert "related[0]" in restored.kernel_weights()["ms"]


@pytest.mark.parametrize(
    ("related", "message"),
    [
        ("/some/directory", "must be a list"),
        (["/no/such/directory"], "no experiment at"),
        ([make_source_table(0)[:2]], r"related\[0\] has 2 trials"),
        (
            [make_source_table(0).drop(columns="c")],
            r"related\[0\]: The table has no column for \['c'\]",
        ),
    ],
)
def test_invalid_source_task_is_rejected_at_construction(related, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        make_searcher(SPACE, related=related)
