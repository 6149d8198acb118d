import numpy as np
import pytest

from kendo_tune.gp.dataset import Dataset
from kendo_tune.gp.warp_selection import select_log_gap_scale
from kendo_tune.models.presets import PRESETS


@pytest.mark.parametrize(
    ("transform", "expected_scale"), [(lambda f: f, 50.0), (lambda f: -np.exp(4 * f), 0.3)]
)
def test_selected_warp_undoes_the_transform(transform, expected_scale):
    x, config = np.random.default_rng(0).random((24, 2)), PRESETS["default"].model
    priors = config.build_priors(np.zeros(2, bool), 2, has_fidelity_gap=False)
    data = Dataset.from_arrays(x, transform(x.sum(1)))
    assert select_log_gap_scale(data, priors, config.gap_warp_scales) == expected_scale
