"""Select the next config and its fidelity level by expected gain per cost.

A trial at the target gains its expected improvement over the confirmed results. A proxy cannot be
the best trial. It gains what it is expected to add to the best posterior means at the target.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kendo_tune.acquisition.improvement import Improvement, infer_reference_point
from kendo_tune.acquisition.maximise import maximise_acquisition
from kendo_tune.acquisition.normal import compute_log_probability_above
from kendo_tune.gp.fidelity_posterior import (
    FidelityPosterior,
    FidelityPrediction,
    interpolate_levels,
)
from kendo_tune.gp.posterior import JITTER, Gaussian
from kendo_tune.models.fidelity_surrogates import FidelitySurrogates
from kendo_tune.space.priors import Prior
from kendo_tune.trials.history import History, Status
from kendo_tune.trials.pareto import is_non_dominated, rank_trials

logger = logging.getLogger(__name__)

_DESIGN_SIZE_RANGE = (4, 12)  # of the initial design at the lowest level: two per parameter
_MAX_DESIGN_COST = 1.5  # in trials at the target, at which that design ends early
_MAX_PROXY_SHARE = 0.6  # of the total cost
_MAX_CONSECUTIVE_PROXIES = 20
# Trials at one proxy level per trial at the next. Only two levels show how the optimum moves.
_MAX_LEVEL_RATIO = 2
_FINAL_TARGET_SHARE, _FINAL_TARGET_RANGE = 0.1, (2, 4)  # the last trials of a budget
_PROXY_BONUS = 2.0  # multiplies a proxy's gain: confirming a config can wait without a loss
# Proxies explore more as they accumulate, instead of refining one optimum: the multiplier of their
# standard deviation grows by 1 per this many proxies, up to a limit.
_PROXIES_PER_EXPLORATION_STEP, _MAX_EXPLORATION_SCALE = 40, 2.5
_CONFIG_COST_EXPONENT = 0.5  # of the part of the cost that the other parameters cause
# A proxy misleads if its correlation with the target is lower, after this many results there.
_MIN_CORRELATION, _MIN_TARGET_RESULTS = 0.7, 4  # it then explains under half of the variance
# Proxies can agree with the target around one optimum and hide a better one. So once this many
# full-scale results gain less than this warped amount, proxies get only this share of the cost.
_STALL_RESULT_COUNT, _MIN_WARPED_GAIN, _STALLED_PROXY_SHARE = 3, 0.01, 0.2
_GLOBAL_COUNT, _LOCAL_COUNT, _SAMPLES_PER_ROUND = 128, 128, 96
_LOCAL_RADIUS_RANGE, _ROUND_RADII = (0.01, 0.5), (0.3, 0.06)
_MIN_CENTRES, _MAX_FRONT_SIZE, _MAX_RANKED_TRIALS = 4, 32, 512
_MIN_GAIN = 1e-300


class FidelityProposer:
    def __init__(
        self,
        history: History,
        surrogates: FidelitySurrogates,
        prior: Prior | None,
        reference_point: tuple[float, ...] | None,
    ) -> None:
        self._history, self.surrogates, self._prior = history, surrogates, prior
        self._fidelity, self._reference_point = surrogates.fidelity, reference_point
        self._has_warned = False

    def propose_point(
        self,
        rng: np.random.Generator,
        remaining_trials: float,
        compute_log_success: Callable[[np.ndarray], np.ndarray | float],
    ) -> np.ndarray | None:
        """Return a point, or None to leave this suggestion to the search at the target alone."""
        history, fidelity = self._history, self._fidelity
        is_proxy, is_target = history.proxy_mask, history.candidate_mask
        if len(fidelity.samplers) == 1 or len(history.space.parameters) == 1 or not len(history):
            return None
        cost_model = self.surrogates.fit_cost_model()
        gaps = np.nan_to_num(fidelity.compute_gaps(history["point"]), nan=1)
        features = self.surrogates.build_features(history["point"])
        costs = np.exp(cost_model.predict_log_cost(features, gaps))
        is_known = (history["status"] != Status.RUNNING) & (history["cost"] > 0)
        costs[is_known] = history["cost"][is_known]
        target_cost = np.exp(cost_model.predict_log_cost(features, 0 * gaps)).mean()

        allows_proxy = (
            remaining_trials > np.clip(_FINAL_TARGET_SHARE * len(history), *_FINAL_TARGET_RANGE)
            and is_target[-_MAX_CONSECUTIVE_PROXIES - 1 :].any()
            and (is_target & ~history.failed_mask & (history["status"] != Status.ABANDONED)).any()
        )
        min_size, max_size = _DESIGN_SIZE_RANGE
        design_size = min(2 * len(history.space.parameters), max_size)
        is_affordable = costs[is_proxy].sum() < _MAX_DESIGN_COST * target_cost
        if allows_proxy and is_proxy.sum() < (design_size if is_affordable else min_size):
            return self._sample_design_point(rng)
        posteriors = self.surrogates.build_posteriors()
        if posteriors is None or not self._has_variation():
            is_proxy_affordable = costs[is_proxy].sum() < max(target_cost, costs[~is_proxy].sum())
            return self._sample_design_point(rng) if allows_proxy and is_proxy_affordable else None
        exceeds_stalled_share = costs[is_proxy].sum() > _STALLED_PROXY_SHARE * costs.sum()
        if self._is_misleading(posteriors) or (
            exceeds_stalled_share and self._has_stalled(posteriors)
        ):
            return None
        allows_proxy &= costs[is_proxy].sum() < _MAX_PROXY_SHARE * (costs.sum() + target_cost)

        acquisition = _Acquisition(history, self.surrogates, posteriors, self._reference_point)
        if not acquisition.has_centres:
            return None
        centre = features.mean(0, keepdims=True)

        def compute_log_rate(level: int, points: np.ndarray) -> np.ndarray:
            x, gap = self.surrogates.build_features(points), fidelity.level_gaps[[level]]
            level_cost = cost_model.predict_log_cost(centre, gap)
            config_cost = cost_model.predict_log_cost(x, gap.repeat(len(x))) - level_cost
            log_gain = acquisition.compute_log_gain(points, level) + compute_log_success(points)
            return log_gain - level_cost - _CONFIG_COST_EXPONENT * config_cost

        best_rate, best_point = -math.inf, None
        counts = interpolate_levels(gaps, fidelity.level_gaps).sum(0)
        counts[-1] -= design_size
        for level, sampler in enumerate(fidelity.samplers[: None if allows_proxy else 1]):
            if level > 1 and counts[level] >= _MAX_LEVEL_RATIO * (counts[level - 1] + 1):
                continue
            sample_neighbours = partial(sampler.sample_local_candidates, history.tried_keys, rng)
            centres = acquisition.shift_centres(level)
            points = [
                sampler.sample_global(_GLOBAL_COUNT, rng),
                sampler.sample_local(centres, _LOCAL_COUNT, _LOCAL_RADIUS_RANGE, rng),
                centres,
            ]
            candidates = sampler.filter_candidates(np.concatenate(points), history.tried_keys)
            if not len(candidates):
                if not level:
                    return None  # proxies are useless once no config is left to confirm
                continue
            evaluate = partial(compute_log_rate, level)
            point = maximise_acquisition(
                evaluate, candidates, sample_neighbours, _SAMPLES_PER_ROUND, _ROUND_RADII
            )
            if (rate := evaluate(point[None])[0]) > best_rate:
                best_rate, best_point = rate, point
        return best_point

    def _sample_design_point(self, rng: np.random.Generator) -> np.ndarray | None:
        """Return the next quasi-random proxy. The first one has the config of the first trial."""
        history, sampler = self._history, self._fidelity.samplers[-1]
        index = int(history.proxy_mask.sum())
        return sampler.sample_design_point(index, history.tried_keys, rng, self._prior)

    def _has_variation(self) -> bool:
        """Whether some outcome differs between two trials of one level."""
        history = self._history
        has_scores = np.isfinite(history["scores"]).all(1)
        levels = history["point"][has_scores, self._fidelity.index]
        results = np.column_stack([levels, history["scores"][has_scores]])
        return len(np.unique(results, axis=0)) > len(np.unique(levels))

    def _has_stalled(self, posteriors: list[FidelityPosterior]) -> bool:
        """Whether the latest full-scale results all fail to improve on the earlier ones."""
        history, count = self._history, self._history.objectives.objective_count
        scores = history.mean_scores[history.select_first_repeats(history.valid_mask)]
        warps = [posterior.build_target_warp() for posterior in posteriors[:count]]
        warped = np.column_stack([warp(scores[:, k]) for k, warp in enumerate(warps)])
        earlier, latest = warped[:-_STALL_RESULT_COUNT], warped[-_STALL_RESULT_COUNT:, None]
        return bool(len(earlier) and (earlier + _MIN_WARPED_GAIN > latest).all(2).any(1).all())

    def _is_misleading(self, posteriors: list[FidelityPosterior]) -> bool:
        history = self._history
        objectives = posteriors[: history.objectives.objective_count]
        correlation = min(posterior.compute_proxy_correlation() for posterior in objectives)
        result_count = (history.candidate_mask & history.complete_mask).sum()
        is_misleading = bool(correlation < _MIN_CORRELATION and result_count >= _MIN_TARGET_RESULTS)
        if is_misleading and not self._has_warned:
            logger.warning(
                "Trials with a lower %r do not predict those at its upper bound (correlation "
                "%.2f). KendoSearch suggests only full-scale trials while that holds.",
                self._fidelity.name,
                correlation,
            )
            self._has_warned = True
        return is_misleading


class _Acquisition:
    """The expected gain of a trial at any level, weighted by its feasibility at the target."""

    def __init__(
        self,
        history: History,
        surrogates: FidelitySurrogates,
        posteriors: list[FidelityPosterior],
        reference_point: tuple[float, ...] | None,
    ) -> None:
        self._history, self._surrogates, self._posteriors = history, surrogates, posteriors
        self._fidelity, objectives = surrogates.fidelity, history.objectives
        self._objective_count = count = objectives.objective_count
        scale = 0.5 + history.proxy_mask.sum() / _PROXIES_PER_EXPLORATION_STEP
        self._exploration_scale = float(np.clip(scale, 1, _MAX_EXPLORATION_SCALE))
        warps = [posterior.build_target_warp() for posterior in posteriors]
        self._bounds = [
            float(warp(np.clip(bound, *warp.raw[[0, -1]])))
            for warp, bound in zip(warps, objectives.lower_bounds, strict=True)
        ]

        gaps = self._fidelity.compute_gaps(history["point"])
        is_running = history["status"] == Status.RUNNING
        is_modelled = (np.isfinite(history["scores"]).any(1) | is_running) & np.isfinite(gaps)
        is_confirmed = history.valid_mask | history.candidate_mask & is_running
        rows = np.flatnonzero(is_modelled & ~history.failed_mask)
        is_kept = is_confirmed[rows]
        is_kept[-_MAX_RANKED_TRIALS:] = True
        rows = rows[is_kept]
        self.has_centres = bool(len(rows))
        if not self.has_centres:
            return
        predictions = self._predict_targets(history["point"][rows], gaps[rows])
        means = np.column_stack([prediction.marginal.mean.numpy() for prediction in predictions])
        scores = np.column_stack(
            [warp.inverse(mean) for warp, mean in zip(warps, means.T, strict=True)]
        )
        is_feasible = objectives.is_feasible(scores) | history.valid_mask[rows]
        front_size = is_non_dominated(means[is_feasible, :count]).sum()
        centre_count = min(max(_MIN_CENTRES, front_size), _MAX_FRONT_SIZE)
        self._centre_rows = rows[rank_trials(scores, objectives)[:centre_count]]

        if reference_point is not None:
            reference = np.array(reference_point)
        elif count == 1:
            reference = scores[:, :1].min(0)
        else:
            values = scores[:, :count]
            reference = infer_reference_point(values[is_non_dominated(values)], values)
        reference = np.array([warp(value) for warp, value in zip(warps, reference, strict=False)])

        def build_improvement(mask: np.ndarray) -> Improvement:
            values = means[mask & is_feasible, :count]
            front = values[is_non_dominated(values)][-_MAX_FRONT_SIZE:]
            return Improvement(front, reference, warps[:count])

        self._confirmed = build_improvement(is_confirmed[rows])
        self._believed = build_improvement(np.ones(len(rows), bool))

    def shift_centres(self, level: int) -> np.ndarray:
        """Return the points at `level` that correspond to the most promising trials."""
        fidelity, posterior = self._fidelity, self._posteriors[0]
        points, encoding = self._history["point"][self._centre_rows], self._history.space.encoding
        own, other = map(
            posterior.compute_shifts, (fidelity.compute_gaps(points), fidelity.level_gaps[[level]])
        )
        unit = np.nan_to_num(encoding.to_unit(points), nan=0.5)
        unit[:, self._surrogates.column_parameters] += own - other
        return encoding.from_unit(unit, fidelity.samplers[level].fixed)

    @torch.inference_mode()  # reduces the overhead of many small tensor operations
    def compute_log_gain(self, points: np.ndarray, level: int) -> np.ndarray:
        gaps = self._fidelity.level_gaps[[level] * len(points)]
        targets, count = self._predict_targets(points, gaps), self._objective_count
        if level:
            scale = self._exploration_scale
            x, explained, exact = self._surrogates.build_features(points), [], []
            for index, (posterior, target) in enumerate(
                zip(self._posteriors, targets[:count], strict=False)
            ):
                proxy = posterior.predict(x, gaps, self._surrogates.build_hints(points, index))
                variance = posterior.compute_explained_variance(target, proxy)
                explained.append(Gaussian(target.marginal.mean, scale**2 * variance))
                exact.append(Gaussian(target.marginal.mean, torch.full_like(variance, JITTER)))
            gain: Tensor = (
                _PROXY_BONUS / scale * (self._believed(explained) - self._believed(exact))
            )
        else:
            gain = self._confirmed([target.marginal for target in targets[:count]])
        log_gain = gain.clamp_min(_MIN_GAIN).log()
        for target, bound in zip(targets[count:], self._bounds[count:], strict=True):
            log_gain += compute_log_probability_above(target.marginal, bound)
        return log_gain.numpy()

    def _predict_targets(self, points: np.ndarray, gaps: np.ndarray) -> list[FidelityPrediction]:
        """Predict each outcome at the target config that corresponds to each point."""
        shifts = self._posteriors[0].compute_shifts(gaps)
        x = (self._surrogates.build_features(points) + shifts).clip(0, 1)
        return [
            posterior.predict(x, 0 * gaps, self._surrogates.build_hints(points, index))
            for index, posterior in enumerate(self._posteriors)
        ]
