"""Model and acquisition hyperparameters; docs/method.md gives the rationale for the values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from kendo_tune.acquisition.improvement import INITIAL_TRIAL_COUNT
from kendo_tune.acquisition.scalarisation import Scalarisation
from kendo_tune.gp import warping
from kendo_tune.gp.kernel_set import Kernels, KernelSet, parse_kernels
from kendo_tune.gp.priors import Prior, Priors, make_gamma_prior, make_log_normal_prior
from kendo_tune.gp.trend import MeanFunction
from kendo_tune.models import subsampling
from kendo_tune.trials.history import History

_FIDELITY_GAP_LENGTHSCALE_PRIOR = make_log_normal_prior(2, 0.6)
_UNORDERED_LENGTHSCALE_FACTOR = 2.5  # prior median of an unordered column over an ordered one's
_DEFAULT_KERNELS = ("rbf", "matern32", "matern52")


@dataclass(frozen=True, eq=False)
class ModelConfig:
    """How training data are built and ensembles are fitted."""

    kernels: Kernels
    lengthscale_prior: Callable[[bool, int], Prior]  # (is_unordered, parameter_count) -> prior
    outputscale_prior: Prior
    noise_prior: Prior
    fit_warp: Callable[[np.ndarray], warping.Warp]  # for a single objective
    fit_multi_objective_warp: Callable[[np.ndarray], warping.Warp]  # also for source tasks
    learn_mean: bool
    use_quadratic_mean: bool  # an objective's prior mean may decrease towards the bounds
    use_trend: bool  # see `Trend.from_columns`
    refit_fraction: float  # fraction of the results that must be new to trigger a refit
    fit_tolerance: float  # nats
    use_additive_member: bool = False  # see `KernelSet`
    # With several objectives, evidence selects among these scales of `fit_log_gap_warp`, which
    # then replaces `fit_multi_objective_warp`.
    gap_warp_scales: tuple[float, ...] = ()
    tempering: float = 1.0  # exponent of the evidence in the kernel weights; 0 is uniform
    tail_warp_strengths: tuple[float, ...] = (0.0,)  # a regressor selects one by evidence
    variance_inflation: float = 0.0  # of a regressor, per hyperparameter per label
    tie_variance: float = 0.0  # per tied score; see `training_data._count_dominant_ties`
    extrapolate_accrued_cost: bool = True  # see `training_data._build_cost_dataset`
    use_summaries: bool = False  # see `models.summaries`; if False, large histories are subsampled
    # (history, rows ranked best first) -> the rows to train on
    select_training_rows: Callable[[History, np.ndarray], np.ndarray] = (
        subsampling.select_training_rows
    )

    def build_priors(
        self, unordered_columns: np.ndarray, parameter_count: int, *, has_fidelity_gap: bool
    ) -> Priors:
        """Return the priors, with lengthscales in the order of `training_data.InputColumns`."""
        lengthscales = [self.lengthscale_prior(u, parameter_count) for u in unordered_columns]
        if has_fidelity_gap:
            lengthscales.append(_FIDELITY_GAP_LENGTHSCALE_PRIOR)
        return Priors(lengthscales, self.outputscale_prior, self.noise_prior)

    def build_kernel_set(
        self,
        unordered_columns: np.ndarray,
        parameter_count: int,
        *,
        has_fidelity_gap: bool,
        source_posteriors: Sequence[MeanFunction] = (),
    ) -> KernelSet:
        priors = self.build_priors(
            unordered_columns, parameter_count, has_fidelity_gap=has_fidelity_gap
        )
        additive_columns = np.flatnonzero(~unordered_columns & self.use_additive_member)
        return KernelSet(
            self.kernels,
            priors,
            len(unordered_columns),
            self.tempering,
            source_posteriors,
            additive_columns.tolist(),
        )


@dataclass(frozen=True)
class AcquisitionConfig:
    """How the next point is selected, given fitted ensembles."""

    initial_design_base: int
    initial_design_per_parameter: int
    min_member_weight: float  # members with less weight are excluded from the acquisition function
    path_count: int  # posterior sample paths per member
    feature_count: int  # random Fourier features per path
    polish_paths: bool  # refine each path's optimum with L-BFGS-B
    scalarisation: Scalarisation
    use_improvement: bool  # add expected improvement, or information gain if goal="learn"
    use_disagreement: bool = True  # multiply it by the Hellinger term, if K > 1 or learning
    use_curve_model: bool = False  # suggest with the learning-curve model once trials stop early
    refinement_interval: int | None = None  # trials between local refinement steps; None disables
    max_exploration_scale: float = 4.0  # cap on the std multiplier in the improvement; 1 disables
    ideal_gap_ratio: float | None = 2.0  # see `infer_ideal_point`; None disables
    cost_exponent: float = 3.0  # initial exponent of the cost penalty; 0 disables
    reference_point: tuple[float, ...] | None = None  # of the hypervolume, as scores

    def get_design_size(self, parameter_count: int, objective_count: int = 1) -> int:
        size = self.initial_design_base + self.initial_design_per_parameter * parameter_count
        # The hypervolume's reference point needs that many trials that the model did not select.
        return (
            max(size, INITIAL_TRIAL_COUNT) if objective_count > 1 and self.use_improvement else size
        )

    def needs_optima(self, objective_count: int) -> bool:
        """Return whether the acquisition function has the disagreement term."""
        return not self.use_improvement or (self.use_disagreement and objective_count > 1)


@dataclass(frozen=True)
class Preset:
    model: ModelConfig
    acquisition: AcquisitionConfig
    goal: str = "optimize"

    @property
    def is_learning(self) -> bool:
        """Whether the goal is an accurate model of the whole space rather than its optimum."""
        return self.goal == "learn"

    def override(self, **changes: Any) -> Preset:
        """Return a copy with the given `ModelConfig` and `AcquisitionConfig` fields replaced."""
        model_changes = {
            field.name: changes.pop(field.name)
            for field in fields(ModelConfig)
            if field.name in changes
        }
        model = replace(self.model, **model_changes)
        return Preset(model, replace(self.acquisition, **changes), self.goal)


def _make_scaled_lengthscale_prior(
    median: float, log_std: float, is_unordered: bool, parameter_count: int
) -> Prior:
    # Distances in the unit cube grow as the square root of the dimension.
    median *= math.sqrt(parameter_count)
    if is_unordered:
        median *= _UNORDERED_LENGTHSCALE_FACTOR
    return make_log_normal_prior(median, log_std)


def _make_paper_lengthscale_prior(is_unordered: bool, parameter_count: int) -> Prior:
    return make_gamma_prior(3, 6)


PRESETS = {
    "default": Preset(
        ModelConfig(
            kernels=_DEFAULT_KERNELS,
            lengthscale_prior=partial(_make_scaled_lengthscale_prior, 0.38, 0.85),
            outputscale_prior=make_log_normal_prior(1.5, 1.2),
            noise_prior=make_log_normal_prior(math.exp(-9), 2.5),
            fit_warp=warping.fit_rank_warp,
            fit_multi_objective_warp=warping.fit_log_gap_warp,
            learn_mean=True,
            use_quadratic_mean=True,
            use_trend=True,
            use_additive_member=True,
            gap_warp_scales=(3.0, 50.0, 0.3),
            tie_variance=1.0,
            refit_fraction=0.1,
            fit_tolerance=1.0,
            use_summaries=True,
        ),
        AcquisitionConfig(
            initial_design_base=3,
            initial_design_per_parameter=0,
            min_member_weight=0.02,
            path_count=8,
            feature_count=64,
            polish_paths=False,
            scalarisation=Scalarisation("chebyshev", 1.0),
            use_improvement=True,
            use_curve_model=True,
            refinement_interval=2,
        ),
    ),
    "paper": Preset(
        ModelConfig(
            kernels=_DEFAULT_KERNELS,
            lengthscale_prior=_make_paper_lengthscale_prior,
            outputscale_prior=make_gamma_prior(2, 0.15),
            noise_prior=make_log_normal_prior(math.exp(-6), 3),
            fit_warp=warping.fit_standard_warp,
            fit_multi_objective_warp=warping.fit_standard_warp,
            learn_mean=False,
            use_quadratic_mean=False,
            use_trend=False,
            refit_fraction=0.0,
            fit_tolerance=1e-3,
        ),
        AcquisitionConfig(
            initial_design_base=2,
            initial_design_per_parameter=2,
            min_member_weight=0.0,
            path_count=8,
            feature_count=1024,
            polish_paths=True,
            scalarisation=Scalarisation("linear", 1.0),
            use_improvement=False,
        ),
    ),
}
_LEARNING_PRESETS = {
    "default": replace(PRESETS["default"], goal="learn").override(
        lengthscale_prior=partial(_make_scaled_lengthscale_prior, 0.25, 0.7),
        noise_prior=make_log_normal_prior(math.exp(-5), 2),
        fit_warp=warping.fit_skew_warp,
        fit_multi_objective_warp=warping.fit_skew_warp,
        use_quadratic_mean=False,
        use_trend=False,
        refit_fraction=0.05,
        fit_tolerance=0.1,
        tempering=0.75,
        gap_warp_scales=(),
        initial_design_base=5,
        tail_warp_strengths=(0.0, 0.5, 2.5),
        variance_inflation=2.0,
        use_summaries=False,
        tie_variance=0.0,
        use_curve_model=False,
        refinement_interval=None,
    ),
    "paper": replace(PRESETS["paper"], goal="learn"),
}
PRESETS_BY_GOAL = {"optimize": PRESETS, "learn": _LEARNING_PRESETS}
_BUILTIN_NAMES = tuple(PRESETS)


def register_preset(name: str, preset: Preset) -> None:
    """Make `preset=name` available in this process for `preset.goal`, as ablations need.

    A saved state stores only the name, so a process that restores it must register it too.
    """
    if name in _BUILTIN_NAMES:
        raise ValueError(f"name must differ from the built-in {_BUILTIN_NAMES}; got {name!r}.")
    PRESETS_BY_GOAL[preset.goal][name] = preset


def get_preset(goal: str, name: str, kernels: Kernels | None = None) -> Preset:
    """Return the preset `name` for `goal`, with its kernels replaced if `kernels` is given."""
    goals = tuple(PRESETS_BY_GOAL)
    if goal not in goals:
        raise ValueError(f"goal must be one of {goals}; got {goal!r}.")
    names = tuple(PRESETS_BY_GOAL[goal])
    if name not in names:
        raise ValueError(f"preset must be one of {names}; got {name!r}.")
    preset = PRESETS_BY_GOAL[goal][name]
    if kernels is None:
        return preset
    return preset.override(
        kernels=parse_kernels(kernels), use_additive_member=False, use_curve_model=False
    )
