"""Select an output warp by the evidence of the unwarped values."""

from __future__ import annotations

import torch

from kendo_tune.gp.dataset import Dataset
from kendo_tune.gp.fitting import fit_gp
from kendo_tune.gp.kernels import Matern52
from kendo_tune.gp.priors import Priors
from kendo_tune.gp.warping import fit_log_gap_warp

_FIT_TOLERANCE = 1.0  # nats


def select_log_gap_scale(data: Dataset, priors: Priors, scales: tuple[float, ...]) -> float:
    """Return the scale of `fit_log_gap_warp` under which the raw `data.y` are most probable."""
    y = data.y.numpy()

    def compute_log_evidence(scale: float) -> float:
        warp = fit_log_gap_warp(y, scale)
        warped = data._replace(y=torch.from_numpy(warp(y)))
        posterior = fit_gp(warped, Matern52(), priors, _FIT_TOLERANCE)
        return posterior.log_evidence + float(warp.compute_log_jacobian(y).sum())

    return max(scales, key=compute_log_evidence)
