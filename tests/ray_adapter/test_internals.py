"""Each private Ray name that the package uses, against the installed version of Ray."""

import pickle
import shutil
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.impl.placeholder import inject_placeholders
from ray.tune.schedulers import (
    ASHAScheduler,
    FIFOScheduler,
    HyperBandForBOHB,
    MedianStoppingRule,
    ResourceChangingScheduler,
)
from ray.tune.search import ConcurrencyLimiter, Repeater, Searcher

from kendo_tune.ray_adapter import internals
from kendo_tune.ray_adapter.internals import TuneContext, find_study, get_tune_context
from kendo_tune.space.placeholders import FUNCTION_TAG, OBJECT_TAG
from kendo_tune.trials.end_reason import EndReason
from tests.searcher_helpers import make_searcher
from tests.trainables import Norm
from tests.tune_helpers import count_free_gpus, run_tuner, wait_until

SPACE = {"x": tune.uniform(0, 1), "norm": tune.choice([Norm.BATCH])}
# Tune restores a copy of the searcher, so observations are recorded outside the instance.
OBSERVED = {}


class RecordingSearcher(Searcher):
    """Suggests x = 0 and then x = 1, and records what `TuneContext` provides in its hooks."""

    def set_search_properties(self, metric, mode, config, **spec):
        self.placeholder = config["norm"].categories[0]
        return True

    def suggest(self, trial_id):
        context = get_tune_context()
        OBSERVED.setdefault("suggest", []).append(
            SimpleNamespace(
                context=context,
                gpu_bundles=context.get_gpu_bundles(),
                is_finished=context.is_search_finished or context.is_experiment_finished,
            )
        )
        return {"x": len(context.get_trials()), "norm": self.placeholder}

    def on_trial_complete(self, trial_id, result=None, error=False):
        pass

    def save(self, checkpoint_path):
        Path(checkpoint_path).write_bytes(pickle.dumps(None))

    def restore(self, checkpoint_path):
        pass

    def restore_from_dir(self, checkpoint_dir):
        context = get_tune_context()
        limiter = next(internals.iter_searchers(context.controller))
        limiter.live_trials.add("not resumed")
        OBSERVED["limiter_attributes"] = set(vars(limiter))
        context.patch_restore_state()
        OBSERVED["live_trials"] = set(limiter.live_trials)
        OBSERVED["restored_norms"] = {t.status: t.config["norm"] for t in context.restored_trials}


def train_or_crash(config):
    if config["x"] == 1:
        raise RuntimeError("crash")
    return {"loss": 0.5}


@pytest.fixture(scope="module")
def results(local_ray, tmp_path_factory):
    """An experiment with one terminated and one failed trial."""
    trainable = tune.with_resources(train_or_crash, {"GPU": 0.5})
    storage_path = tmp_path_factory.mktemp("internals")
    search = RecordingSearcher(metric="loss", mode="min")
    return run_tuner(trainable, search, storage_path, 2, SPACE, metric="loss", mode="min")


def load_pickle(directory, pattern):
    return pickle.loads(max(Path(directory).glob(pattern)).read_bytes())


def test_placeholder_tags_match_tune():
    space = {"object": Norm.BATCH, "function": tune.sample_from(len)}
    config = inject_placeholders(space, defaultdict(list))
    assert (config["object"][0], config["function"][0]) == (OBJECT_TAG, FUNCTION_TAG)


def test_context_outside_tune_has_no_controller():
    context = get_tune_context()
    assert context == TuneContext()
    assert (context.get_trials(), context.get_gpu_bundles()) == ([], None)
    assert not (context.is_search_finished or context.is_experiment_finished)


def test_find_study_unwraps_searchers_and_needs_only_search_alg():
    def make_controller(searcher):
        return SimpleNamespace(search_alg=SimpleNamespace(searcher=searcher))

    search = make_searcher()
    for searcher in (search, ConcurrencyLimiter(Repeater(search, 2), 2)):
        assert find_study(make_controller(searcher)) is search.study
    assert find_study(make_controller(SimpleNamespace(study="another library's"))) is None
    assert find_study(None) is None


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        (ASHAScheduler("tokens", max_t=50), EndReason.MAX_T),
        (ASHAScheduler("tokens", max_t=50, stop_last_trials=False), EndReason.PRUNED),
        (ASHAScheduler(max_t=50), EndReason.PRUNED),
        (HyperBandForBOHB(max_t=3), EndReason.MAX_T),
        (MedianStoppingRule(), EndReason.PRUNED),
        (ResourceChangingScheduler(ASHAScheduler(max_t=3)), EndReason.MAX_T),
        (ResourceChangingScheduler(ASHAScheduler(max_t=4)), EndReason.PRUNED),
    ],
)
def test_scheduler_stop_is_classified_by_the_limit_in_its_time_attr(scheduler, expected):
    result = {"training_iteration": 3, "tokens": 50}
    assert internals.classify_scheduler_stop(scheduler, "trial", result) == expected


