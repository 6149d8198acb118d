"""Select the best trial by posterior mean when the objective is noisy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kendo_tune.models.config_posterior import collect_results, fit_config_posterior
from kendo_tune.trials.history import History


class BestTrialEstimate(NamedTuple):
    row: int
    score: float
    interval: tuple[float, float] | None  # 95% interval; None if the scores are noise-free


def estimate_best_trial(
    history: History, rows: np.ndarray, excluded_rows: Sequence[int] = ()
) -> BestTrialEstimate:
    """Return the best of `rows`: by posterior mean if the scores are noisy, otherwise by score.

    Under `repeats`, it is the best-scoring trial of the best config. `excluded_rows` inform the
    posterior, but are never preferred to the best observed score.
    """
    scores, mean_scores = history["scores"][:, 0], history.mean_scores[:, 0]
    rows = rows[np.lexsort([-scores[rows], -mean_scores[rows]])]
    best_observed = BestTrialEstimate(int(rows[0]), float(mean_scores[rows[0]]), None)
    # Under scope="all", `rows` include stopped trials, whose lower scores are not noise.
    rows = rows[history.complete_mask[rows]]
    if not len(rows) or (rows[0] != best_observed.row and not history.repeat_mask[rows].any()):
        return best_observed
    posterior = fit_config_posterior(history, collect_results(history, rows, outcome_index=0))
    if posterior is None:
        return best_observed
    rows = rows[~np.isin(rows, excluded_rows) | (rows == rows[0])]
    config_rows = history.config_rows[rows]
    index = int(np.where(np.isin(posterior.rows, config_rows), posterior.mean, -np.inf).argmax())
    score = float(posterior.warp.inverse(posterior.mean[index]))
    low, high = posterior.compute_quantiles(index, [0.025, 0.975]).tolist()
    row = int(rows[(config_rows == posterior.rows[index]).argmax()])
    return BestTrialEstimate(row, score, (min(low, score), max(high, score)))
