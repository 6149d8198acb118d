"""EnsembleGP's `state_dict`, `load_state_dict`, `to` and `subset_output`."""

import copy
from functools import partial

import pytest
import torch
from botorch.models import ModelList
from gpytorch.kernels import RQKernel
from torch.testing import assert_close

from kendo_tune import EnsembleGP, KendoAL, KendoBO
from tests.botorch_adapter.sample_data import BOUNDS, TEST_X, X, Y, fit_models

pytestmark = pytest.mark.filterwarnings("ignore")
OTHER_X, OTHER_Y = 3 * X.flip(0) + 1, (X[:, 1:] * 4).sin()


def compute_moments(model, x=TEST_X):
    posterior = model.posterior(x, observation_noise=True)
    return posterior.mean, posterior.distribution.covariance_matrix


def assert_same_posterior(actual, expected):
    assert_close(compute_moments(actual), compute_moments(expected), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("kernels", [None, {"rq.1": RQKernel(ard_num_dims=3), "rbf": "rbf"}])
def test_saved_state_restores_model_built_on_other_data(kernels, preset, device, tmp_path):
    source = EnsembleGP(X, Y, 0.01 * Y.abs(), bounds=BOUNDS, kernels=kernels, preset=preset)
    target = EnsembleGP(OTHER_X.to(device), OTHER_Y.to(device), kernels=kernels)
    torch.save(source.state_dict(), tmp_path / "state.pt")
    target.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert_close(compute_moments(target), compute_moments(source))
    assert target.kernel_weights() == source.kernel_weights()
    assert_close(target.train_inputs[0], X.to(device))
    assert_close(target.train_targets, Y.T.to(device))


def test_state_does_not_alias_user_tensors():
    x, y = X.clone(), Y.clone()
    source, target = EnsembleGP(x, y), EnsembleGP(OTHER_X, OTHER_Y)
    x.zero_()
    y.zero_()
    state = source.state_dict()
    target.load_state_dict(state)
    for tensor in state.values():
        tensor.zero_()
    for model in (source, target):
        assert_same_posterior(model.subset_output([0, 1]), fit_models("cpu")[1])


def test_state_loads_through_parent_module():
    target = ModelList(EnsembleGP(OTHER_X, OTHER_Y[:, :1]), EnsembleGP(OTHER_X, OTHER_Y))
    target.load_state_dict(ModelList(*fit_models("cpu")).state_dict())
    for actual, expected in zip(target.models, fit_models("cpu"), strict=True):
        assert_same_posterior(actual, expected)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("row_count", "kernels", "message"),
    [
        (14, {"k": "rbf"}, r"train_X must have the shape \(15, 3\); got \(14, 3\)"),
        (15, {"k": "rbf", "extra": "matern52"}, "missing or unexpected keys.*theta.extra"),
        (15, {"k": "matern32"}, "The kernel 'k' differs from the saved one"),
    ],
)
def test_incompatible_state_raises_and_leaves_model_unchanged(row_count, kernels, message, strict):
    state = EnsembleGP(X[:row_count], Y[:row_count], kernels=kernels).state_dict()
    target = EnsembleGP(OTHER_X, OTHER_Y, kernels={"k": "rbf"})
    original = copy.deepcopy(target)
    with pytest.raises(RuntimeError, match=message):
        target.load_state_dict(state, strict=strict)
    assert_same_posterior(target, original)


def test_empty_state_reports_missing_keys():
    with pytest.raises(RuntimeError, match=r"Missing key.*train_X"):
        EnsembleGP(X, Y).load_state_dict({})


@pytest.mark.parametrize("create_acquisition", [KendoAL, partial(KendoBO, bounds=BOUNDS, seed=0)])
def test_acquisition_function_follows_loaded_and_moved_model(create_acquisition, device):
    source, target = fit_models("cpu")[1], EnsembleGP(OTHER_X, OTHER_Y)
    acquisition, x = create_acquisition(target, X_pending=TEST_X[:1]), TEST_X[1:, None].to(device)
    target.load_state_dict(source.state_dict())
    expected = create_acquisition(copy.deepcopy(source).to(device), X_pending=TEST_X[:1])(x)
    assert_close(acquisition.to(device)(x), expected)


def test_conditioned_model_is_independent_of_its_base_and_restores():
    source, base = fit_models("cpu")[1], EnsembleGP(OTHER_X, OTHER_Y)
    conditioned = base.condition_on_observations(TEST_X[:2], OTHER_Y[:2])
    original = copy.deepcopy(conditioned)
    base.load_state_dict(source.state_dict())
    assert_same_posterior(conditioned, original)
    expected = source.condition_on_observations(TEST_X[2:4], Y[:2])
    conditioned.load_state_dict(expected.state_dict())
    assert_same_posterior(conditioned, expected)


@pytest.mark.parametrize("is_conditioned", [False, True])
def test_to_changes_dtype_and_device_without_losing_precision(is_conditioned, device):
    model = EnsembleGP(X, Y, kernels=["matern52", RQKernel()])
    if is_conditioned:
        model = model.condition_on_observations(TEST_X[:2], Y[:2])
    original, x = copy.deepcopy(model), TEST_X.to(device, torch.float32)
    assert model.to(device, torch.float32) is model
    assert (model.train_inputs[0].dtype, model.train_inputs[0].device) == (x.dtype, x.device)
    assert {tensor.device for tensor in model.state_dict().values()} == {x.device}
    assert_close(compute_moments(model, x), compute_moments(original, x))
    assert model.cpu().double().train_inputs[0].dtype == torch.float64
    assert_same_posterior(model, original)


@pytest.mark.parametrize("indices", [[1], [1, 0], [-1]])
def test_subset_output_matches_posterior_of_those_outputs(indices, device):
    model, x = EnsembleGP(X.to(device), Y.to(device), 0.01 * Y.abs()), TEST_X.to(device)
    subset = model.subset_output(indices)
    actual, expected = subset.posterior(x, None, True), model.posterior(x, indices, True)
    assert_close((actual.mean, actual.variance), (expected.mean, expected.variance))
    assert (subset.num_outputs, model.num_outputs) == (len(indices), 2)
    assert subset.kernel_weights() == [model.kernel_weights()[index] for index in indices]
    assert_close(subset.train_targets.cpu(), Y[:, indices].T.squeeze(0))


@pytest.mark.parametrize("indices", [[], [2]])
def test_subset_output_rejects_invalid_indices(indices):
    with pytest.raises(ValueError, match="idcs must list one or more of the 2 outputs"):
        fit_models("cpu")[1].subset_output(indices)