@pytest.mark.usefixtures("results")
def test_context_in_a_hook_has_the_controller():
    first, second = OBSERVED["suggest"][:2]
    assert isinstance(first.context.controller, internals.TuneController)
    assert type(first.context.controller.scheduler_alg) is FIFOScheduler
    assert (first.gpu_bundles, second.gpu_bundles) == (None, [0.5])
    assert not first.is_finished
    assert first.context.is_search_finished
    assert first.context.is_experiment_finished
    assert first.context.resume_config is None


@pytest.mark.usefixtures("results")
def test_enable_fail_fast_sets_the_attribute_that_the_controller_defines():
    context = OBSERVED["suggest"][0].context
    assert context.controller._fail_fast is False
    context.enable_fail_fast()
    assert context.controller._fail_fast is True


def test_restore_prunes_the_limiter_and_unresolves_restarted_configs(results, tmp_path):
    directory = shutil.copytree(results.experiment_path, tmp_path / "run")
    tuner = tune.Tuner.restore(
        str(directory), train_or_crash, param_space=SPACE, restart_errored=True
    )
    tuner.fit()
    assert {"cached_results", "num_unfinished_live_trials"} <= OBSERVED["limiter_attributes"]
    assert OBSERVED["live_trials"] == set()
    assert OBSERVED["restored_norms"][Trial.TERMINATED] is Norm.BATCH
    assert OBSERVED["restored_norms"][Trial.ERROR][0] == OBJECT_TAG


def test_result_grid_and_trial_accessors(results):
    analysis = internals.get_analysis(results)
    trial = analysis.trials[0]
    assert internals.convert_to_result(analysis, trial).metrics == results[0].metrics
    assert internals.get_filesystem(analysis) == results.filesystem
    assert internals.get_unresolved_config(trial)["norm"][0] == OBJECT_TAG
    assert trial.config["norm"] is Norm.BATCH
    assert Path(internals.get_staging_directory(trial)).is_dir()


def test_metadata_only_analysis_loads_no_dataframes_and_names_a_corrupt_file(results, tmp_path):
    directory = shutil.copytree(results.experiment_path, tmp_path / "run")
    analysis = internals.MetadataOnlyAnalysis(str(directory))
    assert (len(analysis.trials), analysis.trial_dataframes) == (2, {})
    state_path = max(directory.glob(internals.EXPERIMENT_STATE_PATTERN))
    state_path.write_text("{")
    with pytest.raises(ValueError, match=f"{state_path.name} is truncated or corrupt"):
        internals.MetadataOnlyAnalysis(str(directory))


def test_saved_tuner_and_search_generator_hold_the_objective_and_space(results):
    tuner_state = load_pickle(results.experiment_path, internals.TUNER_FILE)
    assert internals.get_tuner_objective(tuner_state) == ("loss", "min")
    state = load_pickle(results.experiment_path, internals.SEARCH_GENERATOR_PATTERN)
    assert [set(space) for space in internals.get_param_spaces(state)] == [set(SPACE)]


@pytest.mark.usefixtures("local_ray")
def test_saved_variant_generator_holds_the_space(tmp_path):
    directory = run_tuner(train_or_crash, None, tmp_path, 1, SPACE).experiment_path
    state = load_pickle(directory, internals.VARIANT_GENERATOR_PATTERN)
    assert [set(space) for space in internals.get_param_spaces(state)] == [set(SPACE)]


def test_node_affinity_fails_immediately_without_a_free_gpu(reserve_resources):
    node_id = ray.get_runtime_context().get_node_id()
    wait_until(lambda: count_free_gpus() == 2)
    assert internals.list_free_gpu_nodes() == [node_id, node_id]
    reserve_resources({"GPU": 2})
    assert internals.list_free_gpu_nodes() == []
    strategy = internals.build_node_affinity(node_id)
    task = ray.remote(num_cpus=0, num_gpus=1, scheduling_strategy=strategy)(lambda: None)
    with pytest.raises(ray.exceptions.TaskUnschedulableError):
        ray.get(task.remote())
