import numpy as np
import scipy.stats
import torch

from kendo_tune.acquisition.scalarisation import Scalarisation


def test_only_chebyshev_selects_interior_of_concave_front():
    position = torch.linspace(0, 1, 101, dtype=torch.float64)
    front = torch.stack([position**2, (1 - position) ** 2])[..., None]
    interior_counts = {}
    for kind in ("linear", "chebyshev"):
        scalarise = Scalarisation(kind, 1.0)
        weights = scalarise.sample_weights(np.random.default_rng(0), 2, 50)[:, None]
        best = scalarise(front, weights, torch.ones(2, 1, 1))[0].argmax(0)
        interior_counts[kind] = ((best > 0) & (best < 100)).sum()
    assert interior_counts["linear"] == 0
    assert interior_counts["chebyshev"] > 35


def test_weight_variance_matches_dirichlet():
    for concentration in (0.2, 1, 5):
        samples = Scalarisation("linear", concentration).sample_weights(
            np.random.default_rng(0), 3, 4000
        )
        expected = scipy.stats.dirichlet([concentration] * 3).var()
        np.testing.assert_allclose(samples.var(1), expected, rtol=0.1)
