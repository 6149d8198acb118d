"""GPyTorch kernels in the `kernels` option of EnsembleGP and KendoSearch."""

import gpytorch
import pytest
import torch
from gpytorch.kernels import LinearKernel, MaternKernel
from ray import tune

from kendo_tune import EnsembleGP, KendoSearch
from tests.botorch_adapter.sample_data import TEST_X, X, Y
from tests.searcher_helpers import make_searcher, run_trials
from tests.trainables import evaluate_quadratic

pytestmark = pytest.mark.filterwarnings("ignore")


def test_matching_kernel_dominates_weights_and_module_is_not_mutated(device):
    kernel, x, y = LinearKernel(), X.to(device), Y[:, 1:].to(device)
    model = EnsembleGP(x, y, kernels={"line": kernel, "rough": "matern32"})
    assert model.kernel_weights()[0]["line"] > 0.99
    assert kernel.raw_variance.item() == 0 and kernel.raw_variance.dtype == torch.float32
    assert torch.autograd.gradcheck(
        lambda x: model.posterior(x).mean,
        TEST_X.view(3, 2, 3).to(device, copy=True).requires_grad_(),
    )


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_search_with_gpytorch_kernel_optimises_and_restores(preset, tmp_path):
    search = make_searcher(kernels=[gpytorch.kernels.RQKernel(ard_num_dims=2)], preset=preset)
    assert min(run_trials(search, evaluate_quadratic, 14)[1]) < 0.01
    assert search.kernel_weights() == {"loss": {"RQKernel": 1.0}}
    search.save(tmp_path / "state")
    same, other = KendoSearch(), KendoSearch(kernels={"RQKernel": "rbf", "more": LinearKernel()})
    for restored in (same, other):
        restored.restore(tmp_path / "state")
    assert run_trials(same, evaluate_quadratic, 2) == run_trials(search, evaluate_quadratic, 2)
    assert len(run_trials(other, evaluate_quadratic, 2)[0]) == 2


def test_kernel_with_wrong_dimension_raises_before_first_trial():
    space = {"act": tune.choice(["a", "b", "c"]), "x": tune.uniform(0, 1)}
    with pytest.raises(ValueError, match="'MaternKernel' does not work on 4 input columns"):
        make_searcher(space, kernels=[MaternKernel(ard_num_dims=2)])
