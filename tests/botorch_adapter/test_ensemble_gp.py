import copy

import pytest
import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from torch.testing import assert_close

from kendo_tune import EnsembleGP
from tests.botorch_adapter.sample_data import BOUNDS, TEST_X, X, Y, fit_models
from tests.gp.reference_models import compute_reference_posterior

pytestmark = pytest.mark.filterwarnings("ignore")
TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}


def test_posterior_matches_moments_of_gpytorch_mixture(device):
    x, y, test_x = X.to(device), Y[:, :1].to(device), TEST_X.to(device)
    model = EnsembleGP(x, y)
    [ensemble], y_mean, y_std = model.ensembles, y.mean(), y.std(correction=0)
    references = [
        compute_reference_posterior(
            m, model.to_unit(x), (y[:, 0] - y_mean) / y_std, m.point_noise, model.to_unit(test_x)
        )
        for m in ensemble.members
    ]
    mean = sum(w * mu for w, (mu, _) in zip(ensemble.weights, references, strict=True))
    second_moment = sum(
        w * (c + mu.outer(mu)) for w, (mu, c) in zip(ensemble.weights, references, strict=True)
    )
    actual = model.posterior(test_x).distribution
    assert_close(actual.mean, y_mean + y_std * mean, **TOLERANCE)
    assert_close(
        actual.covariance_matrix, y_std**2 * (second_moment - mean.outer(mean)), **TOLERANCE
    )
    noisy = model.posterior(test_x, observation_noise=True).variance[:, 0]
    assert_close(noisy - actual.variance, (y_std**2 * ensemble.noise).expand(6), **TOLERANCE)


def test_posterior_supports_batches_output_indices_transforms_and_dtypes():
    _, multi_output = fit_models("cpu")
    batched = multi_output.posterior(TEST_X.view(3, 1, 2, 3))
    assert batched.rsample(torch.Size([4])).shape == (4, 3, 1, 2, 2)
    assert_close(batched.variance.reshape(6, 2), multi_output.posterior(TEST_X).variance)
    assert_close(
        multi_output.posterior(TEST_X, [1]).mean, multi_output.posterior(TEST_X).mean[:, 1:]
    )
    total = ScalarizedPosteriorTransform(torch.ones(2).double())
    assert_close(
        multi_output.posterior(TEST_X, posterior_transform=total).mean[:, 0],
        multi_output.posterior(TEST_X).mean.sum(1),
    )
    assert EnsembleGP(X.float(), Y.float()).posterior(TEST_X.float()).mean.dtype == torch.float32
    assert_close(
        copy.deepcopy(multi_output).posterior(TEST_X).mean, multi_output.posterior(TEST_X).mean
    )


def test_known_noise_variance_downweights_observation():
    y, variance = Y[:, 1:].clone(), torch.zeros(15, 1)
    y[0], variance[0] = 50, 1e4
    assert EnsembleGP(X, y, variance).posterior(X[:1]).mean.item() == pytest.approx(
        Y[0, 1], abs=1.5
    )


def test_conditioning_matches_gpytorch():
    model = EnsembleGP(X, Y[:, :1], bounds=BOUNDS, kernels=["matern32"])
    [member], y_mean, y_std = model.ensembles[0].members, Y[:, 0].mean(), model.output_std
    new_y = torch.tensor([[90.0], [70]]).double()
    x, y = (
        model.to_unit(torch.cat([X, TEST_X[:2]])),
        (torch.cat([Y[:, 0], new_y[:, 0]]) - y_mean) / y_std,
    )
    mean, covariance = compute_reference_posterior(
        member, x, y, torch.full_like(y, member.noise), model.to_unit(TEST_X[2:])
    )
    actual = model.condition_on_observations(TEST_X[:2], new_y).posterior(TEST_X[2:]).distribution
    assert_close(actual.mean, y_mean + y_std * mean, **TOLERANCE)
    assert_close(actual.covariance_matrix, y_std**2 * covariance, **TOLERANCE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, Y[:, 0]), r"train_Y must have the shape \(15, columns\)"),
        ((X, Y[1:]), r"train_Y must have the shape \(15, columns\)"),
        ((X / 0, Y), "train_X must be finite; row 0"),
        ((X.numpy(), Y), "must be a torch tensor"),
        ((X, Y, -Y.abs()), "must not be negative"),
    ],
)
def test_invalid_training_data_raises(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        EnsembleGP(*arguments)
