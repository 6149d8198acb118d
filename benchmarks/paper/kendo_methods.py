"""The presets of kendo-tune and the paper's ablations, with the CPU time of each phase."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks.paper.method import Method
from kendo_tune import ActiveLearner
from kendo_tune.execution import Job, LocalExecutor
from kendo_tune.models.presets import get_preset, register_preset
from kendo_tune.space.domains import NumericDomain
from kendo_tune.space.search_space import SearchSpace
from kendo_tune.study.settings import Settings
from kendo_tune.study.study import Study
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.history import History
from kendo_tune.trials.objectives import ObjectiveSpec
from kendo_tune.trials.warm_start import build_evaluated_trial


class TimingExecutor(LocalExecutor):
    """Sums the CPU seconds of its jobs by kind."""

    def __init__(self) -> None:
        self.phase_seconds = Counter[str]()

    def run_locally(self, kind: str, jobs: Sequence[Job]) -> list[Any]:
        start = time.process_time()
        results = super().run_locally(kind, jobs)
        self.phase_seconds[kind] += time.process_time() - start
        return results


class StudyMethod(Method):
    """Optimisation with the `Study` that `KendoSearch` wraps. `options` are its settings."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments)
        self._options = options
        self._parameter_names = [f"x{i}" for i in range(self.problem.dimension)]
        self._executor = TimingExecutor()
        self._study: Study | None = None

    def fit(self, x: np.ndarray, y: np.ndarray) -> None:
        metrics = [f"y{k}" for k in range(y.shape[1])]
        results = [dict(zip(metrics, values, strict=True)) for values in y]
        if self._study is not None:
            self._study.tell(str(len(x) - 1), EndReason.COMPLETED, results[-1])
            return
        objectives = ObjectiveSpec.parse(metrics, ["max"] * len(metrics))
        space = SearchSpace(dict.fromkeys(self._parameter_names, NumericDomain(0, 1)))
        settings = Settings(objectives, self.seed, **self._options)
        self._study = Study(settings, History(objectives, space), self._executor)
        for point, result in zip(x, results, strict=True):
            config = dict(zip(self._parameter_names, point, strict=True))
            trial = build_evaluated_trial(config, result, EndReason.COMPLETED)
            self._study.add_external_trials([trial])

    def propose(self) -> np.ndarray:
        self._executor.phase_seconds.clear()
        config = self._study.ask(str(len(self._study.history)))
        assert not self._study.optimizer.fallback_count
        return np.array([config[name] for name in self._parameter_names])

    def get_diagnostics(self) -> dict[str, object]:
        weights = self._study.optimizer.get_latest_weights().values()
        return {"phases": dict(self._executor.phase_seconds), "weights": _round_weights(weights)}


class LearnerMethod(Method):
    """Active learning with `ActiveLearner`; `random_labels` uses its model on random points."""

    def __init__(self, *arguments: Any, random_labels: bool = False, **options: Any) -> None:
        super().__init__(*arguments)
        dimension = self.problem.dimension
        bounds = [[0] * dimension, [1] * dimension] if self.pool is None else None
        self._learner = ActiveLearner(bounds, self.pool, self.seed, **options)
        self._random_labels = random_labels
        self._x = np.empty((0, dimension))

    def fit(self, x: np.ndarray, y: np.ndarray) -> None:
        for index in range(len(self._x), len(x)):
            self._learner.tell(x[index], y[index])
        self._x = x
        start = time.process_time()
        self._weights = self._learner.kernel_weights()  # The learner fits on first use.
        self._fit_s = time.process_time() - start

    def propose(self) -> np.ndarray:
        return self.sample_random_point(self._x) if self._random_labels else self._learner.ask()[0]

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._learner.predict(x)

    def get_diagnostics(self) -> dict[str, object]:
        return {"phases": {"fit": self._fit_s}, "weights": _round_weights([self._weights])}


def _round_weights(weights: Iterable[dict[str, float]]) -> list[list[float]]:
    return [[round(weight, 3) for weight in by_kernel.values()] for by_kernel in weights]


def make_kendo_factories(is_active_learning: bool) -> dict[str, Callable[..., Method]]:
    """Return a constructor for each preset and ablation, by its name in the plan."""
    method_class = LearnerMethod if is_active_learning else StudyMethod
    paper_preset = get_preset("learn" if is_active_learning else "optimize", "paper")
    register_preset("uniform", paper_preset.override(tempering=0.0))
    paper = partial(method_class, preset="paper")
    return {
        "default": method_class,
        "default, random labels": partial(LearnerMethod, random_labels=True),
        "paper": paper,
        "uniform": partial(method_class, preset="uniform"),
        **{name: partial(paper, kernels=[name]) for name in paper_preset.model.kernels},
        "chebyshev": partial(paper, scalarisation="chebyshev"),
        **{f"concentration {value}": partial(paper, concentration=value) for value in (0.2, 5)},
    }
