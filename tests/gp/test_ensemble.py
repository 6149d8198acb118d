import numpy as np
import pytest
from torch import distributions
from torch.testing import assert_close

from kendo_tune.gp.ensemble import match_moments
from tests.gp.reference_models import (
    TOLERANCE,
    make_dataset,
    make_ensemble,
    make_points,
)


def test_weights_are_proportional_to_evidence(device):
    model = make_ensemble(make_dataset(device=device))
    evidence = np.exp([member.log_evidence for member in model.members])
    np.testing.assert_allclose(model.weights.cpu(), evidence / evidence.sum())


@pytest.mark.parametrize("offset", [0, 1e9])
def test_moments_match_a_torch_mixture(offset, device):
    weights, means, variances = (
        make_points(1, device)[0],
        make_points(5, device).T,
        make_points(5, device, 1).T,
    )
    mixture = distributions.MixtureSameFamily(
        distributions.Categorical(weights), distributions.Normal(means.T, variances.T.sqrt())
    )
    matched = match_moments(weights / weights.sum(), means + offset, variances)
    assert_close(matched.mean - offset, mixture.mean, **TOLERANCE)
    assert_close(matched.variance, mixture.variance, **TOLERANCE)
