import numpy as np
import pytest
import torch

from kendo_tune.acquisition.disagreement import compute_kernel_disagreement
from kendo_tune.acquisition.information_gain import InformationGainSelector
from kendo_tune.gp.ensemble import Ensemble
from tests.gp.reference_models import (
    compute_reference_posterior,
    integrate_hellinger_distance,
    make_dataset,
    make_ensemble,
    make_points,
)


def test_kernel_disagreement_matches_quadrature(device):
    data, x = make_dataset(device=device), make_points(3, device)
    model = make_ensemble(data)
    references = [
        compute_reference_posterior(m, data.x, data.y, m.point_noise, x) for m in model.members
    ]
    means = torch.stack([mean for mean, _ in references]).cpu()
    variances = torch.stack(
        [c.diagonal() + m.noise for (_, c), m in zip(references, model.members, strict=True)]
    ).cpu()
    weights = model.weights.cpu()
    mixture = torch.distributions.MixtureSameFamily(
        torch.distributions.Categorical(weights),
        torch.distributions.Normal(means.T, variances.T.sqrt()),
    )
    distances = np.vectorize(integrate_hellinger_distance)(
        mixture.mean, mixture.variance, means, variances
    )
    actual = compute_kernel_disagreement(
        model.weights, model.predict_observations(model.predict(x))
    )
    np.testing.assert_allclose(actual.cpu(), weights.numpy() @ distances, atol=1e-6)


def test_leave_one_out_prediction_matches_gpytorch_without_that_point(device):
    data = make_dataset(device=device)
    member = make_ensemble(data).members[1]
    mean, covariance = compute_reference_posterior(
        member, data.x[1:], data.y[1:], member.point_noise[1:], data.x[:1]
    )
    error, variance = member.predict_leave_one_out()
    assert (data.y + error)[0].item() == pytest.approx(mean.item(), abs=1e-6)
    assert variance[0].item() == pytest.approx(
        (covariance + member.point_noise[0]).item(), abs=1e-6
    )


def test_information_gain_selects_unobserved_region_when_one_weight_is_1():
    data = make_dataset()
    data = data._replace(x=data.x * data.x.new_tensor([0.5, 1, 1]))
    model = Ensemble(make_ensemble(data).members, torch.tensor([1.0, 0, 0]).double())
    x = make_points(200)
    assert (
        x[InformationGainSelector([model], x, x[:0], use_information_gain=True).select_next(), 0]
        > 0.7
    )
