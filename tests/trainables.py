"""Objectives and trainables. Workers import this module, so it avoids the slow import of torch."""

import enum
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import ray
from ray import tune


class Norm(enum.Enum):
    BATCH = 1
    LAYER = 2


def evaluate_quadratic(config):
    return (config["x"] - 0.3) ** 2 + (config["y"] - 0.7) ** 2


def evaluate_sinusoid(config):
    return 500 + 100 * np.sin(6 * config["x"]) + 50 * config["y"]


def report_sinusoid(config):
    tune.report({"loss": evaluate_sinusoid(config)})


def report_trade_off(config):
    tune.report({"loss": evaluate_quadratic(config), "ms": config["x"]})


def report_with_checkpoint(metrics, step):
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "state").write_text(json.dumps({"step": step} | metrics))
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(directory))


def read_checkpoint(checkpoint):
    with checkpoint.as_directory() as directory:
        return json.loads((Path(directory) / "state").read_text())


def train_one_step(config):
    time.sleep(config.get("seconds", 0))
    return {"loss": evaluate_quadratic(config)}


def make_one_step_trainable(resources):
    # `with_resources` mutates the function that it receives, which would affect later tests.
    return tune.with_resources(lambda config: train_one_step(config), resources)


def train_epochs(config):
    """Report a decreasing loss with checkpoints, resuming from a checkpoint if there is one."""
    checkpoint = tune.get_checkpoint()
    last_step = read_checkpoint(checkpoint)["step"] if checkpoint else 0
    for step in range(last_step + 1, config.get("epochs", 9) + 1):
        time.sleep(config.get("seconds", 0))
        metrics = {"loss": evaluate_quadratic(config) + 1 / step, "x": config["x"]}
        report_with_checkpoint(metrics | {"node": ray.get_runtime_context().get_node_id()}, step)


def train_epochs_or_crash(config):
    """Crash at x = 1, unless the storage directory contains a file named "crash_disabled"."""
    assert isinstance(config["norm"], Norm)
    storage_path = Path(tune.get_context().get_storage().storage_fs_path)
    if config["x"] == 1 and not (storage_path / "crash_disabled").exists():
        raise RuntimeError("crash")
    train_epochs(config)


def run_script(config):
    """Execute each action of `config["script"]`: a dict to report, "crash" or "crash once"."""
    for step, action in enumerate(config["script"], 1):
        if isinstance(action, dict):
            report_with_checkpoint(action, step)
        elif action == "crash":
            raise RuntimeError("scripted crash")
        else:
            marker = Path(config["directory"], "crashed")
            if not marker.exists():
                marker.touch()
                raise RuntimeError("scripted crash")
