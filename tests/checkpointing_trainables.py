"""Trainables that log each epoch that they train, independently of Tune's own logs."""

import json
import tempfile
import time
from pathlib import Path

from ray import tune

EPOCHS = 8


def compute_loss(config, epoch):
    return (config["x"] - 0.3) ** 2 + (config["y"] - 0.7) ** 2 + 1 / epoch


def train_epoch(config, trial_id, epoch):
    """Return the epoch's report. x = 0 explodes, and x = 1 crashes."""
    time.sleep(config.get("seconds", 0.02))
    if config["x"] == 1:
        raise RuntimeError("out of memory")
    with Path(config["log_directory"], f"{trial_id}.epochs").open("a") as log:
        print(epoch, file=log)
    has_exploded = config["x"] == 0 and epoch > 1
    return {"loss": 1e20 if has_exploded else compute_loss(config, epoch), "epoch": epoch}


def read_trained_epochs(log_directory):
    """Return the epochs that each trial has trained, by trial id."""
    paths = Path(log_directory).glob("*.epochs")
    return {path.stem: list(map(int, path.read_text().split())) for path in paths}


def read_checkpoint_epoch(checkpoint):
    with checkpoint.as_directory() as directory:
        return json.loads(Path(directory, "epoch.json").read_text())


def train_with_checkpoints(config):
    checkpoint = tune.get_checkpoint()
    start = read_checkpoint_epoch(checkpoint) if checkpoint and config.get("loads", True) else 0
    for epoch in range(start + 1, config.get("epochs", EPOCHS) + 1):
        report = train_epoch(config, tune.get_context().get_trial_id(), epoch)
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "epoch.json").write_text(json.dumps(epoch))
            tune.report(report, checkpoint=tune.Checkpoint.from_directory(directory))


class CheckpointingTrainable(tune.Trainable):
    def setup(self, config):
        self.epoch = 0

    def reset_config(self, new_config):
        self.epoch = 0
        return True

    def step(self):
        self.epoch += 1
        return train_epoch(self.config, self.trial_id, self.epoch)

    def save_checkpoint(self, checkpoint_dir):
        Path(checkpoint_dir, "epoch.json").write_text(json.dumps(self.epoch))

    def load_checkpoint(self, checkpoint):
        self.epoch = json.loads(Path(checkpoint, "epoch.json").read_text())
