import numpy as np
import pytest
import torch

from kendo_tune.acquisition.disagreement import Disagreement, compute_hellinger_distance
from kendo_tune.acquisition.optima import PathSearch, sample_optima
from kendo_tune.acquisition.scalarisation import Scalarisation
from tests.gp.reference_models import (
    compute_reference_posterior,
    integrate_hellinger_distance,
    make_dataset,
    make_ensemble,
    make_gaussian,
    make_points,
)

LINEAR = Scalarisation("linear", 1.0)


@pytest.mark.parametrize("b", [(0, 1), (1e-9, 1), (0.5, 2), (-3, 0.01), (8, 4)])
def test_hellinger_matches_quadrature(b):
    expected = integrate_hellinger_distance(0, 1, *b)
    actual = compute_hellinger_distance(make_gaussian(0, 1), make_gaussian(*b))
    assert actual.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("objective_count", [1, 2], ids=["eq8", "eq12"])
def test_disagreement_matches_reference_implementation(objective_count, device):
    datasets = [make_dataset(k, device=device) for k in range(objective_count)]
    models, query_x = [make_ensemble(data) for data in datasets], make_points(3, device)
    optima = []
    for m, members in enumerate(zip(*(model.members for model in models), strict=True)):
        samples = sample_optima(
            make_points(50, seed=m), members, PathSearch(2, 64, LINEAR), m, device=device
        )
        optima.append(samples._replace(x=samples.x.to(device), values=samples.values.to(device)))

    def predict_observation(member, x, y, noise):
        mean, covariance = compute_reference_posterior(member, x, y, noise, query_x)
        return mean.cpu().numpy(), covariance.diagonal().cpu().numpy() + member.noise

    expected = np.zeros(len(query_x))
    for k, (data, model) in enumerate(zip(datasets, models, strict=True)):
        weights = model.weights.tolist()
        predictions = [predict_observation(m, data.x, data.y, m.point_noise) for m in model.members]
        mean = sum(w * mu for w, (mu, _) in zip(weights, predictions, strict=True))
        variance = sum(
            w * (v + (mu - mean) ** 2) for w, (mu, v) in zip(weights, predictions, strict=True)
        )
        for weight, member, samples in zip(weights, model.members, optima, strict=True):
            for x_star, f_star in zip(samples.x, samples.values[k], strict=True):
                conditional = predict_observation(
                    member,
                    torch.cat([data.x, x_star[None]]),
                    torch.cat([data.y, f_star[None]]),
                    torch.cat([member.point_noise, f_star.new_zeros(1)]),
                )
                distances = map(integrate_hellinger_distance, mean, variance, *conditional)
                expected += weight / len(samples.x) * np.array(list(distances))
    actual = Disagreement(models, optima)([model.predict(query_x) for model in models])
    np.testing.assert_allclose(actual.cpu(), expected, atol=1e-6)
