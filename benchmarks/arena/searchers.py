"""Build the compared searchers and schedulers by name, with their default settings."""

from __future__ import annotations

import json
import logging
from typing import Any

import optuna
from ray.tune.schedulers import ASHAScheduler, TrialScheduler
from ray.tune.search import Searcher
from ray.tune.search.optuna import OptunaSearch

import kendo_tune
from benchmarks.arena.ablations import register_ablation
from benchmarks.arena.task import Task

_SAMPLERS = {"random": "RandomSampler", "optuna-tpe": "TPESampler", "optuna-gp": "GPSampler"}


def make_searcher(
    name: str, space: dict[str, Any], modes: dict[str, str], seed: int, **options: Any
) -> Searcher:
    """Build `random`, `optuna-tpe`, `optuna-gp`, `kendo`, `kendo{JSON}` or `kendo without X`.

    The JSON object and `options` apply to `KendoSearch` only; X names an ablation.
    """
    metric: Any = list(modes)
    mode: Any = list(modes.values())
    if len(modes) == 1:
        metric, mode = metric[0], mode[0]
    searcher: Searcher
    if name.startswith("kendo"):
        options_json, _, ablation = name.removeprefix("kendo").partition(" without ")
        options |= json.loads(options_json or "{}")
        if ablation:
            options["preset"] = register_ablation(ablation)
        searcher = kendo_tune.KendoSearch(metric=metric, mode=mode, seed=seed, **options)
    else:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        logging.getLogger(OptunaSearch.__module__).setLevel(logging.ERROR)  # It logs every NaN.
        sampler = getattr(optuna.samplers, _SAMPLERS[name])(seed=seed)
        searcher = OptunaSearch(metric=metric, mode=mode, sampler=sampler)
    searcher.set_search_properties(None, None, dict(space))
    return searcher


def make_scheduler(name: str | None, task: Task) -> TrialScheduler | None:
    """Build `asha` on the first metric, `pareto`, `kendo` or `kendo{JSON}`, or else `none`."""
    if name in (None, "none"):
        return None
    if name.startswith("kendo"):
        options = json.loads(name.removeprefix("kendo") or "{}")
        return kendo_tune.KendoScheduler(max_t=task.max_epochs, **options)
    grace_period = max(1, round(task.mean_epochs / 27))
    options = {"max_t": task.max_epochs, "grace_period": grace_period, "reduction_factor": 3}
    if name == "asha":
        metric, mode = next(iter(task.modes.items()))
        return ASHAScheduler(metric=metric, mode=mode, **options)
    if name == "pareto":
        return kendo_tune.ParetoScheduler(
            **options, metric=list(task.modes), mode=list(task.modes.values())
        )
    raise ValueError(f"The scheduler must be asha, pareto, kendo or none; got {name!r}.")
