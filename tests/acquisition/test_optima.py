import pytest
from torch.testing import assert_close

from kendo_tune.acquisition.optima import PathSearch, sample_optima
from kendo_tune.acquisition.scalarisation import Scalarisation
from tests.gp.reference_models import make_dataset, make_ensemble, make_points


@pytest.mark.parametrize("kind", ["linear", "chebyshev"])
def test_lbfgs_improves_optima_and_changes_only_free_columns(kind, device):
    members, candidates = [make_ensemble(make_dataset()).members[2]], make_points(10)
    unrefined, refined = (
        sample_optima(
            candidates, members, PathSearch(6, 256, Scalarisation(kind, 1), free), 0, device=device
        )
        for free in ((), (0, 1))
    )
    assert refined.values.mean() > unrefined.values.mean() + 0.05
    assert_close(refined.x[:, 2], unrefined.x[:, 2])
    assert ((refined.x >= 0) & (refined.x <= 1)).all()
