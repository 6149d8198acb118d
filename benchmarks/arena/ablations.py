"""Variants of the default preset, each with one component disabled."""

from __future__ import annotations

from typing import Any

from kendo_tune.models.presets import PRESETS, register_preset

_PAPER_MODEL = PRESETS["paper"].model
# Ablation name -> the preset fields that it overrides. A comment names the tracks to use for a
# component that has no effect on `tuning`.
ABLATIONS: dict[str, dict[str, Any]] = {
    "trend": {"use_trend": False},
    "quadratic_mean": {"use_quadratic_mean": False},
    "warp": {
        "fit_warp": _PAPER_MODEL.fit_warp,
        "fit_multi_objective_warp": _PAPER_MODEL.fit_multi_objective_warp,
        "gap_warp_scales": (),
    },
    "warp_selection": {"gap_warp_scales": ()},  # multi
    "ideal_point": {"ideal_gap_ratio": None},  # multi
    "additive_member": {"use_additive_member": False},  # synthetic-extra
    "priors": {
        "lengthscale_prior": _PAPER_MODEL.lengthscale_prior,
        "outputscale_prior": _PAPER_MODEL.outputscale_prior,
        "noise_prior": _PAPER_MODEL.noise_prior,
    },
    "summaries": {"use_summaries": False},  # benchmarks.noisy_search
    "curve_model": {"use_curve_model": False},  # asha
    "ensemble": {"kernels": ["matern32"], "use_additive_member": False},
    "improvement": {"use_improvement": False},
    "disagreement": {"use_disagreement": False},  # multi
    "refinement": {"refinement_interval": None},
    "exploration_scale": {"max_exploration_scale": 1.0},  # parallel, multi, noisy-unseen
    "cost_penalty": {"cost_exponent": 0.0},  # asha-cost, with kernels
    "accrued_cost": {"extrapolate_accrued_cost": False},  # asha-cost, with kernels
    "tie_discount": {"tie_variance": 0.0},  # initial-plateau
}


def register_ablation(name: str) -> str:
    """Register the default preset without the component `name`; return the preset's name."""
    preset_name = f"without {name}"
    register_preset(preset_name, PRESETS["default"].override(**ABLATIONS[name]))
    return preset_name
