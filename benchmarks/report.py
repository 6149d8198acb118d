"""Time `kendo-tune report` on a simulated transformer search, or write that search's report.

python -m benchmarks.report                         # 5,000 trials of 100 reports
python -m benchmarks.report --example report.html   # the run pictured in docs/reports.md
"""

from __future__ import annotations

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ray.train._internal.session import _TrainingResult
from ray.tune import Checkpoint
from ray.tune.experiment import Trial

from benchmarks.synthetic_experiment import write_experiment
from kendo_tune import Report
from kendo_tune.ray_adapter.internals import set_end_reason
from kendo_tune.trials.end_reason import EndReason

Config = dict[str, Any]
DIVERGENT_LR = 0.02
# What Tune adds to every report, so that the logs have a realistic size.
_TUNE_FIELDS = {"timestamp": 1800000000, "checkpoint_dir_name": "checkpoint_000000", "pid": 4242}
_TUNE_FIELDS |= {"date": "2027-01-01_00-00-00", "hostname": "node", "node_ip": "127.0.0.1"}


def sample_configs(count: int, seed: int = 0) -> list[Config]:
    rng = np.random.default_rng(seed)
    return [
        {
            "lr": float(f"{10 ** rng.uniform(-4.5, -1):.3g}"),
            "width": int(rng.choice([64, 96, 128, 1024], p=[0.3, 0.3, 0.25, 0.15])),
            "dropout": round(rng.uniform(0.1, 0.5), 3),
            "warmup": round(rng.uniform(0, 0.3), 3),
            "beta2": round(rng.uniform(0.8, 0.999), 3),
            "schedule": str(rng.choice(["cosine", "linear"])),
        }
        for _ in range(count)
    ]


def compute_final_loss(config: Config) -> float:
    """The optimum of lr is 3e-3, that of dropout is below its range, and beta2 barely matters."""
    loss = 1.6 + 0.25 * np.log10(config["lr"] / 3e-3) ** 2 + 0.8 * config["dropout"]
    return loss + 8 / config["width"] + 0.05 * config["beta2"]


def simulate_training(config: Config, length: int) -> list[Config]:
    """Return a noisy power-law curve. From `DIVERGENT_LR`, it explodes, the more for high beta2."""
    rng, steps = np.random.default_rng(int(1e9 * config["lr"])), np.arange(1, length + 1)
    final_loss = compute_final_loss(config)
    losses = final_loss + (4.6 - final_loss) * 0.7 * steps**-0.8 + rng.normal(0, 0.01, length)
    if config["lr"] >= DIVERGENT_LR:
        losses[:] = 20 * 10 ** (26 * (config["beta2"] - 0.8))
    size = 24 * config["width"] ** 2
    return [
        {"loss": loss, "parameters": size, "time_this_iter_s": 12.5, "time_total_s": 12.5 * step}
        | _TUNE_FIELDS
        for step, loss in enumerate(losses.tolist(), 1)
    ]


def write_asha_experiment(
    directory: Path,
    configs: list[Config],
    train: Callable[[Config, int], list[Config]] = simulate_training,
    length: int = 27,
    edit_trial: Callable[[Trial], None] | None = None,
) -> Path:
    """Write a run in which only the best third at each rung continues, with one checkpoint each."""
    rungs: dict[int, list[float]] = defaultdict(list)
    full_lengths: list[int] = []

    def train_until_stopped(config: Config) -> list[Config]:
        reports = train(config, length)
        full_lengths.append(len(reports))
        for step in (3**power for power in range(9) if 3**power < len(reports)):
            rungs[step].append(loss := reports[step - 1]["loss"])
            if not np.isfinite(loss) or loss > np.nanquantile(rungs[step], 1 / 3):
                return reports[:step]
        return reports

    def finish_trial(trial: Trial) -> None:
        iteration = trial.last_result.get("training_iteration", 0)
        if iteration:
            is_complete = iteration == full_lengths[-1]
            set_end_reason(trial, EndReason.MAX_T if is_complete else EndReason.PRUNED)
            checkpoint = Checkpoint(
                str(directory / trial.trial_id / f"checkpoint_{iteration - 1:06d}")
            )
            trial.on_checkpoint(_TrainingResult(checkpoint, trial.last_result))
        if edit_trial:
            edit_trial(trial)

    return write_experiment(directory, configs, train_until_stopped, finish_trial)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--example", type=Path, help="write the report of 120 trials to this file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "transformer")
        if options.example:
            write_asha_experiment(directory, sample_configs(120, seed=2))
            Report(directory, "loss", "min").save(options.example)
            return
        write_experiment(directory, sample_configs(5000), lambda c: simulate_training(c, 100))
        output = directory.with_name("report.html")
        command = [Path(sys.executable).with_name("kendo-tune"), "report", directory, "-o", output]
        start_time = time.perf_counter()
        subprocess.run([*command, "--metric", "loss", "--mode", "min"], check=True)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(
            f"{time.perf_counter() - start_time:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of "
            f"CPU, {output.stat().st_size / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    main()
