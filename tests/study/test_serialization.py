"""Saving and restoring state files, without a Ray cluster."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
from ray import tune

from kendo_tune import KendoSearch
from kendo_tune.study.serialization import serialize_study
from kendo_tune.study.state_file import FORMAT_VERSION, decode_state
from kendo_tune.trials.end_reason import EndReason, Status
from tests.searcher_helpers import (
    UNIT_SQUARE,
    are_distinct,
    make_searcher,
    run_trials,
    suggest_trial,
)
from tests.trainables import evaluate_quadratic

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def state_path(tmp_path):
    search = make_searcher()
    run_trials(search, evaluate_quadratic, 7)
    search.save(tmp_path / "state")
    return tmp_path / "state"


def evaluate_two_objectives(config):
    if config["x"] > 0.8:
        raise RuntimeError("crash")
    return {"a": evaluate_quadratic(config), "b": config["x"], "ms": config["y"]}


@pytest.mark.parametrize("saved_trial_count", [2, 5, 13])
@pytest.mark.parametrize(
    ("options", "objective"),
    [
        ({"points_to_evaluate": [{"x": 0.1}, {"x": 0.2}, {"y": 0.3}]}, evaluate_quadratic),
        ({"preset": "paper"}, evaluate_quadratic),
        ({"constraints": [lambda config: config["x"] > config["y"]]}, evaluate_quadratic),
        (
            {
                "metric": ["a", "b"],
                "mode": ["min", "max"],
                "outcome_constraints": ["ms<.6"],
                "reference_point": [1, 0.1],
            },
            evaluate_two_objectives,
        ),
    ],
)
def test_restored_run_equals_uninterrupted_run(options, objective, saved_trial_count, tmp_path):
    first = make_searcher(**options)
    configs, _ = run_trials(first, objective, saved_trial_count)
    first.save(tmp_path / "state")
    second = KendoSearch()
    second.restore(tmp_path / "state")
    configs += run_trials(second, objective, 5)[0]
    assert configs == run_trials(make_searcher(**options), objective, saved_trial_count + 5)[0]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: b"", "damaged"),
        (lambda content: content[: len(content) // 2], "damaged"),
        (lambda content: content.replace(b'"seed": 0', b'"seed": 1'), "damaged"),
        (lambda content: content.replace(b"state 3\n", b"state 4\n"), "newer kendo-tune"),
    ],
)
def test_invalid_state_file_raises_and_is_not_overwritten(state_path, corrupt, message):
    content = corrupt(state_path.read_bytes())
    state_path.write_bytes(content)
    search = make_searcher()
    for hook in (search.restore, search.save, search.suggest):
        with pytest.raises(ValueError, match=message):
            hook(str(state_path))
    assert state_path.read_bytes() == content


def test_interrupted_save_keeps_the_previous_file(state_path, monkeypatch):
    def raise_interrupt(descriptor):
        raise KeyboardInterrupt

    content = state_path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        make_searcher().save(state_path)
    assert state_path.read_bytes() == content
    assert list(state_path.parent.iterdir()) == [state_path]


def test_array_reference_point_is_restored(tmp_path):
    search = make_searcher(metric=["a", "b"], mode=["min", "min"], reference_point=np.array([1, 2]))
    search.save(tmp_path / "state")
    search.restore(tmp_path / "state")
    assert search.study.settings.reference_point == [1, 2]


def test_restore_rejects_different_objectives(state_path):
    with pytest.raises(ValueError, match=r"mode=\('min',\)"):
        make_searcher(mode="max").restore(state_path)


def test_unpicklable_constraint_must_be_passed_again(tmp_path):
    lock = threading.Lock()
    constraints = [lambda config: not lock.locked() and config["x"] < 0.5]
    make_searcher(constraints=constraints).save(tmp_path / "state")
    with pytest.raises(ValueError, match=r"Pass constraints=\.\.\. again"):
        KendoSearch().restore(tmp_path / "state")
    search = KendoSearch(constraints=constraints)
    search.restore(tmp_path / "state")
    assert suggest_trial(search)[1]["x"] < 0.5


def test_each_format_version_has_a_fixture():
    formats = range(1, FORMAT_VERSION + 1)
    assert {path.name for path in FIXTURES.glob("state-?.bin")} == {
        f"state-{n}.bin" for n in formats
    }


@pytest.mark.parametrize("name", ["state-2.bin", "state-3.bin"])
def test_saving_a_restored_fixture_reproduces_its_keys_and_values(name, tmp_path):
    search = KendoSearch()
    search.restore(FIXTURES / name)
    search.save(tmp_path / "state")
    expected = decode_state((FIXTURES / name).read_bytes(), "fixture")
    actual = decode_state((tmp_path / "state").read_bytes(), "copy")
    pickles = dict.fromkeys(["space", "constraints", "kernels", "prior"])  # vary between versions
    assert actual.keys() == expected.keys()
    np.testing.assert_equal(actual | pickles, expected | pickles)


def test_format_3_restores_end_reasons_gaps_and_repeats():
    """Trial i has `EndReason(i)`; trial 0 is paused in a gap. "a" is a group with one repeat."""
    search = KendoSearch()
    search.restore(FIXTURES / "state-3.bin")
    study = search.study
    assert [EndReason(code).name for code in study.history["end_reason"]] == [
        "NONE",
        "COMPLETED",
        "STOP_CRITERION",
        "MAX_T",
        "PRUNED",
        "SCHEDULER_STOP",
        "UNKNOWN",
        "DIVERGED",
        "INTERRUPTED",
        "CRASHED",
        "NONE",
    ]
    assert [Status(code).name for code in study.history["status"][[0, 1, 4, 8, 9, 10]]] == [
        "PAUSED",
        "FINISHED",
        "STOPPED",
        "ABANDONED",
        "CRASHED",
        "RUNNING",
    ]
    assert study.history.is_in_gap(0) and study.history.gaps.interior == {0: 1}
    assert (study.repeats.groups, study.pending_reasons) == (
        {"a": ("a", 2)},
        {"0": EndReason.PRUNED},
    )


def test_restore_keeps_results_with_their_object_options(tmp_path):
    first = make_searcher({"model": tune.choice([set, list])})
    run_trials(first, lambda config: float(config["model"] is list), 2)
    first.save(tmp_path / "state")
    second = make_searcher({"model": tune.choice([list, set])})
    second.restore(tmp_path / "state")
    assert second.pareto_front()["config/model"].item() is set


def test_format_2_restores_every_field():
    """Trial i of 8 cost i + 1 and had a loss of (i - 3)². The source task is best at x = 0.25."""
    search = KendoSearch()
    search.restore(FIXTURES / "state-2.bin")
    study = search.study
    assert search.pareto_front()[["trial_id", "loss"]].to_numpy().tolist() == [["t3", 0]]
    assert (study.settings.goal, study.settings.objectives.cost) == ("optimize", "hours")
    assert study.history["cost"].tolist() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert study.source_tasks[0].points[0].tolist() == [0.25, 0.5]
    members = ["rbf", "rough", "related[0]"]
    assert list(serialize_study(study)["optimizer"]["surrogates"]["thetas"]["0"]) == members
    assert list(search.kernel_weights()["loss"]) == members
    assert are_distinct([suggest_trial(search)[1] for _ in range(3)])
    assert search.fallback_count == 0


@pytest.mark.parametrize(
    "space", [None, UNIT_SQUARE | {"act": tune.choice(["relu", "gelu", None])}]
)
def test_format_1_restores_every_field(space):
    """Trial i of 12 reported a = i + 1 / step and b = i for steps 1 to 3. Trial 11 is running."""
    search = KendoSearch(space)
    search.restore(FIXTURES / "state-1.bin")
    thetas = serialize_study(search.study)["optimizer"]["surrogates"]["thetas"]
    assert [list(by_kernel) for by_kernel in thetas.values()] == [
        ["rbf", "matern32", "matern52"]
    ] * 3
    front = search.pareto_front()
    assert front["trial_id"].tolist() == [f"t{i}" for i in range(11)]
    assert front["a"].tolist() == pytest.approx([i + 11 / 18 for i in range(11)])  # scope="avg"
    assert front.loc[0, ["config/x", "config/y", "config/act"]].tolist() == [0.25, 0.5, "gelu"]
    assert search.study.rungs.scores["0 1.0"]["t3"] == [-4, 3, -3]
    search.on_trial_complete("t11", {"a": 11.0, "b": 11, "training_iteration": 4})
    assert search.pareto_front()["a"].iloc[-1] == pytest.approx(11 + 11 / 24)
    assert are_distinct([suggest_trial(search)[1] for _ in range(3)])
    assert search.fallback_count == 0
