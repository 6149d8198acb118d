"""Replay `min_gain` on 300-trial searches of the arena's tuning tasks.

Each threshold is a share of the gap between a task's median config and its best known one.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from benchmarks.arena.tasks import load_task
from benchmarks.arena.tracks import SCALES, TRACKS
from kendo_tune import KendoSearch
from kendo_tune.study.termination import estimate_doubling_gain, is_check_due

BUDGET = 300
THRESHOLDS = (0.005, 0.01, 0.02, 0.05)


def record_search(data_directory: Path, name: str, seed: int) -> np.ndarray:
    """Return the best score and the checked gain after each trial, in units of the task's gap.

    The search ends early once the gain of doubling is known for every threshold.
    """
    task, rows, last_count = load_task(data_directory, name), [], None
    gap = SCALES[name]["typical"][0] - SCALES[name]["best"][0]
    [(metric, mode)] = task.modes.items()
    search = KendoSearch(task.space, metric, mode, seed=seed)
    for count in range(1, BUDGET + 1):
        search.on_trial_complete(str(count), task.evaluate(search.suggest(str(count))))
        history, gain = search.study.history, None
        if is_check_due(count, len(history.space.parameters)):
            gain = estimate_doubling_gain(history)
        rows.append((history["scores"][:, 0].max(), np.inf if gain is None else gain))
        if last_count is None and rows[-1][1] < gap * min(THRESHOLDS):
            last_count = 2 * count if 2 * count <= BUDGET else count
        if count == last_count:
            break
    return np.array(rows).T / gap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the arena's data directory")
    parser.add_argument("--track", default="tuning")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(20))
    args = parser.parse_args()
    runs = [record_search(args.data, t, s) for t in TRACKS[args.track].tasks for s in args.seeds]
    for threshold in THRESHOLDS:
        stops = [1 + np.append(gains[:-1] < threshold, True).argmax() for _, gains in runs]
        # The gain of doubling is known only for a search that stops within half of the budget.
        are_correct = [
            best[2 * stop - 1] - best[stop - 1] < threshold
            for (best, _), stop in zip(runs, stops, strict=True)
            if 2 * stop <= BUDGET
        ]
        print(
            f"min_gain {threshold:.1%}: median stop at {np.median(stops):.0f} trials; "
            f"{len(are_correct)} of {len(runs)} stop by {BUDGET // 2}, of which "
            f"{sum(are_correct)} would have gained less"
        )


if __name__ == "__main__":
    main()
