"""Call a searcher's hooks without Tune's loop, and time its suggestions."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from ray import tune

from benchmarks.arena.searchers import make_searcher


def rippled_quadratic(x: np.ndarray) -> float:
    """A shifted, non-separable quadratic plus a sine term that adds local minima; minimum 0."""
    offsets = x - np.linspace(-0.6, 0.7, len(x))
    return float(np.sum(offsets.cumsum() ** 2) + 0.1 * np.sum(np.sin(10 * offsets) ** 2))


class SearchDriver:
    """Minimises `objective` over [-1, 1] in each dimension; trials complete in random order."""

    def __init__(
        self,
        searcher_name: str,
        dimension: int,
        objective: Callable[[np.ndarray], float] = rippled_quadratic,
        seed: int = 0,
        **options: Any,
    ) -> None:
        self._space = {f"x{i}": tune.uniform(-1, 1) for i in range(dimension)}
        modes = {"loss": "min"}
        self.searcher: Any = make_searcher(searcher_name, self._space, modes, seed, **options)
        self._objective = objective
        self._rng = np.random.default_rng(seed)
        self._trial_ids = map(str, itertools.count())
        self.running_points: dict[str, np.ndarray] = {}
        self.latencies_s: list[float] = []  # One per suggestion.
        self.losses: list[float] = []

    def start_trial(self) -> str:
        trial_id = next(self._trial_ids)
        start = time.perf_counter()
        config = self.searcher.suggest(trial_id)
        self.latencies_s.append(time.perf_counter() - start)
        self.running_points[trial_id] = np.array([config[name] for name in self._space])
        return trial_id

    def complete_trial(self, trial_id: str) -> None:
        self.losses.append(self._objective(self.running_points.pop(trial_id)))
        self.searcher.on_trial_complete(trial_id, {"loss": self.losses[-1]})

    def run_trials(
        self, result_count: int, worker_count: int = 1, timeout_s: float = np.inf
    ) -> SearchDriver:
        """Run until there are `result_count` results or suggestions have taken `timeout_s`."""
        elapsed_s = sum(self.latencies_s)
        while len(self.losses) < result_count and elapsed_s < timeout_s:
            while len(self.running_points) < worker_count:
                self.start_trial()
                elapsed_s += self.latencies_s[-1]
            running_ids = list(self.running_points)
            self.complete_trial(running_ids[self._rng.integers(len(running_ids))])
        assert not getattr(self.searcher, "fallback_count", 0)
        return self
