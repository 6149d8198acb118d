"""BoTorch's acquisition functions, KendoAL and KendoBO on an EnsembleGP."""

import pytest
import torch
from botorch import acquisition as botorch_acquisition
from botorch.acquisition.multi_objective.analytic import ExpectedHypervolumeImprovement
from botorch.acquisition.predictive_entropy_search import qPredictiveEntropySearch
from botorch.optim import optimize_acqf
from botorch.utils.multi_objective.box_decompositions import NondominatedPartitioning

from kendo_tune import EnsembleGP, KendoAL, KendoBO
from tests.botorch_adapter.sample_data import BOUNDS, TEST_X, X, Y, fit_models

pytestmark = pytest.mark.filterwarnings("ignore")


def get_acquisition_factories(device):
    """Return a factory for each acquisition function, with its tensors on `device`."""
    single_output, multi_output = fit_models(device)
    x, y, test_x, bounds = (tensor.to(device) for tensor in (X, Y, TEST_X, BOUNDS))
    return {
        "LogEI": lambda: botorch_acquisition.LogExpectedImprovement(single_output, y[:, 0].max()),
        "UCB": lambda: botorch_acquisition.UpperConfidenceBound(single_output, 2.0),
        "qLogNEI": lambda: botorch_acquisition.qLogNoisyExpectedImprovement(single_output, x),
        "qKG": lambda: botorch_acquisition.qKnowledgeGradient(single_output, num_fantasies=4),
        "GIBBON": lambda: botorch_acquisition.qLowerBoundMaxValueEntropy(single_output, test_x),
        "qMES": lambda: botorch_acquisition.qMaxValueEntropy(
            single_output, test_x, X_pending=test_x[:1], num_fantasies=2
        ),
        "PES": lambda: qPredictiveEntropySearch(single_output, test_x[:2]),
        "qNIPV": lambda: botorch_acquisition.qNegIntegratedPosteriorVariance(single_output, test_x),
        "EHVI": lambda: ExpectedHypervolumeImprovement(
            multi_output, [0, -2], NondominatedPartitioning(y.new_tensor([0, -2]), y)
        ),
        "qNEHVI": lambda: botorch_acquisition.multi_objective.qNoisyExpectedHypervolumeImprovement(
            multi_output, [0, -2], x
        ),
        "KendoAL": lambda: KendoAL(multi_output),
        "KendoBO": lambda: KendoBO(single_output, bounds),
        "KendoMO": lambda: KendoBO(multi_output, bounds, scalarisation="chebyshev"),
    }


@pytest.mark.parametrize("name", get_acquisition_factories("cpu"))
def test_optimize_acqf_returns_finite_value_within_bounds(name, device):
    torch.manual_seed(0)
    acquisition, bounds = get_acquisition_factories(device)[name](), BOUNDS.to(device)
    options = {"maxiter": 5}
    if name == "qKG":
        options |= {"num_inner_restarts": 2, "raw_inner_samples": 16}
    point, value = optimize_acqf(acquisition, bounds, 1, 2, 16, options=options)
    assert value.isfinite() and ((bounds[0] <= point) & (point <= bounds[1])).all()


@pytest.mark.parametrize("name", ["LogEI", "qLogNEI", "KendoAL", "KendoBO", "KendoMO"])
def test_gradients_match_finite_differences_and_are_finite_at_training_points(name):
    torch.manual_seed(0)
    acquisition = get_acquisition_factories("cpu")[name]()
    assert torch.autograd.gradcheck(
        acquisition, TEST_X[:2, None].clone().requires_grad_(), eps=1e-5, atol=1e-3, rtol=1e-2
    )
    test_x = X[:, None].clone().requires_grad_()
    assert torch.autograd.grad(acquisition(test_x).sum(), test_x)[0].isfinite().all()


@pytest.mark.parametrize("name", ["KendoAL", "KendoBO"])
def test_sequential_batches_are_well_separated(name, device):
    torch.manual_seed(0)
    single_output, _ = fit_models(device)
    batch, _ = optimize_acqf(
        get_acquisition_factories(device)[name](), BOUNDS.to(device), 3, 2, 64, sequential=True
    )
    assert torch.pdist(single_output.to_unit(batch)).min() > 0.05


def test_kendo_bo_loop_finds_maximum():
    torch.manual_seed(0)
    bounds, x = torch.tensor([[-5.0], [5]]).double(), torch.tensor([[-4.0], [-3], [-1]]).double()
    for _ in range(8):
        acquisition = KendoBO(EnsembleGP(x, -((x - 2) ** 2)), bounds)
        x = torch.cat([x, optimize_acqf(acquisition, bounds, 1, 2, 64)[0]])
    errors = (x[3:] - 2).abs()
    # KENDO-BO seeks information, not improvement, so its best point depends on the sampled optima.
    # Over seeds 0-9, the error is at most 0.34 after 6 evaluations and at most 0.08 after 8.
    assert errors[:6].min() < 0.4
    assert errors.min() < 0.2
