"""`prior`, `fidelity`, `repeats` and `min_gain` together, through a real Tuner and its restore."""

import numpy as np
import pytest
from ray import tune
from ray.tune.search import Repeater

from kendo_tune import KendoSearch, best_result
from tests.tune_helpers import make_tuner, run_tuner

pytestmark = pytest.mark.usefixtures("local_ray")

SPACE = {"x": tune.uniform(0, 1), "model": {"width": tune.choice(np.array([8, 32, 128]))}}
TRIAL_COUNT = 16


def make_trainable():
    def train_model(config):
        width, index = int(config["model"]["width"]), config["__trial_index__"]
        noise = np.random.default_rng([int(1e9 * config["x"]), index]).normal(0, 0.02)
        return {"loss": (config["x"] - 0.3) ** 2 + width / 128 + noise, "flops": width}

    return train_model


def make_search():
    options = {"fidelity": "model/width", "repeats": 3, "prior": {"x": 0.5}, "min_gain": 1e-9}
    return KendoSearch(metric="loss", mode="min", seed=0, cost="flops", **options)


def test_restored_run_keeps_its_options_and_ends_at_full_scale(tmp_path):
    class InterruptRun(tune.Callback):
        def on_step_begin(self, iteration, trials, **info):
            if (
                sum(trial.is_finished() for trial in trials) >= 8
                and not (tmp_path / "interrupted").exists()
            ):
                (tmp_path / "interrupted").touch()
                raise RuntimeError("interrupted")

    run_options = {"callbacks": [InterruptRun()]}
    with pytest.raises((RuntimeError, tune.TuneError)):
        run_tuner(make_trainable(), make_search(), tmp_path, TRIAL_COUNT, SPACE, run_options)
    results = tune.Tuner.restore(str(tmp_path / "run"), make_trainable(), param_space=SPACE).fit()

    assert len(results) == TRIAL_COUNT
    ordered = sorted(results, key=lambda result: result.metrics["timestamp"])
    widths = [result.config["model"]["width"] for result in ordered]
    assert ordered[0].config["x"] == 0.5
    assert widths[0] == 128
    assert min(widths) == 8
    history = KendoSearch.from_experiment(results).study.history
    assert not history.proxy_mask[-2:].any()
    assert best_result(results).config["model"]["width"] == 128


def test_repeats_reject_a_repeater_before_any_trial(tmp_path):
    tuner = make_tuner(make_trainable(), Repeater(make_search(), 2), tmp_path, 2, SPACE)
    with pytest.raises((ValueError, tune.TuneError), match="repeats replaces Repeater"):
        tuner.fit()
