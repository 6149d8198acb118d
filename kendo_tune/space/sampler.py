"""Sample candidate points subject to the user's constraints."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Sequence, Set
from functools import cached_property

import numpy as np
import torch

from kendo_tune.space.encoding import hash_points
from kendo_tune.space.placeholders import (
    UnresolvedValueError,
    guard_unresolved,
    is_sampled,
    is_unresolved,
    iter_leaves,
)
from kendo_tune.space.priors import Prior
from kendo_tune.space.search_space import Config, SearchSpace

logger = logging.getLogger(__name__)
Constraint = Callable[[Config], bool]

MAX_DRAWS = 200_000  # draws after which rejection sampling concludes that no candidate is left
_BATCH_SIZE = 1000  # draws per iteration of rejection sampling
_INITIAL_DRAWS = 64  # draws tried before the full rejection sampling starts
_ANCHOR_COUNT = 32  # feasible points kept as centres for `sample_global`
_ANCHOR_RADIUS_RANGE = (0.03, 0.5)  # perturbation radii around the anchors, in the unit cube
_FIRST_POINT_SHRINKAGE = 4  # factor by which the first design point is contracted to the centre
_NO_KEYS: frozenset[bytes] = frozenset()
_MIN_DISCRETE_STD = 0.8  # minimum perturbation of a discrete parameter, in grid steps


class Sampler:
    """Samples points of one space. The constructor checks that the constraints are satisfiable.

    A *candidate* is a point that satisfies the constraints and whose key is not in `tried`. Once
    none is left, the points with a `sample_from` value are candidates again: their configs differ.

    Attributes:
        fixed: The values that every sampled point has, NaN elsewhere; see `fix_parameter`.
    """

    def __init__(self, space: SearchSpace, constraints: Sequence[Constraint], seed: int) -> None:
        self._space, self.constraints, self._seed = space, constraints, seed
        self._encoding = space.encoding
        self._dimension = len(space.parameters)
        self.fixed: np.ndarray | None = None
        self._has_unresolved_values = any(map(is_unresolved, iter_leaves(space.domains)))
        self._raise_constraint_errors, self._has_warned = True, False
        # Uniform draws may rarely be feasible, so global sampling also perturbs these points.
        self._anchors = np.empty((0, self._dimension))
        if constraints:
            feasible = self._search_candidates(_NO_KEYS, np.random.default_rng(seed), _ANCHOR_COUNT)
            self._anchors = feasible[:_ANCHOR_COUNT]
            if not len(self._anchors):
                raise ValueError(
                    f"None of {min(space.size, MAX_DRAWS):,.0f} configs satisfies the constraints. "
                    "Relax them, or, for an equality, derive one parameter from the others."
                )
        self._raise_constraint_errors = False

    def fix_parameter(self, index: int, value: float) -> Sampler:
        """Return a sampler of the points whose parameter at `index` is `value`."""
        sampler = copy.copy(self)
        vars(sampler).pop("_feasible_keys", None)
        sampler.fixed = np.where(np.arange(self._dimension) == index, value, np.nan)
        if self.constraints:
            rng = np.random.default_rng(self._seed)
            sampler._anchors = sampler._search_candidates(_NO_KEYS, rng, 1)[:_ANCHOR_COUNT]
        return sampler

    def satisfies_constraints(self, point: np.ndarray) -> bool:
        if not self.constraints:
            return True
        config = self._space.to_config(point)
        argument = guard_unresolved(config) if self._has_unresolved_values else config
        for index, constraint in enumerate(self.constraints):
            try:
                is_satisfied = constraint(argument)
                # Reject numbers: in other libraries a positive value means a violation.
                if not isinstance(is_satisfied, bool | np.bool_ | torch.Tensor):
                    raise TypeError(f"it must return True or False, not {is_satisfied!r}")
            except UnresolvedValueError:
                raise
            except Exception as error:
                message = f"constraints[{index}] failed on {config}: {error!r}"
                if self._raise_constraint_errors:
                    raise ValueError(message) from error
                if not self._has_warned:
                    logger.warning("%s. Configs on which it fails are not suggested.", message)
                    self._has_warned = True
                return False
            if not is_satisfied:
                return False
        return True

    def filter_candidates(self, points: np.ndarray, tried: Set[bytes]) -> np.ndarray:
        """Return the distinct candidates among `points`."""
        points = _select_matching_points(points, self.fixed)
        row_by_key = {key: row for row, key in enumerate(hash_points(points))}
        if tried and self._repeats_points and self._feasible_keys <= tried:
            rows = [row for row in row_by_key.values() if self._has_sampled_value(points[row])]
        else:
            rows = [row for key, row in row_by_key.items() if key not in tried]
        if self.constraints:
            rows = [row for row in rows if self.satisfies_constraints(points[row])]
        return points[rows]

    @property
    def _repeats_points(self) -> bool:
        return self._space.has_sampled_values and self._space.size <= MAX_DRAWS

    @cached_property
    def _feasible_keys(self) -> set[bytes]:
        return set(hash_points(self.filter_candidates(self._space.enumerate_points(), _NO_KEYS)))

    def _has_sampled_value(self, point: np.ndarray) -> bool:
        return any(map(is_sampled, iter_leaves(self._space.to_unresolved_config(point))))

    def sample_uniform(
        self, count: int, rng: np.random.Generator, fixed: np.ndarray | None = None
    ) -> np.ndarray:
        """Return uniform points, overridden by the non-NaN entries of `fixed`."""
        fixed = self.fixed if fixed is None else fixed
        return self._encoding.from_unit(rng.random((count, self._dimension)), fixed)

    def sample_global(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return uniform points; under constraints, half of them are perturbed anchors instead."""
        if not len(self._anchors):
            return self.sample_uniform(count, rng)
        local = self.sample_local(self._anchors, count // 2, _ANCHOR_RADIUS_RANGE, rng)
        return np.concatenate([self.sample_uniform(count // 2, rng), local, self._anchors])

    def sample_design_point(
        self,
        index: int,
        tried: Set[bytes],
        rng: np.random.Generator,
        prior: Prior | None = None,
        spread: float = 1.0,
    ) -> np.ndarray | None:
        """Return Sobol point `index` if it is a candidate, else a random candidate, else None.

        With a `prior`, the points follow its distribution for as long as it gives candidates.
        A `spread` below 1 contracts the point towards the centre.
        """
        if not self._dimension:
            return next(iter(self._search_candidates(tried, rng)), None)
        with torch.device("cpu"):
            engine = torch.quasirandom.SobolEngine(self._dimension, scramble=True, seed=self._seed)
            # Skip the engine's first point, which it rounds to the default dtype.
            unit = engine.fast_forward(index + 1).draw(1, dtype=torch.float64).numpy()
        if index == 0 or spread < 1:  # users tend to centre their ranges on a good default
            contracted = 0.5 + (unit - 0.5) * (spread if index else 1 / _FIRST_POINT_SHRINKAGE)
            unit = np.where(self._encoding.unordered, unit, contracted)
        if prior is not None:
            draws = rng.random((_INITIAL_DRAWS, self._dimension))
            unit = prior.transform_unit(np.concatenate([unit, draws]))
        candidates = self.filter_candidates(self._encoding.from_unit(unit, self.fixed), tried)
        if not len(candidates):
            candidates = self.filter_candidates(self.sample_uniform(_INITIAL_DRAWS, rng), tried)
        if not len(candidates):
            candidates = self._search_candidates(tried, rng)
        if not len(candidates) and self._space.has_sampled_values:
            # Constraints can exhaust a space that is too large to enumerate.
            return next(filter(self._has_sampled_value, rng.permutation(self._anchors)), None)
        return candidates[0] if len(candidates) else None

    def complete_partial_point(
        self,
        partial: np.ndarray,
        tried: Set[bytes],
        rng: np.random.Generator,
        prior: Prior | None = None,
    ) -> np.ndarray | None:
        """Return a feasible point with the values of `partial`: an untried one, if any exists."""
        draws = self.sample_uniform(_INITIAL_DRAWS, rng, partial)
        if prior is not None:
            draws = np.concatenate([prior.sample_completions(partial, rng), draws])
        # A define-by-run function can deactivate or move the given values; prefer to keep them.
        draws = draws[np.argsort(-(draws == partial).sum(1), kind="stable")]
        is_complete = len(set(hash_points(draws))) == 1
        for excluded in (tried, _NO_KEYS) if tried else (tried,):
            candidates = self.filter_candidates(draws, excluded)
            if not (len(candidates) or is_complete):
                candidates = self._search_candidates(excluded, rng, fixed=partial)
            if len(candidates):
                return candidates[0]
        return None

    def sample_local(
        self,
        centres: np.ndarray,
        count: int,
        radius_range: tuple[float, float],
        rng: np.random.Generator,
        *,
        clip: bool = True,
    ) -> np.ndarray:
        """Return Gaussian perturbations of `centres`, with radii log-uniform in `radius_range`.

        Args:
            clip: Move a value that leaves its range onto the bound. Otherwise it is drawn between
                its centre and the bound, so that a bound is approached only step by step.
        """
        shape = (count, self._dimension)
        min_radius, max_radius = radius_range
        unit = self._encoding.to_unit(centres)[rng.integers(len(centres), size=count)].clip(0, 1)
        radius = min_radius * (max_radius / min_radius) ** rng.random((count, 1))
        # Perturb a fraction of the parameters, log-uniform in [1 / P, 1], and at least one.
        draws = rng.random(shape)
        fraction = self._dimension ** -rng.random((count, 1))
        is_perturbed = (draws < fraction) | (draws == draws.min(1, keepdims=True))
        # A smaller perturbation of a discrete parameter would usually round back to its value.
        std = np.where(
            is_perturbed, np.maximum(radius, _MIN_DISCRETE_STD / self._encoding.sizes), 0
        )
        perturbed = unit + std * rng.standard_normal(shape)
        if not clip:
            bounds = perturbed.clip(0, 1)
            inside = unit + rng.random(shape) * (bounds - unit)
            perturbed = np.where(bounds == perturbed, perturbed, inside)
        is_resampled = np.isnan(unit) | (is_perturbed & self._encoding.unordered)
        perturbed = np.where(is_resampled, rng.random(shape), perturbed)
        return self._encoding.from_unit(perturbed, self.fixed)

    def sample_local_candidates(
        self,
        tried: Set[bytes],
        rng: np.random.Generator,
        centres: np.ndarray,
        count: int,
        radius_range: tuple[float, float],
    ) -> np.ndarray:
        return self.filter_candidates(self.sample_local(centres, count, radius_range, rng), tried)

    def _search_candidates(
        self,
        tried: Set[bytes],
        rng: np.random.Generator,
        min_count: int = 1,
        fixed: np.ndarray | None = None,
    ) -> np.ndarray:
        """Enumerate or rejection-sample the space until `min_count` candidates match `fixed`.

        An empty result means that the space is exhausted.
        """
        candidates = np.empty((0, self._dimension))
        enumerated = None
        if self._space.size <= MAX_DRAWS:
            enumerated = rng.permutation(self._space.enumerate_points())
        for start in range(0, MAX_DRAWS if enumerated is None else len(enumerated), _BATCH_SIZE):
            if enumerated is not None:
                batch = enumerated[start : start + _BATCH_SIZE]
            elif fixed is None:
                batch = self.sample_global(_BATCH_SIZE, rng)
            else:
                batch = self.sample_uniform(_BATCH_SIZE, rng, fixed)
            batch = _select_matching_points(batch, fixed)
            candidates = np.concatenate([candidates, self.filter_candidates(batch, tried)])
            if len(candidates) >= min_count:
                break
        return candidates


def _select_matching_points(points: np.ndarray, fixed: np.ndarray | None) -> np.ndarray:
    return points if fixed is None else points[((points == fixed) | np.isnan(fixed)).all(1)]
