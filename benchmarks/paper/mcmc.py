"""BoTorch's fully Bayesian GP, with the paper's priors and any of its three kernels."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from botorch.models.fully_bayesian import FullyBayesianSingleTaskGP, MaternPyroModel, compute_dists
from botorch.models.transforms import Standardize
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from numpyro import distributions
from numpyro.infer import MCMC, NUTS
from torch import Tensor

# BoTorch's defaults are 512, 256 and 16.
WARMUP_STEP_COUNT, SAMPLE_COUNT, THINNED_SAMPLE_COUNT = 96, 48, 8
_PADDING_MULTIPLE = 24  # The row count is padded to a multiple of this.


class _SelectableKernelModel(MaternPyroModel):
    smoothness: float

    def _get_covar_module(self, batch_shape: Any, dtype: Any, **_: Any) -> ScaleKernel:
        shape = {"ard_num_dims": self.ard_num_dims, "batch_shape": batch_shape}
        is_rbf = np.isinf(self.smoothness)
        base = RBFKernel(**shape) if is_rbf else MaternKernel(self.smoothness, **shape)
        return ScaleKernel(base, batch_shape=batch_shape).to(dtype)


class _FullyBayesianGP(FullyBayesianSingleTaskGP):
    _pyro_model_class = _SelectableKernelModel


def fit_fully_bayesian_gp(
    x: Tensor, y: Tensor, smoothness: float, seed: int
) -> FullyBayesianSingleTaskGP:
    model = _FullyBayesianGP(x, y, outcome_transform=Standardize(1))
    model.pyro_model.smoothness = smoothness
    # JAX recompiles for each new shape, which takes seconds; padding lets data sets share one.
    padding = -len(x) % _PADDING_MULTIPLE
    arrays = x.numpy(), model.train_targets.numpy(), np.ones(len(x))
    padded = [np.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1)) for array in arrays]
    with jax.enable_x64(True):
        samples = _run_nuts(jax.random.PRNGKey(seed), *padded, smoothness=smoothness)
        thinned = {
            name: values[:: SAMPLE_COUNT // THINNED_SAMPLE_COUNT]
            for name, values in samples.items()
        }
        model.load_mcmc_samples(model.pyro_model.postprocess_mcmc_samples(thinned))
    return model.eval()


@partial(jax.jit, static_argnames="smoothness")
def _run_nuts(key: Any, x: Any, y: Any, mask: Any, smoothness: float) -> dict[str, Any]:
    def define_model() -> None:
        lengthscale = numpyro.sample("lengthscale", distributions.Gamma(3, 6).expand(x.shape[1:]))
        outputscale = numpyro.sample("outputscale", distributions.Gamma(2, 0.15))
        mean = numpyro.sample("mean", distributions.Normal())
        noise = numpyro.sample("noise", distributions.Gamma(0.9, 10)) + 1e-4
        distance = compute_dists(x, lengthscale)
        if np.isinf(smoothness):
            correlation = jnp.exp(-(distance**2) / 2)
        else:
            distance = distance * np.sqrt(2 * smoothness)
            polynomial = 1 + distance + distance**2 / 3 if smoothness == 2.5 else 1 + distance
            correlation = polynomial * jnp.exp(-distance)
        # A padded row is an independent standard normal, observed at 0: a constant factor.
        covariance = outputscale * correlation * jnp.outer(mask, mask)
        covariance += jnp.diag(noise * mask + 1 - mask)
        numpyro.sample("y", distributions.MultivariateNormal(mean * mask, covariance), obs=y)

    nuts = NUTS(define_model, dense_mass=True, max_tree_depth=6)
    chain = MCMC(nuts, num_warmup=WARMUP_STEP_COUNT, num_samples=SAMPLE_COUNT, progress_bar=False)
    chain.run(key)
    return chain.get_samples()
