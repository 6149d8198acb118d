"""The accumulator that the rung table shares with the history."""

from dataclasses import replace

import numpy as np
import pytest

from kendo_tune.space.domains import NumericDomain
from kendo_tune.space.search_space import SearchSpace
from kendo_tune.trials.history import History
from kendo_tune.trials.objectives import SCOPES, ObjectiveSpec
from kendo_tune.trials.successive_halving import RungTable


def build_history(scope):
    objectives = ObjectiveSpec.parse("loss", "min", scope=scope)
    history = History(objectives, SearchSpace({"x": NumericDomain(0, 1)}))
    history.add_trial("a", np.array([0.5]))
    return history


@pytest.mark.parametrize("scope", SCOPES)
def test_shared_accumulator_matches_separate_accumulator(scope):
    history, shared, separate = build_history(scope), RungTable(), RungTable()
    objectives = history.objectives
    assert not shared.has_trial("a", objectives, history)
    steps = [1, 2, 3, 2, 3, 4, 5, 6, 7]  # a retry repeats steps 2 and 3
    for step, loss in zip(steps, np.random.default_rng(0).random(len(steps)), strict=True):
        result = {"loss": loss, "training_iteration": step}
        expected = separate.get_accumulator("a", objectives, None).add_result(objectives, result)
        actual = shared.get_accumulator("a", objectives, history).add_result(objectives, result)
        assert not history.is_duplicate_result(0, result)
        history.record_result(0, result)
        assert actual == expected == history["scores"][0].tolist()
    assert shared.has_trial("a", objectives, history)
    assert shared.accumulators == {}


@pytest.mark.parametrize(("trial_id", "scope"), [("a", "avg"), ("unknown", "last")])
def test_other_objectives_and_unknown_trials_get_separate_accumulators(trial_id, scope):
    history, rungs = build_history("last"), RungTable()
    accumulator = rungs.get_accumulator(trial_id, replace(history.objectives, scope=scope), history)
    assert rungs.accumulators[trial_id] is accumulator
