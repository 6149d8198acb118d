"""The posterior of each evaluated config's mean score, when results are noisy.

A GP predicts each config from all the others, as N(m, v). The config's true mean also has a
deviation of variance ν² from that smooth surface, and each of its trials has noise of variance σ².
First trials all have the same seed, so similar configs may share a fraction of that noise, which m
then contains. Point estimates of these three are overconfident. They are integrated out, under the
likelihood of the differences between repeats and of the GP's errors among the best configs.

Shapes: C configs, G grid points of σ, ν and the fraction.
"""

from __future__ import annotations

import copy
import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr, softmax

from kendo_tune.execution import isolate_torch
from kendo_tune.gp import warping
from kendo_tune.gp.dataset import Dataset
from kendo_tune.gp.ensemble import Ensemble, match_moments
from kendo_tune.gp.fitting import fit_gp
from kendo_tune.gp.kernels import KERNELS, Matern52
from kendo_tune.gp.priors import Priors
from kendo_tune.models.learning_curve import LearningCurveModel
from kendo_tune.models.presets import PRESETS
from kendo_tune.models.subsampling import MAX_TRAINING_POINTS, select_training_rows
from kendo_tune.models.summary_job import MAX_OBSERVATIONS, fit_summary_ensemble
from kendo_tune.models.surrogates import build_kernel_set
from kendo_tune.models.training_data import build_inputs
from kendo_tune.trials.history import History, Status

MIN_CONFIGS = 10  # for a GP; with fewer, only repeats reveal noise
MAX_TRAINING_CONFIGS = 300  # of an exact GP; more are summarised at this many inducing points
MIN_LOG_BAYES_FACTOR = 3.0  # of the noisy model over the noise-free one, to accept noise
_MAX_CANDIDATES = 2048  # configs that get a posterior
_LOG_LENGTHSCALE_SHIFTS = (0, -1.5)  # starting points of a fit, relative to the prior mode
_FIT_TOLERANCE, _QUICK_FIT_TOLERANCE = 0.02, 1.0  # nats
_UNINFORMED_VARIANCE = 9.0  # v without a GP, in variances of the scores
# Log-normal priors: of σ around the GP's estimate, and of ν / σ around a median. With repeats, σ
# has a log-uniform prior over the same range.
_LOG_NOISE_STD, _DEVIATION_RATIO, _LOG_DEVIATION_STD = 0.7, 0.3, 1.0
_GRID_STDS = np.linspace(-2.5, 2.5, 11)
_SHARED_FRACTIONS = (0.0, 0.5, 0.95)
_MIN_VARIANCE = 1e-20
_LOCAL_FRACTION = 1 / 3  # of the configs, by m, whose errors count: noise varies over a space


class ConfigResults(NamedTuple):
    """The finite scores of one outcome in some trials."""

    rows: np.ndarray  # (C,) the first row of each config
    indices: np.ndarray  # (n,) each trial's index in `rows`
    scores: np.ndarray  # (n,)

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.indices)

    @property
    def has_unequal_repeats(self) -> bool:
        return len(np.unique(np.column_stack([self.indices, self.scores]), axis=0)) > len(self.rows)

    def average_repeats(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.indices, values) / self.counts


class ConfigPosterior(NamedTuple):
    """A mixture of G Gaussians for each config, on the warped scale."""

    rows: np.ndarray  # (C,) the first row of each config
    warp: warping.Warp
    mean: np.ndarray  # (C,)
    weights: np.ndarray  # (G,)
    means: np.ndarray  # (G, C)
    variances: np.ndarray  # (G, C)
    noise: float  # the posterior mean of σ²

    @property
    def variance(self) -> np.ndarray:
        return self.weights @ (self.variances + (self.means - self.mean) ** 2)

    def compute_quantiles(self, index: int, probabilities: list[float]) -> np.ndarray:
        """Return quantiles of one config's mean score, unwarped."""
        values = self.mean[index] + math.sqrt(self.variance[index]) * np.linspace(-6, 6, 481)
        z = (values[:, None] - self.means[:, index]) / np.sqrt(self.variances[:, index])
        return self.warp.inverse(np.interp(probabilities, ndtr(z) @ self.weights, values))


