import subprocess
import sys
import tracemalloc

import gpytorch
import numpy as np
import pandas as pd
import pytest
import scipy.stats

from kendo_tune import ActiveLearner

BOUNDS = np.array([[-2.0, 100], [2, 300]])
TEST_X = np.random.default_rng(1).uniform(*BOUNDS, (500, 2))


def evaluate_target(x):
    x = np.asarray(x, float)
    return 1000 + 50 * np.sin(2 * x[:, 0]) * np.cos(x[:, 1] / 50)


def train_learner(label_count, batch_size=1, function=evaluate_target, noise=0.0, **options):
    bounds = None if "pool" in options else BOUNDS
    learner = ActiveLearner(bounds, **{"seed": 0} | options)
    rng = np.random.default_rng(0)
    for _ in range(label_count // batch_size):
        x = learner.ask(batch_size)
        learner.tell(x, function(x) + noise * rng.standard_normal(len(x)))
    return learner


def compute_rmse(learner, function=evaluate_target):
    return np.sqrt(np.mean((learner.predict(TEST_X)[0] - function(TEST_X)) ** 2))


@pytest.mark.parametrize("batch_size", [1, 8])
def test_learner_has_lower_rmse_than_random_sampling(batch_size):
    errors = []
    for seed in range(3):
        baseline = ActiveLearner(BOUNDS)
        x = np.random.default_rng(seed).uniform(*BOUNDS, (32, 2))
        baseline.tell(x, evaluate_target(x))
        errors.append(compute_rmse(baseline))
    learner_errors = [compute_rmse(train_learner(32, batch_size, seed=seed)) for seed in range(3)]
    assert np.mean(learner_errors) < min(0.7 * np.mean(errors), 3)


def test_paper_preset_reduces_rmse():
    assert compute_rmse(train_learner(40, 2, preset="paper")) < 0.7 * evaluate_target(TEST_X).std()


def test_intervals_include_noise_and_accuracy_estimates_held_out_error():
    learner = train_learner(80, 8, noise=5)
    y = evaluate_target(TEST_X) + 5 * np.random.default_rng(2).standard_normal(len(TEST_X))
    mean, std = learner.predict(TEST_X)
    assert 0.9 <= np.mean(abs(y - mean) < 1.96 * std) <= 0.99
    accuracy = learner.accuracy()
    assert accuracy.labels == 80
    assert accuracy.rmse == pytest.approx(np.sqrt(np.mean((y - mean) ** 2)), rel=0.3)
    assert accuracy.log_density == pytest.approx(
        scipy.stats.norm(mean, std).logpdf(y).mean(), abs=0.3
    )
    assert accuracy.r2 > 0.9


@pytest.mark.parametrize("sign", [1, -1])
def test_skewed_function_has_narrow_intervals_in_flat_region(sign):
    learner = train_learner(
        32, 4, function=lambda x: sign * np.exp(3 * x[:, 0] + np.sin(x[:, 1] / 30))
    )
    mean, std = learner.predict([[-1, 200], [1.5, 200]])
    assert mean[1] == pytest.approx(sign * np.exp(4.5 + np.sin(200 / 30)), rel=0.2)
    assert std[0] < std[1] / 10


@pytest.mark.parametrize("label_count", [0, 24])
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_consecutive_batches_are_well_separated(label_count, preset):
    learner = train_learner(label_count, 8, noise=5, preset=preset)
    x = np.concatenate([learner.ask(5), learner.ask(5)])
    assert ((BOUNDS[0] <= x) & (x <= BOUNDS[1])).all()
    assert scipy.spatial.distance.pdist(x / np.ptp(BOUNDS, axis=0)).min() > 0.06


@pytest.mark.parametrize("value", [0.0, 1e12])
def test_constant_labels_are_predicted_and_points_stay_distinct(value):
    learner = train_learner(12, function=lambda x: np.full(len(x), value))
    assert learner.predict(TEST_X)[0] == pytest.approx(value)
    assert len(np.unique(learner.ask(200), axis=0)) == 200


def test_predict_does_not_affect_seeded_ask():
    learner = ActiveLearner(BOUNDS, seed=0)
    for _ in range(3):
        for point in learner.ask(4):
            learner.tell(point, evaluate_target([point])[0])
            learner.predict(TEST_X)
    np.testing.assert_array_equal(learner.ask(3), train_learner(12, 4).ask(3))


@pytest.mark.parametrize("dtype", [np.float32, int])
def test_pool_returns_each_unlabelled_row_once(dtype):
    rows = TEST_X[:25].astype(dtype)
    learner = ActiveLearner(pool=np.concatenate([rows, rows[:9]]), seed=0)
    learner.tell(rows[:4].astype(float), evaluate_target(rows[:4]))
    batches = [learner.ask(8) for _ in range(3)]
    assert [(len(batch), batch.dtype) for batch in batches] == [(8, dtype), (8, dtype), (5, dtype)]
    assert sorted(np.concatenate(batches).tolist()) == sorted(rows[4:].tolist())
    with pytest.raises(ValueError, match="exhausted"):
        learner.ask()


def test_dataframe_pool_keeps_index_and_accepts_categories_and_reordering():
    pool = pd.DataFrame(TEST_X, [f"r{i}" for i in range(500)], ["a", "b"])
    pool["kind"] = pd.Categorical(np.resize(["x", "y", "z"], 500))
    y = 10 * pool["a"] + 40 * (pool["kind"] == "y")
    learner = ActiveLearner(pool=pool, seed=0)
    for _ in range(4):
        rows = learner.ask(8)
        pd.testing.assert_frame_equal(rows, pool.loc[rows.index])
        learner.tell(rows[["kind", "b", "a"]].assign(note=1), y[rows.index[::-1]])
    assert abs(learner.predict(pool)[0] - y).mean() < 1
    assert learner.predict(pool.iloc[3])[0] == pytest.approx(
        learner.predict([pool.iloc[3].tolist()])[0]
    )
    with pytest.raises(ValueError, match="'kind' has 'w' in row 0"):
        learner.predict(pool.assign(kind="w"))


def test_peak_memory_is_below_size_of_large_pool():
    pool = np.random.default_rng(0).random((1_000_000, 10))
    tracemalloc.start()
    learner = train_learner(16, 8, function=lambda x: x[:, 0], pool=pool)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < pool.nbytes
    assert np.corrcoef(learner.predict(pool[:70_000])[0], pool[:70_000, 0])[0, 1] > 0.9


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.ones((2, 3)), [1, 2], r"shape \(n, 2\); got \(2, 3\)"),
        (TEST_X[:2], [1, 2, 3], "each of x's 2 rows"),
        (TEST_X[:2], np.ones((2, 2)), "each of x's 2 rows"),
        (TEST_X[:2], [1, np.nan], "y must be finite.*row 1 has nan"),
        (TEST_X[:2], [1, None], "y must be finite"),
        ([[0, 200], [np.inf, 200]], [1, 2], "must be finite.*row 1 has inf"),
        ([["a", "b"]], [1], "real numbers"),
        (np.ones((5000, 2)), np.ones(5000), "limit is 5000"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"pool": TEST_X}], ids=["bounds", "pool"])
