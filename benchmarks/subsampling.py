"""Compare strategies for selecting the training set when there are too many trials for a GP."""

from __future__ import annotations

import numpy as np

from benchmarks.driver import SearchDriver
from kendo_tune.models.presets import PRESETS, register_preset
from kendo_tune.models.subsampling import MAX_TRAINING_POINTS, select_training_rows
from kendo_tune.trials.history import History

RESULT_COUNT, SEED_COUNT = 2000, 2


def select_best_and_strided(history: History, ranked_rows: np.ndarray) -> np.ndarray:
    half_count = MAX_TRAINING_POINTS // 2
    best_rows, other_rows = np.split(ranked_rows, [half_count])
    return np.concatenate([best_rows, other_rows[:: 1 + len(other_rows) // half_count]])


def select_best(history: History, ranked_rows: np.ndarray) -> np.ndarray:
    return ranked_rows[:MAX_TRAINING_POINTS]


STRATEGIES = {
    "best per grid cell, latest and strided": select_training_rows,
    "best and strided": select_best_and_strided,
    "best only": select_best,
}


def main() -> None:
    for name, strategy in STRATEGIES.items():
        register_preset(name, PRESETS["default"].override(select_training_rows=strategy))
        cells = []
        for seed in range(SEED_COUNT):
            driver = SearchDriver("kendo", 10, seed=seed, preset=name).run_trials(RESULT_COUNT, 64)
            cells.append(f"{min(driver.losses):8.2g}")
        print(f"{name:40} best of {RESULT_COUNT}:", *cells, flush=True)


if __name__ == "__main__":
    main()