def collect_results(history: History, rows: np.ndarray, outcome_index: int) -> ConfigResults:
    """Return the scores of `rows`, and the forecasts of their configs' stopped repeats.

    A scheduler stops the worse repeats, so the others alone would overrate a config.
    """
    config_rows, scores = history.config_rows, history["scores"][:, outcome_index]
    is_stopped = (history["status"] == Status.STOPPED) & ~history.complete_mask
    is_stopped &= np.isin(config_rows, config_rows[rows])
    if is_stopped.any():
        scores = LearningCurveModel(history).predict(outcome_index).value
        rows = np.union1d(rows, np.flatnonzero(is_stopped & np.isfinite(scores)))
    return ConfigResults(*np.unique(config_rows[rows], return_inverse=True), scores[rows])


def fit_config_posterior(
    history: History, results: ConfigResults, *, is_quick: bool = False
) -> ConfigPosterior | None:
    """Return the posterior, or None if the scores show no noise.

    Args:
        is_quick: Fit one kernel to a subsample, and take only unequal repeats as noise.
    """
    counts, has_repeats = results.counts, len(results.scores) > len(results.rows)
    has_gp = len(counts) >= MIN_CONFIGS and bool(history.space.parameters)
    if not (results.has_unequal_repeats or (has_gp and not has_repeats and not is_quick)):
        return None
    warp = _fit_warp(results.scores)
    z = warp(results.scores)
    z_means, dof = results.average_repeats(z), len(z) - len(counts)
    sum_of_squares = np.square(z - z_means[results.indices]).sum()
    noise = sum_of_squares / max(dof, 1)
    indices = np.arange(len(counts))
    mean, variance, nugget = np.zeros(len(counts)), np.full(len(counts), _UNINFORMED_VARIANCE), 0.0
    if has_gp:
        with isolate_torch():
            fit = _predict_from_others(history, results.rows, z_means, noise / counts, is_quick)
        if fit is None:
            return None
        indices, mean, variance, nugget = fit
    # Repeats separate the GP's residual variance from the noise. Without them, it is the noise.
    variance, noise = (variance + nugget, noise) if has_repeats else (variance, nugget)
    max_count, counts, errors = counts.max(), counts[indices], z_means[indices] - mean

    # The axes are σ, ν, the shared fraction and the configs.
    noise_stds, deviation_stds = _GRID_STDS[:, None, None, None], _GRID_STDS[:, None, None]
    fractions = np.array(_SHARED_FRACTIONS if has_repeats else [0.0])[:, None]
    noises = max(noise, _MIN_VARIANCE) * np.exp(2 * _LOG_NOISE_STD * noise_stds)
    deviations = noises * _DEVIATION_RATIO**2 * np.exp(2 * _LOG_DEVIATION_STD * deviation_stds)
    shared, own = fractions * noises, variance + deviations
    # m contains the shared noise in full, and the mean of n trials 1 / n of it.
    covariances = own + shared * (1 - 1 / counts)
    totals = own + shared * (1 - 2 / counts) + noises / counts
    means = mean + covariances / totals * errors
    variances = np.maximum(own + shared - covariances**2 / totals, _MIN_VARIANCE)

    # Selecting by m, which excludes a config's own scores, does not bias the errors. Those of
    # neighbours are dependent, so together they count as `MIN_CONFIGS` observations.
    local = np.argsort(-mean)[: max(MIN_CONFIGS, int(_LOCAL_FRACTION * len(mean)))]
    deviances = (errors**2 / totals + np.log(totals))[..., local].mean(-1, keepdims=True)
    log_weights = -(deviation_stds**2 + MIN_CONFIGS * has_gp * deviances) / 2
    if has_repeats:
        # Repeats alone determine σ. Shared noise leaves one degree of freedom per further seed.
        dofs = 1 / (fractions**2 / (max_count - 1) + (1 - fractions**2) / dof)
        weights = softmax(-dofs * (noise / noises + np.log(noises)) / 2, 0)
        weights = weights * softmax(log_weights, (1, 2))
    else:
        weights = softmax(log_weights - noise_stds**2 / 2)
    weights = weights / weights.sum()
    mean_noise = float((weights * noises).sum())
    weights, means, variances = (v.reshape(weights.size, -1) for v in (weights, means, variances))
    # Only repeats show ν. A guess at it would let noisy scores outrank the GP's evidence.
    mean = weights[:, 0] @ means if has_repeats else mean + errors * variance / (variance + noise)
    rows = results.rows[indices]
    return ConfigPosterior(rows, warp, mean, weights[:, 0], means, variances, mean_noise)


