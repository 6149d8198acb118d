"""Select a crashed trial to retry once, if its failure may have been transient."""

from __future__ import annotations

import numpy as np
import torch

from kendo_tune.models.surrogates import FittedModels
from kendo_tune.models.training_data import build_inputs
from kendo_tune.trials.history import History, Status

_MAX_CANDIDATES = 8  # the latest crashes to consider
_MIN_SUCCESS_PROBABILITY = 0.3  # retries stop when their estimated success rate is lower
_MAX_DOMINATING_FRACTION = 1 / 3  # of the valid trials, for a candidate to count as promising
_MIN_VALID_TRIALS = 5  # with fewer, that fraction is uninformative


def may_retry(history: History) -> bool:
    """Return whether a trial has crashed, and enough others are valid to judge its config."""
    has_crash = (history["status"] == Status.CRASHED).any()
    return bool(has_crash and history.valid_mask.sum() >= _MIN_VALID_TRIALS)


def select_retry_row(history: History, models: FittedModels) -> int | None:
    """Return the row of a promising trial that crashed once, or None.

    A trial that crashed before its first report qualifies only if its nearest neighbour succeeded.
    """
    retry_of, failed = history["retry_of"], history.failed_mask
    is_retry, has_ended = retry_of >= 0, ~history.live_mask
    is_candidate = (history["status"] == Status.CRASHED) & ~is_retry & history.candidate_mask
    is_candidate[retry_of[is_retry]] = False
    is_candidate &= ~np.isneginf(history["scores"]).any(1)  # a divergence would recur
    rows = np.flatnonzero(is_candidate)[-_MAX_CANDIDATES:]
    # Laplace's rule of succession. Running retries count as failures, which limits their number.
    success_probability = (1 + (is_retry & has_ended & ~failed).sum()) / (2 + is_retry.sum())
    if not len(rows) or success_probability < _MIN_SUCCESS_PROBABILITY:
        return None

    objectives = history.objectives
    valid_scores = history["scores"][history.valid_mask, : objectives.objective_count]
    x = build_inputs(history.space, history["point"][rows])
    upper_bounds = np.full((len(rows), len(objectives.outcomes)), np.inf)
    for index, warp in models.data.warps.items():
        mean, variance = models.ensembles.outcomes[index].predict(torch.from_numpy(x)).marginal
        upper_bounds[:, index] = warp.inverse((mean + variance.sqrt()).numpy())
    upper_bounds = np.fmax(upper_bounds, history["scores"][rows])  # the scores before the crash
    ended_rows = np.flatnonzero(has_ended)
    ended_x = build_inputs(history.space, history["point"][ended_rows])
    for row, row_x, upper_bound in zip(rows, x, upper_bounds, strict=True):
        dominating_count = (valid_scores > upper_bound[: objectives.objective_count]).all(1).sum()
        is_infeasible = (upper_bound < objectives.lower_bounds).any()
        if dominating_count > _MAX_DOMINATING_FRACTION * len(valid_scores) or is_infeasible:
            continue
        distances = np.where(ended_rows == row, np.inf, np.square(ended_x - row_x).sum(1))
        if history["progress"][row] > 0 or not failed[ended_rows[distances.argmin()]]:
            return int(row)
    return None