def test_invalid_tell_raises_and_leaves_state_unchanged(x, y, message, options):
    learner = train_learner(4, 4, **options)
    with pytest.raises(ValueError, match=message):
        learner.tell(x, y)
    np.testing.assert_array_equal(learner.ask(2), train_learner(4, 4, **options).ask(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either bounds or a pool"),
        ({"bounds": np.ones((3, 2))}, r"shape \(2, d\)"),
        ({"bounds": BOUNDS[::-1]}, "column 0"),
        ({"pool": np.ones(4)}, r"shape \(n, d\)"),
        ({"pool": [[1, 2], [3, np.nan]]}, "Column 1 must be finite.*row 1"),
        ({"pool": pd.DataFrame({"id": map(str, range(200))})}, "'id' is not numeric"),
        ({"bounds": BOUNDS, "kernels": ["matern"]}, "must be one of"),
        (
            {"bounds": BOUNDS, "kernels": [gpytorch.kernels.RBFKernel(ard_num_dims=3)]},
            "2 input columns",
        ),
    ],
)
def test_invalid_constructor_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        ActiveLearner(**options)


def test_learner_runs_without_ray():
    code = "import sys; sys.modules['ray'] = None; from kendo_tune import ActiveLearner;"
    subprocess.run([sys.executable, "-c", code + "ActiveLearner([[0], [1]]).ask()"], check=True)
