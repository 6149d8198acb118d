"""Compare `repeats=5` with `Repeater(OptunaSearch(...), 3)` on ARLBench, with one seed per trial.

A config gets the results of the nearest recorded one. Regret is that of the selected config's mean
over all ten seeds, as a share of the median config's.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ray.tune.search import Repeater

from benchmarks.arena.curves import load_curve_task
from benchmarks.arena.searchers import make_searcher
from benchmarks.arena.task import Config, to_unit_interval
from kendo_tune.models.best_trial import estimate_best_trial

INSTANCES = ("arlbench-atari_qbert_dqn", "arlbench-brax_ant_sac")
REPEATER_SIZE = 3
Evaluate = Callable[[Config], tuple[float, float]]  # returns one seed's loss and the true mean


def load_problem(data_directory: Path, instance: str, seed: int) -> tuple[Config, Evaluate]:
    """Return the space, and losses scaled so that the best true mean is 0 and the median 1."""
    space = load_curve_task(data_directory, instance, 1).space
    with np.load(data_directory / "curves" / f"{instance}.npz") as file:
        unit, weights, losses = file["unit"], file["weights"], file["seed_curves"][..., -1]
    means = losses.mean(1)
    losses = (losses - means.min()) / (np.median(means) - means.min())
    losses = np.random.default_rng(seed).permutation(losses, axis=1)

    def evaluate(config: Config) -> tuple[float, float]:
        point = [to_unit_interval(domain, config[key]) for key, domain in space.items()]
        row = (np.square(unit - point) @ weights).argmin()
        return float(losses[row, config.get("__trial_index__", 0)]), float(losses[row].mean())

    return space, evaluate


def run_trial(searcher: Any, trial_id: str, evaluate: Evaluate) -> tuple[float, float]:
    loss, true_loss = evaluate(searcher.suggest(trial_id))
    searcher.on_trial_complete(trial_id, {"loss": loss})
    return loss, true_loss


def run_repeater(space: Config, evaluate: Evaluate, seed: int, counts: list[int]) -> list[float]:
    """Return the regret of the best mean after each of `counts` trials."""
    searcher = Repeater(make_searcher("optuna-tpe", space, {"loss": "min"}, seed), REPEATER_SIZE)
    trials = np.array([run_trial(searcher, str(i), evaluate) for i in range(max(counts))])
    groups = [trials[:count].reshape(-1, REPEATER_SIZE, 2).mean(1) for count in counts]
    return [group[group[:, 0].argmin(), 1] for group in groups]


def run_kendo(
    space: Config, evaluate: Evaluate, seed: int, counts: list[int], repeats: int | None
) -> list[list[float]]:
    """Return the regret, the interval's width and whether it covers, after each of `counts`."""
    searcher: Any = make_searcher("kendo", space, {"loss": "min"}, seed, repeats=repeats)
    true_losses, rows = [], []
    for count in range(1, max(counts) + 1):
        true_losses.append(run_trial(searcher, str(count), evaluate)[1])
        if count in counts:
            row, _, interval = estimate_best_trial(searcher.study.history, np.arange(count))
            low, high = interval or (np.nan, np.nan)
            is_covered = low <= -true_losses[row] <= high if interval else np.nan
            rows.append([true_losses[row], high - low, is_covered])
    assert not searcher.fallback_count
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the arena's data directory")
    parser.add_argument("--trials", type=int, nargs="+", default=[30, 60], help="multiples of 3")
    parser.add_argument("--repeats", type=json.loads, default=5, help="a number, or null")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(20))
    args = parser.parse_args()
    for instance in INSTANCES:
        problems = [(*load_problem(args.data, instance, seed), seed) for seed in args.seeds]
        own = np.array([run_kendo(*problem, args.trials, args.repeats) for problem in problems])
        rival = np.array([run_repeater(*p, [2 * count for count in args.trials]) for p in problems])
        for index, count in enumerate(args.trials):
            regrets, widths, is_covered = own[:, index].T
            errors = [v.std() / len(v) ** 0.5 for v in (regrets, rival[:, index])]
            print(
                f"{instance}: regret {regrets.mean():.3f} ±{errors[0]:.3f} after {count} trials; "
                f"Repeater {rival[:, index].mean():.3f} ±{errors[1]:.3f} after {2 * count}. "
                f"{np.nansum(is_covered):.0f} of {np.isfinite(widths).sum()} intervals cover the "
                f"true mean; their median width is {np.nanmedian(widths):.2f}.",
                flush=True,
            )


if __name__ == "__main__":
    main()
