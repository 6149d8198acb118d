"""A benchmark task in Tune's terms: a search space, metrics, and the training of a config."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from ray import tune

Config = dict[str, Any]
Result = dict[str, float]


class Training(NamedTuple):
    epochs: int
    # Epoch, from 1 -> the metrics and, if the task models time, the cumulative "seconds".
    evaluate: Callable[[int], Result]


@dataclass(frozen=True)
class Task:
    space: Config
    modes: dict[str, str]  # metric -> "min" or "max"
    start_training: Callable[[Config], Training]
    max_epochs: int = 1
    mean_epochs: float = 1  # the unit of the budget

    @classmethod
    def from_function(
        cls,
        space: Config,
        modes: dict[str, str],
        evaluate: Callable[[Config, int], Result],
        epochs: int = 1,
    ) -> Task:
        """Return a task whose trainings all have `epochs` epochs."""

        def start_training(config: Config) -> Training:
            return Training(epochs, lambda epoch: evaluate(config, epoch))

        return cls(space, modes, start_training, epochs, epochs)

    def evaluate(self, config: Config) -> Result:
        """Return the result of a full training."""
        training = self.start_training(config)
        return training.evaluate(training.epochs)

    def get_losses(self, result: Result) -> list[float]:
        signs = {key: 1 if mode == "min" else -1 for key, mode in self.modes.items()}
        return [sign * result.get(f"true {key}", result[key]) for key, sign in signs.items()]

    def add_noise(self, noise_std: float, seed: int) -> Task:
        """Return a task with Gaussian noise on every metric; `get_losses` stays noise-free."""
        rng = np.random.default_rng([seed, 1])

        def perturb_result(result: Result) -> Result:
            for key in self.modes:
                result |= {f"true {key}": result[key], key: rng.normal(result[key], noise_std)}
            return result

        return self._map_results(perturb_result)

    def add_initial_plateau(self, length: int, losses: list[float]) -> Task:
        """Return a task whose first `length` evaluations report `losses` for any config."""
        evaluation_indices = itertools.count()

        def overwrite_result(result: Result) -> Result:
            if next(evaluation_indices) < length:
                for (key, mode), loss in zip(self.modes.items(), losses, strict=True):
                    result[key] = loss if mode == "min" else -loss
            return result

        return self._map_results(overwrite_result)

    def estimate_training_time(self, sample_count: int = 100) -> float:
        """Return the mean seconds that a full training of a random config takes."""
        rng = np.random.default_rng(0)
        configs = [
            {key: domain.sample(random_state=rng) for key, domain in self.space.items()}
            for _ in range(sample_count)
        ]
        return float(np.mean([self.evaluate(config)["seconds"] for config in configs]))

    def _map_results(self, transform: Callable[[Result], Result]) -> Task:
        def start_training(config: Config) -> Training:
            epochs, evaluate = self.start_training(config)
            return Training(epochs, lambda epoch: transform(evaluate(epoch)))

        return replace(self, start_training=start_training)


def make_numeric_domain(low: float, high: float, is_integer: bool, is_log: bool) -> Any:
    """Return the Tune domain with the inclusive bounds `low` and `high`."""
    if is_integer:
        return (tune.lograndint if is_log else tune.randint)(int(low), int(high) + 1)
    return (tune.loguniform if is_log else tune.uniform)(low, high)


def to_unit_interval(domain: Any, value: Any) -> float:
    """Return the position of `value` between the smallest and largest value of `domain`."""
    if isinstance(domain, tune.search.sample.Categorical):
        return domain.categories.index(value) / (len(domain.categories) - 1)
    high = domain.upper - 1 if isinstance(domain, tune.search.sample.Integer) else domain.upper
    points = np.array([domain.lower, high, value], dtype=float)
    is_log = isinstance(domain.get_sampler(), tune.search.sample.LogUniform)
    low, high, value = np.log(points) if is_log else points
    return float((value - low) / (high - low))
