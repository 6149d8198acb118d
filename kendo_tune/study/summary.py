"""Summaries of a study: its Pareto front, the front's hypervolume and the kernel weights."""

from __future__ import annotations

from collections import deque
from typing import Any

import moocore
import numpy as np
import pandas as pd

from kendo_tune.gp.kernel_set import parse_kernels
from kendo_tune.study.settings import ReferencePoint, to_reference_scores
from kendo_tune.study.study import Study
from kendo_tune.trials.history import History
from kendo_tune.trials.pareto import is_non_dominated


def compute_kernel_weights(study: Study) -> dict[str, dict[str, float]]:
    """Return the weights by metric and kernel name; uniform for a metric without results."""
    ensembles = study.optimizer.fit_current_ensembles().outcomes
    names = list(parse_kernels(study.settings.build_preset().model.kernels))
    weights: dict[str, dict[str, float]] = {}
    for index, outcome in enumerate(study.history.objectives.outcomes):
        if index in ensembles:
            weights.setdefault(outcome.metric, ensembles[index].get_kernel_weights())
        else:
            weights.setdefault(outcome.metric, dict.fromkeys(names, 1 / len(names)))
    return weights


def find_pareto_rows(history: History, mask: np.ndarray) -> np.ndarray:
    """Return the non-dominated valid rows within `mask`, best first by the first objective.

    Under `repeats`, configs are compared by their mean scores, and each has one row.
    """
    rows, scores = np.flatnonzero(history.valid_mask & mask), history.mean_scores
    rows = rows[is_non_dominated(scores[rows, : history.objectives.objective_count])]
    rows = np.flatnonzero(history.select_first_repeats(np.isin(np.arange(len(history)), rows)))
    return rows[np.argsort(-scores[rows, 0], kind="stable")]


def build_trial_table(
    history: History, rows: np.ndarray, configs: list[dict[str, object]]
) -> pd.DataFrame:
    """Return each trial's id, metric values and flattened config."""
    trial_ids = list(history.row_by_trial_id)
    columns: dict[str, object] = {"trial_id": [trial_ids[row] for row in rows]}
    for outcome, scores in zip(history.objectives.outcomes, history.mean_scores.T, strict=True):
        columns.setdefault(outcome.metric, outcome.sign * scores[rows])
    flat_configs = [flatten_config(config) for config in configs]
    return pd.concat([pd.DataFrame(columns), pd.DataFrame(flat_configs)], axis=1)


def compute_hypervolume(
    history: History, rows: np.ndarray, reference_point: ReferencePoint | None
) -> float:
    """Return the hypervolume of `rows`; `reference_point` defaults to the worst valid scores."""
    scores = history.mean_scores[:, : history.objectives.objective_count]
    if reference_point is None:
        reference = scores[history.valid_mask].min(0, initial=np.inf)
    else:
        reference = np.array(to_reference_scores(reference_point, history.objectives))
    if not len(rows):
        return 0.0
    return float(moocore.hypervolume(scores[rows], ref=reference, maximise=True))


def flatten_config(config: dict[str, object]) -> dict[str, object]:
    """Return `{"config/a/b": value}` in breadth-first order, like the columns of Tune's tables."""
    flat_config = {}
    queue: deque[tuple[str, Any]] = deque([("config", config)])
    while queue:
        path, node = queue.popleft()
        if isinstance(node, dict):
            queue.extend((f"{path}/{key!s}", value) for key, value in node.items())
        else:
            flat_config[path] = node
    return flat_config
