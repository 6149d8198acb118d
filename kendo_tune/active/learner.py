"""ActiveLearner: selects the most informative points to label, and predicts the others."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np
import torch

from kendo_tune.acquisition.information_gain import CANDIDATE_COUNT, InformationGainSelector
from kendo_tune.active.box import Box
from kendo_tune.active.pool import Pool
from kendo_tune.active.validation import to_labels
from kendo_tune.execution import isolate_torch
from kendo_tune.gp.kernel_set import Kernels
from kendo_tune.models.presets import get_preset
from kendo_tune.models.regression import MAX_LABELS, Accuracy, EnsembleRegressor

MAX_BATCH_SIZE = 1000  # points per `ask`, and pending points retained
_MAX_SELECTIONS_PER_SAMPLE = 96  # points selected before the candidates are resampled
_PREDICTION_CHUNK_SIZE = 2**15  # rows encoded at a time
# A pending point expires after this many more labels per pending point, plus the margin.
_EXPIRY_FACTOR, _EXPIRY_MARGIN = 2, 8
# Feature distance within which a labelled point resolves a pending one; users may round inputs.
_PENDING_TOLERANCE = 0.01


class ActiveLearner:
    """Active learning of a regression function with KENDO-AL. Pass either `bounds` or `pool`.

    Args:
        bounds: `(2, d)` lower and upper bounds of the points that can be labelled.
        pool: `(n, d)` array or DataFrame of the rows that can be labelled; do not modify it later.
        seed: Makes the selected points reproducible.
        preset: "default", or "paper" for the published method.
        kernels: The ensemble's kernels: built-in names, or GPyTorch kernels.
    """

    def __init__(
        self,
        bounds: Any = None,
        pool: Any = None,
        seed: int | None = None,
        *,
        preset: str = "default",
        kernels: Kernels | None = None,
    ) -> None:
        if (bounds is None) == (pool is None):
            raise ValueError("ActiveLearner requires either bounds or a pool, but not both.")
        self._preset = get_preset("learn", preset, kernels)
        self._rng = np.random.default_rng(seed)
        self._domain: Any = Box(bounds) if pool is None else Pool(pool)
        unordered_columns = self._domain.unordered_columns
        self._kernel_set = self._preset.model.build_kernel_set(
            unordered_columns, self._domain.column_count, has_fidelity_gap=False
        )
        self._x, self._y = np.empty((0, len(unordered_columns))), np.empty(0)
        # Points returned by `ask` and not yet labelled, and the label count at which each expires.
        self._pending_x, self._pending_expiries = self._x, np.empty(0)
        self._regressor: EnsembleRegressor | None = None
        # Fits warm-start from the regressor of the last `ask`, so `predict` cannot affect `ask`.
        self._last_ask_regressor: EnsembleRegressor | None = None

    def ask(self, n: int = 1) -> Any:
        """Return `(n, d)` points to label, spread apart from each other and from pending points.

        A pool's rows are returned in its own type, each at most once; its last batch may be short.
        """
        if not (isinstance(n, Integral) and 0 < n <= MAX_BATCH_SIZE):
            raise ValueError(f"n must be an integer from 1 to {MAX_BATCH_SIZE}; got {n!r}.")
        regressor, batches, remaining_count = self._get_regressor(), [], int(n)
        while remaining_count:
            candidates, features = self._domain.sample_candidates(CANDIDATE_COUNT, self._rng)
            if not len(features):
                break
            count = min(remaining_count, _MAX_SELECTIONS_PER_SAMPLE, len(features))
            indices = self._select_candidates(regressor, features, count)
            self._domain.exclude_candidates(candidates[indices])
            batches.append(candidates[indices])
            remaining_count -= count
            self._add_pending(features[indices], remaining_count)
        if not batches:
            raise ValueError("The pool is exhausted: every row is labelled or was returned by ask.")
        self._last_ask_regressor = regressor
        return self._domain.get_rows(np.concatenate(batches))

    def _select_candidates(
        self, regressor: EnsembleRegressor, features: np.ndarray, count: int
    ) -> list[int]:
        use_information_gain = self._preset.acquisition.use_improvement
        design_size = self._preset.acquisition.get_design_size(self._domain.column_count)
        if not use_information_gain and len(self._y) < design_size:
            return list(range(count))  # initial design: the candidates are already random
        with isolate_torch():
            x, pending = torch.from_numpy(features), torch.from_numpy(self._pending_x)
            ensembles = [regressor.ensemble]
            selector = InformationGainSelector(ensembles, x, pending, use_information_gain)
            return [selector.select_next() for _ in range(count)]

    def _add_pending(self, features: np.ndarray, remaining_count: int) -> None:
        self._pending_x = np.concatenate([self._pending_x, features])[-MAX_BATCH_SIZE:]
        pending_count = len(self._pending_x) + remaining_count
        expiry = len(self._y) + _EXPIRY_FACTOR * pending_count + _EXPIRY_MARGIN
        expiries = np.append(self._pending_expiries, np.full(len(features), expiry))
        self._pending_expiries = expiries[-MAX_BATCH_SIZE:]

    def tell(self, x: Any, y: Any) -> None:
        """Add the `(n,)` labels `y` of the `(n, d)` points `x`, which need not come from `ask`."""
        rows = self._domain.parse_rows(x)
        label_count = len(self._y) + len(rows)
        if label_count > MAX_LABELS:
            raise ValueError(
                f"Adding {len(rows)} labels would make {label_count}; the limit is {MAX_LABELS}."
            )
        features, labels = self._domain.encode_rows(rows), to_labels(y, x, len(rows))
        self._domain.exclude_rows(rows)
        self._x, self._y = np.concatenate([self._x, features]), np.append(self._y, labels)
        self._regressor = None
        is_pending = self._pending_expiries > label_count
        for point in features:
            is_pending &= abs(self._pending_x - point).max(1) > _PENDING_TOLERANCE
        self._pending_x = self._pending_x[is_pending]
        self._pending_expiries = self._pending_expiries[is_pending]

    def predict(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the `(n,)` predictive mean and standard deviation, including observation noise."""
        rows = self._domain.parse_rows(x)
        if not len(self._y):
            raise RuntimeError("predict requires at least one label; call tell first.")
        mean, std = np.empty((2, len(rows)))
        for start in range(0, len(rows), _PREDICTION_CHUNK_SIZE):
            chunk = slice(start, start + _PREDICTION_CHUNK_SIZE)
            features = self._domain.encode_rows(rows[chunk], start)
            mean[chunk], std[chunk] = self._get_regressor().predict(features)
        return mean, std

    def accuracy(self) -> Accuracy:
        """Return the leave-one-out accuracy on the labels so far."""
        return self._get_regressor().compute_accuracy()

    def kernel_weights(self) -> dict[str, float]:
        """Return each kernel's ensemble weight, by name."""
        return self._get_regressor().ensemble.get_kernel_weights()

    def _get_regressor(self) -> EnsembleRegressor:
        """Return the regressor of the current labels, fitting it if they have changed."""
        if self._regressor is None:
            self._regressor = EnsembleRegressor.fit(
                self._x, self._y, self._kernel_set, self._preset.model, self._last_ask_regressor
            )
        return self._regressor
