"""Tune pickles the hook classes. Their pickles must not depend on the package's other modules."""

import copy
import io
import pickle
from types import SimpleNamespace

import pandas as pd
import pytest
from ray import cloudpickle, tune
from ray.tune.impl.placeholder import create_resolvers_map, inject_placeholders

from kendo_tune import KendoLogger, KendoScheduler, KendoSearch, ParetoScheduler
from tests.searcher_helpers import UNIT_SQUARE, make_searcher, run_trials
from tests.trainables import Norm, evaluate_quadratic

SPACE = UNIT_SQUARE | {
    "norm": tune.choice(list(Norm)),
    "optimizer": tune.choice([{"momentum": tune.uniform(0, 1)}, "adam"]),
}


class RecordingUnpickler(pickle.Unpickler):
    """Records the names that a pickle imports from this package."""

    def __init__(self, content):
        super().__init__(io.BytesIO(content))
        self.package_names = set()

    def find_class(self, module, name):
        if module.startswith("kendo_tune"):
            self.package_names.add(f"{module}.{name}")
        return super().find_class(module, name)


def list_pickled_names(value):
    unpickler = RecordingUnpickler(cloudpickle.dumps(value))
    unpickler.load()
    return unpickler.package_names


def copy_by_pickle(value):
    return pickle.loads(cloudpickle.dumps(value))


def make_buffered_searcher():
    """Return a searcher that has no space yet, and an entry in each of its buffers."""
    table = pd.DataFrame({"x": [0.1, 0.4, 0.8], "y": [0.2, 0.9, 0.5], "loss": [1.0, 2.0, None]})
    search = make_searcher(
        None,
        points_to_evaluate=[{"x": 0.25}],
        constraints=[lambda config: config["x"] < 0.9],
        related=[table.fillna(3.0)],
    )
    search.add_evaluated_point({"x": 0.5, "y": 0.5}, 4.0, pruned=True)
    search.add_evaluated_trials(table.assign(state=["COMPLETE", "COMPLETE", "RUNNING"]))
    return search


def make_active_searcher():
    """Return a searcher with fitted models, whose objects Tune has replaced by placeholders."""
    search = make_searcher(SPACE, constraints=[lambda config: config["norm"] in Norm])
    param_space = inject_placeholders(copy.deepcopy(SPACE), create_resolvers_map())  # in place
    search.set_search_properties(None, None, param_space)
    run_trials(search, evaluate_quadratic, 8)
    return search


def make_attached_scheduler():
    """Return a scheduler whose first rung holds two trials, with losses 1 and 2."""
    search, scheduler = make_searcher(), ParetoScheduler(max_t=4, reduction_factor=2)
    controller = SimpleNamespace(search_alg=SimpleNamespace(searcher=search))
    for loss in (1, 2):
        trial = SimpleNamespace(trial_id=str(loss))
        search.suggest(trial.trial_id)
        scheduler.on_trial_add(controller, trial)
        scheduler.on_trial_result(controller, trial, {"loss": loss, "training_iteration": 1})
    return scheduler


@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        (KendoSearch, "kendo_tune.searcher.KendoSearch"),
        (make_buffered_searcher, "kendo_tune.searcher.KendoSearch"),
        (make_active_searcher, "kendo_tune.searcher.KendoSearch"),
        (ParetoScheduler, "kendo_tune.scheduler.ParetoScheduler"),
        (make_attached_scheduler, "kendo_tune.scheduler.ParetoScheduler"),
        (KendoLogger, "kendo_tune.callback.KendoLogger"),
    ],
)
def test_pickle_names_only_the_hook_class(factory, expected):
    assert list_pickled_names(factory()) == {expected}


@pytest.mark.parametrize("copy_value", [copy.deepcopy, copy_by_pickle])
def test_copy_of_an_active_searcher_suggests_the_same_configs(copy_value):
    search = make_active_searcher()
    duplicate = copy_value(search)
    assert (duplicate.state, duplicate.metric, duplicate.mode) == (search.state, "loss", "min")
    expected = run_trials(search, evaluate_quadratic, 3)
    assert run_trials(duplicate, evaluate_quadratic, 3) == expected


@pytest.mark.parametrize("copy_value", [copy.deepcopy, copy_by_pickle])
def test_copy_of_a_configuring_searcher_keeps_its_buffers(copy_value):
    search = make_buffered_searcher()
    duplicate = copy_value(search)
    for instance in (search, duplicate):
        instance.set_search_properties(None, None, UNIT_SQUARE)
    assert (len(duplicate.study.history), len(duplicate.study.source_tasks)) == (3, 1)
    assert copy_value(duplicate).unused_rows.index.tolist() == [2]
    expected = run_trials(search, evaluate_quadratic, 4)
    assert run_trials(duplicate, evaluate_quadratic, 4) == expected


@pytest.mark.parametrize(("loss", "expected"), [(0, "CONTINUE"), (3, "STOP")])
def test_copy_of_a_scheduler_keeps_its_rungs(loss, expected):
    scheduler = copy_by_pickle(make_attached_scheduler())
    result = {"loss": loss, "training_iteration": 1}
    assert scheduler.on_trial_result(None, SimpleNamespace(trial_id="new"), result) == expected


@pytest.mark.parametrize("hook_class", [KendoSearch, KendoScheduler, ParetoScheduler])
def test_subclass_attributes_are_pickled(hook_class):
    class Labelled(hook_class):
        def __init__(self):
            super().__init__()
            self.label = "custom"

    assert copy_by_pickle(Labelled()).label == "custom"


@pytest.mark.parametrize("hook_class", [KendoSearch, KendoScheduler, ParetoScheduler])
@pytest.mark.parametrize(
    ("state", "message"), [({}, "kendo-tune migrate"), ({"version": 99}, "newer kendo-tune")]
)
def test_unsupported_pickle_version_raises(hook_class, state, message):
    with pytest.raises(ValueError, match=message):
        hook_class.__new__(hook_class).__setstate__(state)
