"""Expected gains against Monte Carlo estimates with moocore's hypervolume."""

import moocore
import numpy as np
import pytest
from scipy.stats import norm, qmc

from kendo_tune.acquisition.gain_rate import FrontGain, compute_log_rate_factor

NORMAL_SAMPLES = norm.ppf(qmc.Sobol(2, seed=0).random(2**12))


@pytest.mark.parametrize("tilt", [0.0, 1.5])
def test_expected_gain_matches_sampled_hypervolume_improvement(tilt):
    front, reference = np.array([[1.0, -0.5], [0.2, 0.4], [-0.6, 0.9]]), np.array([-2.0, -1.5])
    mean, std = np.array([[0.4, 0.2]]), np.array([[0.5, 0.7]])

    def compute_volume(points):
        def transform(y):
            return np.column_stack([np.exp(tilt * y[:, 0]) / tilt, y[:, 1]]) if tilt else y

        return moocore.hypervolume(transform(points), transform(reference[None])[0], maximise=True)

    volumes = [compute_volume(np.vstack([front, y])) for y in mean + std * NORMAL_SAMPLES]
    log_gain = FrontGain(front, reference, np.array([tilt, 0])).compute_log_gain(mean, std)
    assert np.exp(log_gain[0]) == pytest.approx(np.mean(volumes) - compute_volume(front), rel=0.02)


def test_single_objective_gain_is_expected_improvement():
    gain = FrontGain(np.array([[1.0]]), np.array([-3.0]), np.zeros(1))
    mean, std = np.array([[0.4]]), np.array([[0.3]])
    expected = norm.expect(lambda y: y - 1, loc=0.4, scale=0.3, lb=1)
    assert np.exp(gain.compute_log_gain(mean, std)[0]) == pytest.approx(expected, rel=1e-6)
    assert gain.compute_margin(mean, std)[0] == pytest.approx(-2)


def test_margin_at_the_known_size_of_a_front_point_depends_on_the_score_alone():
    gain = FrontGain(np.array([[1.0, 0.5]]), np.array([-3.0, -3.0]), np.zeros(2))
    margins = gain.compute_margin(np.array([[0.1, 0.5], [1.6, 0.5]]), np.array([[0.3, 1e-6]]))
    assert margins == pytest.approx([-3, 2])


@pytest.mark.parametrize(("margin", "explained"), [(-1.5, 0.6), (0.0, 0.3), (-0.5, 0.9)])
def test_rate_matches_the_best_simulated_stopping_threshold(margin, explained):
    forecast = margin + np.sqrt(explained) * NORMAL_SAMPLES[:, 0]
    gains = np.maximum(forecast + np.sqrt(1 - explained) * NORMAL_SAMPLES[:, 1], 0)
    expected = max(
        np.mean(gains * (forecast > cutoff)) / (2 + 25 * np.mean(forecast > cutoff)) ** 0.93
        for cutoff in np.linspace(-4, 3, 141)
    )
    factor = compute_log_rate_factor(np.array([margin]), *np.reshape([explained, 2, 25], (3, 1, 1)))
    assert np.exp(factor[0]) * gains.mean() == pytest.approx(expected, rel=0.06)


def test_uninformative_report_gives_the_rate_of_full_training():
    factor = compute_log_rate_factor(np.array([-1.0]), *np.reshape([0.0, 2, 25], (3, 1, 1)))
    assert factor[0] == pytest.approx(-0.93 * np.log(27))
