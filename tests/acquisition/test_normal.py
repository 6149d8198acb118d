import pytest
import scipy.integrate
import scipy.stats
import torch

from kendo_tune.acquisition.normal import compute_expected_improvement
from tests.gp.reference_models import make_gaussian


@pytest.mark.parametrize("level", [-100.0, -1.0, 2.0, 20.0])
def test_expected_improvement_matches_quadrature(level):
    actual = compute_expected_improvement(
        make_gaussian(0, 1), torch.tensor([level], dtype=torch.float64)
    ).item()
    limits = max(level, -12), max(level, 0) + 12
    expected, _ = scipy.integrate.quad(
        lambda f: (f - level) * scipy.stats.norm.pdf(f), *limits, epsabs=0
    )
    assert actual == pytest.approx(expected, rel=1e-6, abs=0)
