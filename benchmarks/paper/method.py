"""The interface between the runner and a method."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from benchmarks.paper.problems import Problem


class Method(ABC):
    def __init__(self, problem: Problem, seed: int, pool: np.ndarray | None) -> None:
        self.problem, self.seed, self.pool = problem, seed, pool
        self.rng = np.random.default_rng([seed, 1])

    @abstractmethod
    def fit(self, x: np.ndarray, y: np.ndarray) -> None:
        """Update the model with all `(n, d)` points and `(n, K)` values observed so far."""

    @abstractmethod
    def propose(self) -> np.ndarray:
        """Return the next `(d,)` point."""

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and standard deviation of new observations."""
        raise NotImplementedError

    def get_diagnostics(self) -> dict[str, object]:
        """Return additional fields for the record of the last iteration."""
        return {}

    def get_unlabelled_rows(self, x: np.ndarray) -> np.ndarray:
        """Return the pool without the rows of `x`."""
        return self.pool[~(self.pool[:, None] == x).all(2).any(1)]

    def sample_random_point(self, x: np.ndarray) -> np.ndarray:
        if self.pool is None:
            return self.rng.random(self.problem.dimension)
        return self.rng.choice(self.get_unlabelled_rows(x))
