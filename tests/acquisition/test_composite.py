import math

import numpy as np
import torch
from torch.testing import assert_close

from kendo_tune.acquisition.composite import (
    CompositeAcquisition,
    DisagreementTerm,
    ImprovementTerm,
    InputTerm,
)
from kendo_tune.acquisition.disagreement import Disagreement
from kendo_tune.acquisition.improvement import (
    Improvement,
)
from kendo_tune.acquisition.optima import PathSearch, sample_optima
from kendo_tune.acquisition.scalarisation import Scalarisation
from kendo_tune.gp.posterior import Gaussian
from kendo_tune.gp.warping import Warp
from tests.gp.reference_models import (
    make_dataset,
    make_ensemble,
    make_points,
)


def test_composite_acquisition_is_log_of_product_of_terms():
    model, x = make_ensemble(make_dataset()), make_points(6)
    search = PathSearch(2, 64, Scalarisation("linear", 1.0))
    optima = [sample_optima(x, [member], search, 0, device=x.device) for member in model.members]
    disagreement = Disagreement([model], optima)
    identity = Warp(np.array([0.0, 1.0]), np.array([0.0, 1.0]))
    improvement = Improvement(np.array([[0.5]]), np.array([-1.0]), [identity])
    terms = [
        InputTerm(lambda x: -x[:, 0]),
        InputTerm(lambda x: math.log(3)),
        DisagreementTerm(disagreement),
        ImprovementTerm(improvement, exploration_scale=2.0),
    ]
    prediction = model.predict(x)
    scaled = Gaussian(prediction.marginal.mean, 4 * prediction.marginal.variance)
    expected = 3 * (-x[:, 0]).exp() * disagreement([prediction]) * improvement([scaled])
    assert_close(CompositeAcquisition([model], terms)(x), expected.log())


def test_zero_improvement_has_finite_logarithm():
    term = ImprovementTerm(lambda marginals: torch.zeros_like(marginals[0].mean))
    acquisition = CompositeAcquisition([make_ensemble(make_dataset())], [term])
    assert acquisition(make_points(3)).isfinite().all()
