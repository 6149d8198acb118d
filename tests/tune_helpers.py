"""Run a searcher on a real Ray cluster, with settings that keep a test short."""

import time

import ray
from ray import tune

from tests.searcher_helpers import UNIT_SQUARE

# Worker start-up dominates a test's duration, so trials are sequential unless a test passes this.
CONCURRENT = {"max_concurrent_trials": None}


def make_tuner(
    trainable, search, storage_path, num_samples, space=UNIT_SQUARE, run_options=None, **options
):
    """Return a Tuner for the experiment "run"; `options` are arguments of `TuneConfig`."""
    options = {"reuse_actors": True, "max_concurrent_trials": 1} | options
    return tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(search_alg=search, num_samples=num_samples, **options),
        run_config=tune.RunConfig(
            name="run", storage_path=str(storage_path), verbose=0, **(run_options or {})
        ),
    )


def run_tuner(*arguments, **options):
    return make_tuner(*arguments, **options).fit()


def assert_history_matches_results(search, results):
    """Assert that the searcher holds each successful Tune trial once, with its last loss."""
    history = search.study.history
    expected = {r.metrics["trial_id"]: r.metrics["loss"] for r in results if not r.error}
    assert {i: -history["scores"][history.row_by_trial_id[i], 0] for i in expected} == expected
    assert history.complete_mask.sum() == len(expected)
    assert search.fallback_count == 0


def count_free_gpus():
    return ray.available_resources().get("GPU", 0)


def wait_until(condition):
    """Poll until `condition()` is true; pytest's timeout bounds the wait."""
    while not condition():
        time.sleep(0.1)
