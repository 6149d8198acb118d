import numpy as np
import pytest

from kendo_tune.gp import warping


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    "fit_warp",
    [
        warping.fit_standard_warp,
        warping.fit_rank_warp,
        warping.fit_log_gap_warp,
        lambda y: warping.fit_threshold_warp(y, 0),
    ],
)
def test_warps_are_standardising_monotonic_and_invertible(fit_warp, seed):
    rng = np.random.default_rng(seed)
    y = rng.standard_t(2, rng.integers(2, 40)) * 10.0 ** rng.integers(-12, 12)
    warp = fit_warp(y)
    assert warp(y).mean() == pytest.approx(0, abs=1e-9)
    assert warp(y).std() == pytest.approx(1)
    assert (np.diff(warp(np.sort(y))) > 0).all()
    np.testing.assert_allclose(warp.inverse(warp(y)), y, rtol=1e-6)


@pytest.mark.parametrize(
    ("fit_warp", "penalty_count"),
    [(warping.fit_rank_warp, 1), (warping.fit_rank_warp, 20), (warping.fit_log_gap_warp, 3)],
)
def test_extreme_penalties_do_not_compress_inliers(fit_warp, penalty_count):
    inliers = np.linspace(0, 1, 8)
    warp = fit_warp(np.concatenate([inliers, -1e50 * np.arange(1, penalty_count + 1)]))
    assert np.ptp(warp(inliers)) > 0.5
