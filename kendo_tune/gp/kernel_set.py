"""The named kernels of an ensemble, built-in or GPyTorch, each with its priors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kendo_tune.gp.dataset import Dataset
from kendo_tune.gp.ensemble import Ensemble
from kendo_tune.gp.fitting import fit_hyperparameters
from kendo_tune.gp.gpytorch_kernel import GPyTorchKernel
from kendo_tune.gp.kernels import KERNELS, Kernel, Matern52
from kendo_tune.gp.posterior import GPPosterior
from kendo_tune.gp.priors import Priors, make_log_normal_prior
from kendo_tune.gp.summary import Summary
from kendo_tune.gp.trend import MeanFunction, Trend

# Names of built-in kernels and GPyTorch kernel instances. The keys of a dict name the members.
Kernels = Sequence[Any] | Mapping[str, Any]
Thetas = dict[str, np.ndarray]  # θ by kernel name
BUILTIN_KERNELS = {kernel.name: kernel for kernel in KERNELS}
ADDITIVE_MEMBER = "additive"
# Its kernel models only the interactions, which the additive basis functions cannot.
_ADDITIVE_OUTPUTSCALE_PRIOR = make_log_normal_prior(0.15, 1.5)
MAX_KERNELS = 16
MAX_FIT_OBSERVATIONS = 512  # more observations barely change the hyperparameters
_RESTART_INTERVAL = 10  # fits between restarts from the prior mode, to escape a local optimum


def parse_kernels(kernels: Kernels) -> dict[str, Any]:
    """Validate the `kernels` option, and return its entries by unique name."""
    if not (isinstance(kernels, list | tuple | Mapping) and 0 < len(kernels) <= MAX_KERNELS):
        raise TypeError(
            f"kernels must be a list or dict of 1 to {MAX_KERNELS} kernels; got {kernels!r}."
        )
    kernels_by_name: dict[str, Any] = {}
    entries = kernels.items() if isinstance(kernels, Mapping) else enumerate(kernels)
    for key, kernel in entries:
        if isinstance(kernel, str) and kernel in BUILTIN_KERNELS:
            default_name = kernel
        elif not isinstance(kernel, str) and _is_gpytorch_kernel(kernel):
            default_name = type(getattr(kernel, "base_kernel", kernel)).__name__
        else:
            raise ValueError(
                f"kernels[{key!r}] must be one of {list(BUILTIN_KERNELS)} or an instance of a "
                f"GPyTorch kernel; got {kernel!r}."
            )
        name = key if isinstance(key, str) else default_name
        if name in kernels_by_name:
            name = f"{name} {key}"
        kernels_by_name[name] = kernel
    return kernels_by_name


def _is_gpytorch_kernel(kernel: object) -> bool:
    import gpytorch  # slow to import

    return isinstance(kernel, gpytorch.kernels.Kernel)


class KernelSet:
    """Fits and builds the ensemble of one output.

    Args:
        default_priors: The priors of a kernel with one lengthscale per column.
        column_count: The number of leading columns passed to a GPyTorch kernel.
        tempering: The exponent of the evidence in the ensemble weights.
        sources: Predictions of the same output, such as the GPs of source tasks. Each adds a
            member with it as a trend, named by its `member_name` if it has one.
        additive_columns: Indices of columns. If there are two or more, a member is added whose
            trend is a sum of one function of each.
    """

    def __init__(
        self,
        kernels: Kernels,
        default_priors: Priors,
        column_count: int,
        tempering: float,
        sources: Sequence[MeanFunction] = (),
        additive_columns: Sequence[int] = (),
    ) -> None:
        self.kernels: dict[str, Kernel] = {
            name: type(BUILTIN_KERNELS[kernel])(name)
            if isinstance(kernel, str)
            else GPyTorchKernel(name, kernel, column_count)
            for name, kernel in parse_kernels(kernels).items()
        }
        self._additive_columns = list(additive_columns) if len(additive_columns) > 1 else []
        if self._additive_columns:
            self.kernels[ADDITIVE_MEMBER] = Matern52(ADDITIVE_MEMBER)
        self._sources = {
            getattr(source, "member_name", f"related[{index}]"): source
            for index, source in enumerate(sources)
        }
        self.kernels |= {name: Matern52(name) for name in self._sources}
        self._priors = {
            name: kernel.build_priors(default_priors) for name, kernel in self.kernels.items()
        }
        if self._additive_columns:
            self._priors[ADDITIVE_MEMBER] = Priors(
                default_priors.lengthscales, _ADDITIVE_OUTPUTSCALE_PRIOR, default_priors.noise
            )
        self._tempering = tempering

    def add_member_trend(self, name: str, data: Dataset) -> Dataset:
        """Return `data` with the trend features that only the member `name` has."""
        if self._additive_columns and name == ADDITIVE_MEMBER:
            trend = data.trend or Trend.make_empty(data.x.shape[1], data.x.device)
            columns = torch.tensor(self._additive_columns, device=data.x.device)
            return data._replace(trend=replace(trend, additive_columns=columns))
        if name not in self._sources:
            return data
        return data._replace(trend=Trend.from_source(self._sources[name], data.trend))

    @property
    def prior_modes(self) -> Thetas:
        return {name: priors.mode for name, priors in self._priors.items()}

    def filter_compatible_thetas(self, thetas: Thetas) -> Thetas:
        """Return the `thetas` whose name and length match a kernel of this set."""
        sizes = {name: len(mode) for name, mode in self.prior_modes.items()}
        return {name: theta for name, theta in thetas.items() if len(theta) == sizes.get(name)}

    def build_fit_arguments(
        self, data: Dataset, previous_thetas: Thetas, fit_index: int, tolerance: float
    ) -> list[tuple[Any, ...]]:
        """Return the positional arguments of `fit_hyperparameters` for each member."""
        arguments = []
        for member_index, (name, kernel) in enumerate(self.kernels.items()):
            priors = self._priors[name]
            starts = [previous_thetas[name]] if name in previous_thetas else []
            # The offset makes the members restart in different fits, which spreads the cost.
            if not starts or (fit_index + member_index) % _RESTART_INTERVAL == 0:
                starts.append(priors.mode)
            member_data = self.add_member_trend(name, data)
            arguments.append((member_data, kernel, priors, starts, tolerance))
        return arguments

    def fit_members(
        self, data: Dataset, previous_thetas: Thetas, fit_index: int, tolerance: float
    ) -> Thetas:
        """Fit every member in this process, on the device of `data`."""
        data = data.subsample(MAX_FIT_OBSERVATIONS)
        jobs = self.build_fit_arguments(data, previous_thetas, fit_index, tolerance)
        thetas = [fit_hyperparameters(*arguments, device=data.x.device) for arguments in jobs]
        return dict(zip(self.kernels, thetas, strict=True))

    def build_summary_posteriors(
        self, inducing: Dataset, summaries: Mapping[str, Summary]
    ) -> list[GPPosterior]:
        """Return each member's posterior, on the device of the inducing points."""
        device = inducing.x.device
        return [
            summaries[name].build_posterior(
                kernel, self.add_member_trend(name, inducing).to(device)
            )
            for name, kernel in self.kernels.items()
        ]

    def build_ensemble(
        self, data: Dataset, thetas: Thetas, previous: Ensemble | None = None
    ) -> Ensemble:
        """Condition on `data`, extending `previous` (same `thetas`, a prefix of `data.x`)."""
        members = []
        for index, (name, kernel) in enumerate(self.kernels.items()):
            member_data = self.add_member_trend(name, data)
            previous_member = None if previous is None else previous.members[index]
            members.append(GPPosterior.build(kernel, member_data, thetas[name], previous_member))
        return Ensemble.from_members(members, self._tempering)
