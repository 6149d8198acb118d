"""A driver that dies while trials are paused: `python -m tests.paused_driver ADDRESS PATH`."""

import json
import os
import signal
import sys
from pathlib import Path

import ray
from ray import tune

from kendo_tune import KendoScheduler
from kendo_tune.ray_adapter.internals import get_tune_context
from tests.checkpointing_trainables import EPOCHS, train_with_checkpoints
from tests.searcher_helpers import UNIT_SQUARE, make_searcher
from tests.tune_helpers import run_tuner

TRIAL_COUNT = 10


class RecordPausedTrials(tune.Callback):
    """Writes the paused trials before the kill, and at the first step after the restore."""

    def __init__(self, directory):
        self.directory = Path(directory)

    def on_step_begin(self, iteration, trials, **info):
        paused_ids = sorted(trial.trial_id for trial in trials if trial.status == "PAUSED")
        if os.environ.get("KILL_TARGET_PID") != str(os.getpid()):
            if not (self.directory / "restored.json").exists():
                (self.directory / "restored.json").write_text(json.dumps(paused_ids))
        elif len(paused_ids) > 1 and any(is_training(trial) for trial in trials):
            get_tune_context().controller.checkpoint(force=True, wait=True)
            (self.directory / "killed.json").write_text(json.dumps(paused_ids))
            os.kill(os.getpid(), signal.SIGKILL)


def is_training(trial):
    return trial.status == "RUNNING" and not trial.is_saving


if __name__ == "__main__":
    from tests import paused_driver  # pickles the callback by module name, not as __main__

    address, path = sys.argv[1:]
    os.environ["KILL_TARGET_PID"] = str(os.getpid())
    ray.init(address, log_to_driver=False)
    run_tuner(
        train_with_checkpoints,
        make_searcher(None),
        path,
        TRIAL_COUNT,
        UNIT_SQUARE | {"log_directory": path, "seconds": 0.1},
        {"callbacks": [paused_driver.RecordPausedTrials(path)]},
        scheduler=KendoScheduler(EPOCHS),
    )
