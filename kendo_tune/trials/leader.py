"""Select the trial to show while a run has no valid one."""

from __future__ import annotations

import numpy as np

from kendo_tune.trials.history import History
from kendo_tune.trials.pareto import rank_trials


def find_leading_trial(history: History, mask: np.ndarray) -> tuple[int, str] | None:
    """Return the best row in `mask` that is still training or a proxy, and why it is not valid."""
    is_proxy = history.proxy_mask
    groups = {
        "not fully trained": ~is_proxy & ~history.complete_mask,
        f"below the upper bound of {history.objectives.fidelity}": is_proxy,
    }
    for reason, is_member in groups.items():
        is_eligible = mask & is_member & ~history.failed_mask
        scores = np.where(is_eligible[:, None], history["scores"], np.nan)
        for row in rank_trials(scores, history.objectives)[:1]:
            return int(row), reason
    return None
