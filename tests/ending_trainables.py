"""Trainables of `test_trial_endings`. Workers import this module, so it does not import torch."""

import math
import tempfile

from ray import tune

VALID_ENDINGS = ["full", "gaps", "return", "done", "criterion"]


def report_result(metrics, with_checkpoint):
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = tune.Checkpoint.from_directory(directory) if with_checkpoint else None
        tune.report(metrics, checkpoint=checkpoint)


def train_until_ending(config):
    """Report `loss` for the scheduler, and a metric per valid ending on which its trial is best."""
    ending = config["ending"]
    # Each trial has a lower loss than all before it, so that only the poor one is cut.
    loss = 100 if ending == "poor" else 10 - config["order"].index(ending)
    for epoch in range(1, 9):
        scores = {name: float(name != ending) for name in VALID_ENDINGS}
        if ending not in VALID_ENDINGS:
            scores = dict.fromkeys(scores, config["poor_score"] if ending == "poor" else -1)
        if (ending == "gaps" and epoch % 2) or (ending == "diverge" and epoch == 3):
            scores = dict.fromkeys(scores, math.nan)
        is_third = epoch == 3
        result = {f"score_{name}": score for name, score in scores.items()} | {
            "loss": loss,
            "tokens": 100 * epoch,
            "done": is_third and ending == "done",
            "converged": is_third and ending == "criterion",
            "timeout": is_third and ending == "timeout",
        }
        # With a checkpoint, Tune defers its decision until the checkpoint is saved.
        report_result(result, config["with_checkpoints"])
        if is_third and ending == "crash":
            raise RuntimeError("crash")
        if is_third and ending in ("return", "diverge"):
            return


class RisingLoss(tune.Trainable):
    """The loss grows with the iteration, so that a trial cut early has the lowest."""

    def step(self):
        return {"loss": self.config["x"] + 10 * self.iteration}

    def save_checkpoint(self, checkpoint_dir):
        return {}

    def load_checkpoint(self, checkpoint):
        pass

    def reset_config(self, new_config):
        return True


def train_repeat(config):
    losses = {"stable": [0.3, 0.4, 0.2], "unstable": [0.9, 0.1, 0.8], "crashing": [None, 0.2, None]}
    loss = losses[config["variant"]][config["__trial_index__"]]
    for epoch in (1, 2):
        tune.report({"epoch": epoch, "seconds": 5 * epoch} | ({"loss": loss} if epoch == 2 else {}))
        if loss is None:
            raise RuntimeError("crash")


def train_container(config):
    return {"loss": [set, list, dict].index(config["container"])}