def _fit_warp(scores: np.ndarray) -> warping.Warp:
    """Return a warp that is linear over the better scores, where a curve would skew the noise."""
    raw = np.unique(scores)
    if len(raw) < 3:
        return warping.fit_standard_warp(scores)
    gaps = raw[-1] - raw
    quartile, median = np.quantile(gaps[:-1], [0.25, 0.5], method="lower")
    gaps /= min(2 * median, 6 * quartile)  # the quartile, in case most scores are penalties
    warped = -np.minimum(gaps, 1) - np.log1p(np.log(np.maximum(gaps, 1)))
    warped = (warped - warped.mean()) / warped.std()
    is_distinct = np.append(np.diff(warped) > 1e-12, True)
    return warping.Warp(raw[is_distinct], warped[is_distinct])


def _predict_from_others(
    history: History, rows: np.ndarray, z: np.ndarray, noise: np.ndarray, is_quick: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float] | None:
    """Return indices into `rows`, their m and v, and the GP's own noise; None without any noise."""
    space, config = history.space, PRESETS["default"].model
    max_count = MAX_TRAINING_POINTS if is_quick else MAX_TRAINING_CONFIGS
    ranked_rows = rows[np.argsort(-z, kind="stable")]
    indices = np.searchsorted(rows, select_training_rows(history, ranked_rows, max_count))

    def build_dataset(indices: np.ndarray) -> Dataset:
        x = build_inputs(space, history["point"][rows[indices]])
        return Dataset.from_arrays(x, z[indices], noise[indices])

    data = build_dataset(indices)
    priors = config.build_priors(
        space.encoding.unordered_columns, len(space.parameters), has_fidelity_gap=True
    )
    if is_quick:
        ensemble = Ensemble.from_members([fit_gp(data, Matern52(), priors, _QUICK_FIT_TOLERANCE)])
    else:
        ensemble = _fit_ensemble(data, priors, initial_noise=0.1)
    if not noise.any():
        noise_free_priors = copy.deepcopy(priors)
        noise_free_priors.upper[-1] = noise_free_priors.lower[-1]  # theta[-1] is the log noise
        noise_free = _fit_ensemble(data, noise_free_priors, initial_noise=1e-8)
        if ensemble.log_evidence - noise_free.log_evidence < MIN_LOG_BAYES_FACTOR:
            return None
    if is_quick or len(indices) == len(rows):
        members = [(gp.predict_leave_one_out(), gp.point_noise) for gp in ensemble.members]
        errors = torch.stack([error.mean for error, _ in members])
        variances = torch.stack([error.variance - own_noise for error, own_noise in members])
        error = match_moments(ensemble.weights, errors, variances.clamp_min(0))
        return indices, z[indices] + error.mean.numpy(), error.variance.numpy(), ensemble.noise

    # The subsample over-represents favourable noise, so all results are summarised.
    inducing_count, others = len(indices), np.setdiff1d(np.arange(len(rows)), indices)
    indices = np.append(indices, others[::-1])[:MAX_OBSERVATIONS]
    data, indices = build_dataset(indices), indices[:_MAX_CANDIDATES]
    ensemble = fit_summary_ensemble(data, inducing_count, build_kernel_set(space, config))
    mean, variance = (m.numpy() for m in ensemble.predict(data.x[: len(indices)]).marginal)
    # Divide each posterior by the likelihood of the config's own score.
    leverage = np.minimum(variance / (ensemble.noise + noise[indices]), 0.9)
    mean = (mean - leverage * z[indices]) / (1 - leverage)
    return indices, mean, variance / (1 - leverage), ensemble.noise


def _fit_ensemble(data: Dataset, priors: Priors, initial_noise: float) -> Ensemble:
    # theta = [log lengthscales..., log output scale, log noise]
    starts = [
        np.append(priors.mode[:-2] + shift, [0, math.log(initial_noise)])
        for shift in _LOG_LENGTHSCALE_SHIFTS
    ]
    return Ensemble.from_members(
        [fit_gp(data, kernel, priors, _FIT_TOLERANCE, starts) for kernel in KERNELS]
    )
