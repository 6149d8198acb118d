"""The ask/tell core and its builder, without Tune."""

import subprocess
import sys
from dataclasses import replace

import pytest

from kendo_tune.execution import LocalExecutor
from kendo_tune.space.domains import ChoiceDomain, NumericDomain
from kendo_tune.space.search_space import SearchSpace
from kendo_tune.study.builder import StudyBuilder
from kendo_tune.study.settings import Settings
from kendo_tune.study.study import is_same_space
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.objectives import ObjectiveSpec
from kendo_tune.trials.warm_start import build_evaluated_trial

SCRIPT_WITHOUT_RAY = """
import sys

sys.modules["ray"] = None  # makes every import of Ray raise ImportError

from kendo_tune.execution import LocalExecutor
from kendo_tune.space.domains import NumericDomain
from kendo_tune.space.search_space import SearchSpace
from kendo_tune.study import serialization, summary
from kendo_tune.study.settings import Settings
from kendo_tune.study.state_file import decode_state, encode_state
from kendo_tune.study.study import Study
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.history import History
from kendo_tune.trials.objectives import ObjectiveSpec

settings = Settings(ObjectiveSpec.parse("loss", "min"), seed=0)
space = SearchSpace({"x": NumericDomain(0, 1)})
study = Study(settings, History(settings.objectives, space), LocalExecutor())
for trial_id in map(str, range(12)):
    loss = (study.ask(trial_id)["x"] - 0.3) ** 2
    study.report(trial_id, {"loss": loss + 1, "training_iteration": 1})
    study.tell(trial_id, EndReason.COMPLETED, {"loss": loss, "training_iteration": 2})
assert -study.history["scores"].max() < 1e-3
assert study.optimizer.fallback_count == 0
assert list(summary.compute_kernel_weights(study)) == ["loss"]

state = decode_state(encode_state(serialization.serialize_study(study)), "state")
space = serialization.load_space(state, SearchSpace)
restored = serialization.deserialize_study(state, settings, space, LocalExecutor())
assert restored.ask("next") == study.ask("next")
"""


def make_builder(domains, **fields):
    settings = Settings(ObjectiveSpec.parse("loss", "min"), seed=0)
    return StudyBuilder(settings, LocalExecutor(), "value", SearchSpace(domains), **fields)


def make_trial(config, loss=1.0):
    return build_evaluated_trial(config, loss, EndReason.COMPLETED)


def test_study_runs_and_restores_without_ray():
    command = [sys.executable, "-c", SCRIPT_WITHOUT_RAY]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_ask_rejects_a_duplicate_trial_id():
    study = make_builder({"x": NumericDomain(0, 1)}).build()
    study.ask("a")
    with pytest.raises(ValueError, match="trial_id='a'"):
        study.ask("a")


def test_build_changes_neither_the_buffers_nor_the_base():
    base = make_builder({"x": NumericDomain(0, 1)}, trials=[make_trial({"x": 0.5})]).build()
    builder = make_builder({"x": NumericDomain(0, 2)}, base=base, initial_points=[{"x": 1.5}])
    builder.add_external_trials([make_trial({"x": 1.2})])
    with pytest.raises(ValueError, match="points_to_evaluate"):
        replace(builder, space=base.space).build()
    for _ in range(2):
        study = builder.build()
        assert study.ask("a") == {"x": 1.5}
        assert study.history["point"][:, 0].tolist() == [0.5, 1.2, 1.5]
    assert (len(base.history), base.optimizer.queue) == (1, [])
    assert base.space.parameters[0].high == 1


def test_preview_follows_the_buffer_and_ignores_initial_points():
    builder = make_builder({"x": NumericDomain(0, 1)}, initial_points=[{"added_later": 1}])
    assert len(builder.get_preview().history) == 0
    builder.add_external_trials([make_trial({"x": 0.5})])
    assert len(builder.get_preview().history) == 1


def test_replace_space_matches_object_options_by_identity():
    trials = [make_trial({"model": model}) for model in (set, list, dict)]
    study = make_builder({"model": ChoiceDomain([set, list, dict])}, trials=trials).build()
    study.replace_space(SearchSpace({"model": ChoiceDomain([list, set, tuple])}))
    models = [study.space.to_config(point)["model"] for point in study.history["point"][:2]]
    assert models == [set, list]
    assert study.history["in_search_space"].tolist() == [True, True, False]


def test_instances_with_equal_reprs_are_the_same_option():
    first, second = (SearchSpace({"model": ChoiceDomain([object(), set])}) for _ in range(2))
    assert is_same_space(first, second)
