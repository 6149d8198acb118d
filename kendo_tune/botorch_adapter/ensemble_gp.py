"""EnsembleGP: the fitted ensemble as a BoTorch model."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kendo_tune.botorch_adapter.independent_gp import IndependentGPModel
from kendo_tune.execution import isolate_torch
from kendo_tune.gp.dataset import Dataset
from kendo_tune.gp.ensemble import Ensemble
from kendo_tune.gp.kernel_set import Kernels, Thetas
from kendo_tune.models.presets import get_preset
from kendo_tune.models.regression import MAX_LABELS

_FIT_TOLERANCE = 0.01  # gain in log posterior, in nats, below which a fit stops
_EVIDENCE_TOLERANCE = 1e-3  # nats per observation by which a loaded log evidence may differ
_DATA_KEYS = ("train_X", "train_Y", "train_Yvar", "bounds")
# A model's state has those keys, "learn_mean", and these for each kernel name:
# "theta.<name>" `(K, P)` hyperparameters, "weight.<name>" `(K,)`, "log_evidence.<name>" `(K,)`.
_State = dict[str, Tensor]


class EnsembleGP(IndependentGPModel):
    """For each output, GPs with different kernels, weighted by their marginal likelihood.

    The constructor fits the model. The posterior is the Gaussian with the mixture's mean and
    covariance. Inputs and outputs are normalised internally, so both may be in any units.

    `state_dict` holds the training data and the fit. It loads into a model with the same kernels
    and data shapes. `to` casts the training tensors, but computation stays in float64.

    Args:
        train_X: `(n, d)` training inputs.
        train_Y: `(n, K)` training targets.
        train_Yvar: `(n, K)` known variances of the targets, added to the learned noise.
        bounds: `(2, d)` box that is mapped to the unit cube; by default the range of `train_X`.
        kernels: Built-in names, or GPyTorch kernels, which receive the normalised inputs.
        preset: "default", or "paper" for the published priors and weights.
    """

    def __init__(
        self,
        train_X: Tensor,
        train_Y: Tensor,
        train_Yvar: Tensor | None = None,
        *,
        bounds: Tensor | None = None,
        kernels: Kernels | None = None,
        preset: str = "default",
    ) -> None:
        super().__init__()
        config = get_preset("learn", preset, kernels).override(use_additive_member=False).model
        data = _validate_data(train_X, train_Y, train_Yvar, bounds)
        state = {key: tensor.clone() for key, tensor in zip(_DATA_KEYS, data, strict=True)}
        state["learn_mean"] = torch.tensor(config.learn_mean, device=train_X.device)
        self.train_inputs, self.train_targets = (train_X,), train_Y.mT.squeeze(0)
        d = train_X.shape[1]
        self._kernel_set = config.build_kernel_set(np.zeros(d, bool), d, has_fidelity_gap=False)
        with isolate_torch():
            datasets = self._normalise_data(state)
            thetas = [self._fit_hyperparameters(dataset) for dataset in datasets]
            ensembles = list(map(self._kernel_set.build_ensemble, datasets, thetas))
        weights = torch.stack([ensemble.weights for ensemble in ensembles])
        log_evidence = _stack_log_evidence(ensembles)
        for index, name in enumerate(self._kernel_set.kernels):
            state[f"theta.{name}"] = weights.new_tensor(np.stack([theta[name] for theta in thetas]))
            state[f"weight.{name}"] = weights[:, index]
            state[f"log_evidence.{name}"] = log_evidence[:, index]
        self._set_ensembles(ensembles, state)

    def _normalise_data(self, state: _State) -> list[Dataset]:
        """Set the input and output scaling from `state`, and return each output's dataset."""
        x, y, y_variance, (low, high) = (state[key] for key in _DATA_KEYS)
        std = y.std(0, correction=0)
        self._input_low, self._input_range = low, torch.where(high > low, high - low, 1.0)
        self._output_mean, self.output_std = y.mean(0), torch.where(std > 0, std, 1.0)
        targets = (y - self._output_mean) / self.output_std
        variances = y_variance / self.output_std**2
        return [
            Dataset(self.to_unit(x), target, variance, bool(state["learn_mean"]))
            for target, variance in zip(targets.T, variances.T, strict=True)
        ]

    def _fit_hyperparameters(self, data: Dataset) -> Thetas:
        if not data.y.any():  # a fit to a constant output would collapse the posterior variance
            return self._kernel_set.prior_modes
        return self._kernel_set.fit_members(data, {}, 0, _FIT_TOLERANCE)

    def _set_ensembles(self, ensembles: list[Ensemble], state: _State) -> None:
        self.ensembles = ensembles  # of standardised outputs, on the unit cube
        self._state = state
        learned_noise = self.output_std.new_tensor([ensemble.noise for ensemble in ensembles])
        self.noise = learned_noise * self.output_std**2 + state["train_Yvar"].mean(0)

    def _copy_with_state(self, state: _State) -> EnsembleGP:
        """Return a model with these kernels and the given state, without refitting."""
        model, names, ensembles = copy.copy(self), self._kernel_set.kernels, []
        with isolate_torch():
            for k, data in enumerate(model._normalise_data(state)):
                thetas = {name: state[f"theta.{name}"][k].numpy(force=True) for name in names}
                weights = torch.stack([state[f"weight.{name}"][k] for name in names])
                members = self._kernel_set.build_ensemble(data, thetas).members
                ensembles.append(Ensemble(members, weights))
        model._set_ensembles(ensembles, state)
        model.train_inputs = (state["train_X"].to(self.train_inputs[0].dtype, copy=True),)
        model.train_targets = state["train_Y"].mT.squeeze(0).to(self.train_targets.dtype, copy=True)
        return model

    def subset_output(self, idcs: list[int]) -> EnsembleGP:
        """Return a model of the outputs `idcs`, in that order, without refitting."""
        indices, count = list(idcs), self.num_outputs
        if not indices or not all(-count <= index < count for index in indices):
            raise ValueError(f"idcs must list one or more of the {count} outputs; got {idcs}.")
        state = dict(self._state)
        for key, tensor in self._state.items():
            if key in ("train_Y", "train_Yvar"):
                state[key] = tensor[:, indices]
            elif "." in key:
                state[key] = tensor[indices]
        return self._copy_with_state(state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> EnsembleGP:
        """Implement `to`, `cuda`, `float` and similar methods, for this and any parent module."""
        inputs, targets = fn(self.train_inputs[0]), fn(self.train_targets)
        if inputs.device != self.noise.device:
            state = {key: tensor.to(inputs.device) for key, tensor in self._state.items()}
            vars(self).update(vars(self._copy_with_state(state)))
        self.train_inputs, self.train_targets = (inputs,), targets
        return self

    def _save_to_state_dict(self, destination: _State, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: tensor.clone() for key, tensor in self._state.items()})

    def _load_from_state_dict(
        self,
        state_dict: _State,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load the whole state or, after an error, none of it: its entries depend on each other."""
        saved = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if not saved:
            missing_keys.extend(prefix + key for key in self._state)
            return
        try:
            model = self._copy_with_state(_validate_state(saved, self._state))
            model._validate_log_evidence()
        except ValueError as error:
            error_msgs.append(str(error))
        else:
            vars(self).update(vars(model))

    def _validate_log_evidence(self) -> None:
        """Detect a kernel that has a saved kernel's name and size, but another covariance."""
        tolerance = _EVIDENCE_TOLERANCE * len(self._state["train_X"])
        log_evidence = _stack_log_evidence(self.ensembles)
        for name, actual in zip(self._kernel_set.kernels, log_evidence.T, strict=True):
            expected = self._state[f"log_evidence.{name}"]
            if not torch.allclose(actual, expected, rtol=0, atol=tolerance):
                raise ValueError(
                    f"The kernel {name!r} differs from the saved one: its log evidence is "
                    f"{actual.tolist()}, not {expected.tolist()}. Pass the same kernels, with the "
                    "same initial parameters."
                )

    def to_unit(self, x: Tensor) -> Tensor:
        """Normalise `(..., d)` points, mapping `bounds` to the unit cube."""
        return (x.to(self._input_low) - self._input_low) / self._input_range

    def kernel_weights(self) -> list[dict[str, float]]:
        """Return `{kernel name: weight}` for each output."""
        return [ensemble.get_kernel_weights() for ensemble in self.ensembles]

    def compute_moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        *batch_shape, q, d = x.shape
        unit, means, covariances = self.to_unit(x).reshape(-1, d), [], []
        outputs = zip(self.ensembles, self._output_mean, self.output_std, strict=True)
        for ensemble, mean, std in outputs:
            prediction = ensemble.predict(unit)
            covariance = ensemble.compute_covariance(prediction, q)
            means.append((mean + std * prediction.marginal.mean).view(*batch_shape, q))
            covariances.append(std**2 * covariance.view(*batch_shape, q, q))
        return torch.stack(means, -2), torch.stack(covariances, -3)


def _stack_log_evidence(ensembles: list[Ensemble]) -> Tensor:
    """Return the `(K, M)` log evidence of each output's `M` members."""
    values = [[member.log_evidence for member in ensemble.members] for ensemble in ensembles]
    return ensembles[0].weights.new_tensor(values)


def _validate_state(saved: _State, current: _State) -> _State:
    """Return a copy of `saved` with the dtypes and device of `current`, if their shapes match."""
    if mismatched_keys := saved.keys() ^ current.keys():
        raise ValueError(
            "state_dict must be the whole state of an EnsembleGP with the same kernels; "
            f"missing or unexpected keys: {sorted(mismatched_keys)}."
        )
    for key, tensor in current.items():
        if saved[key].shape != tensor.shape:
            raise ValueError(
                f"{key} must have the shape {tuple(tensor.shape)}; got {tuple(saved[key].shape)}."
            )
    return {key: saved[key].detach().to(tensor, copy=True) for key, tensor in current.items()}


def _validate_data(
    train_X: Tensor, train_Y: Tensor, train_Yvar: Tensor | None, bounds: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the arguments, or their defaults, as float64 tensors on `train_X`'s device."""
    x = _validate_matrix("train_X", train_X, None, None)
    if len(x) > MAX_LABELS:
        raise ValueError(f"train_X has {len(x)} rows; the limit is {MAX_LABELS}.")
    y = _validate_matrix("train_Y", train_Y, len(x), None).to(x)
    train_Yvar = torch.zeros_like(y) if train_Yvar is None else train_Yvar
    y_variance = _validate_matrix("train_Yvar", train_Yvar, *y.shape).to(x)
    if (y_variance < 0).any():
        raise ValueError(f"train_Yvar must not be negative; its minimum is {y_variance.min():g}.")
    bounds = torch.stack([x.amin(0), x.amax(0)]) if bounds is None else bounds
    bounds = _validate_matrix("bounds", bounds, 2, x.shape[1]).to(x)
    if (bounds[0] > bounds[1]).any():
        raise ValueError(f"bounds[0] must not exceed bounds[1]; got {bounds.tolist()}.")
    return x, y, y_variance, bounds


def _validate_matrix(
    name: str, matrix: Tensor, row_count: int | None, column_count: int | None
) -> Tensor:
    """Return a finite, non-empty matrix in float64. A count of None accepts any size."""
    if not torch.is_tensor(matrix):
        raise TypeError(f"{name} must be a torch tensor; got {type(matrix).__name__}.")
    shape = tuple(matrix.shape)
    if len(shape) != 2 or 0 in shape or shape != (row_count or shape[0], column_count or shape[1]):
        expected = f"({row_count or 'n'}, {column_count or 'columns'})"
        raise ValueError(f"{name} must have the shape {expected}, and not be empty; got {shape}.")
    is_finite = matrix.isfinite().all(1)
    if not is_finite.all():
        raise ValueError(f"{name} must be finite; row {int(is_finite.int().argmin())} is not.")
    return matrix.detach().double()
