"""A driver that kills itself mid-run: `python -m tests.interrupted_driver ADDRESS PATH KIND`."""

import os
import signal
import sys
import time

import ray
from ray import tune

from kendo_tune import KendoSearch, ParetoScheduler
from tests import trainables
from tests.searcher_helpers import UNIT_SQUARE
from tests.tune_helpers import make_tuner

TRIAL_COUNT = 16
SPACE = UNIT_SQUARE | {"epochs": 3, "seconds": 0.05, "norm": tune.choice(list(trainables.Norm))}


class KillDriver(tune.Callback):
    def on_trial_result(self, iteration, trials, trial, result, **info):
        # Tuner.restore also loads this callback in the test process, which must not be killed.
        is_target = os.environ.get("KILL_TARGET_PID") == str(os.getpid())
        if is_target and len(trials) > 10 and result["training_iteration"] == 2:
            time.sleep(0.5)  # Tune copies its last snapshot to storage in the background
            os.kill(os.getpid(), signal.SIGKILL)


def run_experiment(storage_path, kind, **options):
    common = {"metric": "loss", "mode": "min", "max_concurrent_trials": 2}
    if kind == "tune.run":
        return tune.run(
            trainables.train_epochs_or_crash,
            config=SPACE,
            search_alg=make_crashing_searcher(),
            num_samples=TRIAL_COUNT,
            name="run",
            storage_path=str(storage_path),
            callbacks=[KillDriver()],
            reuse_actors=True,
            raise_on_failed_trial=False,
            verbose=0,
            **common | options,
        )
    scheduler = ParetoScheduler(max_t=3, reduction_factor=2) if kind == "scheduled" else None
    arguments = (
        trainables.train_epochs_or_crash,
        make_crashing_searcher(),
        storage_path,
        TRIAL_COUNT,
        SPACE,
    )
    return make_tuner(
        *arguments, {"callbacks": [KillDriver()]}, scheduler=scheduler, **common
    ).fit()


def make_crashing_searcher():
    return KendoSearch(points_to_evaluate=[{"x": 1.0}], seed=0)  # the trainable raises at x=1


if __name__ == "__main__":
    from tests import interrupted_driver  # pickles the callback by module name, not as __main__

    os.environ |= {"KILL_TARGET_PID": str(os.getpid()), "TUNE_GLOBAL_CHECKPOINT_S": "0.2"}
    ray.init(sys.argv[1], log_to_driver=False)
    interrupted_driver.run_experiment(*sys.argv[2:])
