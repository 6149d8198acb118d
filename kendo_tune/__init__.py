"""KENDO for Ray Tune: Bayesian optimisation with an ensemble of Gaussian processes."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kendo_tune.active.learner import ActiveLearner as ActiveLearner
    from kendo_tune.botorch_adapter import EnsembleGP as EnsembleGP
    from kendo_tune.botorch_adapter import KendoAL as KendoAL
    from kendo_tune.botorch_adapter import KendoBO as KendoBO
    from kendo_tune.callback import KendoLogger as KendoLogger
    from kendo_tune.ray_adapter.results import best_result as best_result
    from kendo_tune.ray_adapter.results import hypervolume as hypervolume
    from kendo_tune.ray_adapter.results import pareto_front as pareto_front
    from kendo_tune.report.report import Report as Report
    from kendo_tune.scheduler import KendoScheduler as KendoScheduler
    from kendo_tune.scheduler import ParetoScheduler as ParetoScheduler
    from kendo_tune.searcher import KendoSearch as KendoSearch

# Exports are imported on first access: most of the package runs without Ray, and importing
# BoTorch is slow.
_MODULE_BY_EXPORT = {
    "ActiveLearner": "active.learner",
    "EnsembleGP": "botorch_adapter",
    "KendoAL": "botorch_adapter",
    "KendoBO": "botorch_adapter",
    "KendoLogger": "callback",
    "KendoScheduler": "scheduler",
    "KendoSearch": "searcher",
    "ParetoScheduler": "scheduler",
    "Report": "report.report",
    "best_result": "ray_adapter.results",
    "hypervolume": "ray_adapter.results",
    "pareto_front": "ray_adapter.results",
}
__all__ = list(_MODULE_BY_EXPORT)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_BY_EXPORT})
