"""The report's findings, on simulated training runs whose answers are known."""

import ast
import re
from functools import partial

import numpy as np
import pytest
from ray import tune

from benchmarks.report import (
    DIVERGENT_LR,
    sample_configs,
    simulate_training,
    write_asha_experiment,
)
from benchmarks.synthetic_experiment import write_experiment
from kendo_tune import KendoSearch, Report, best_result
from kendo_tune.models.learning_curve import LearningCurveModel
from kendo_tune.ray_adapter.domains import build_search_space
from kendo_tune.ray_adapter.internals import set_end_reason
from kendo_tune.ray_adapter.results import ExperimentResults
from kendo_tune.report.section import compute_axis_range
from kendo_tune.report.sensitivity import FinalScores
from kendo_tune.report.source_code import format_narrowed_space, format_source
from kendo_tune.report.trials import TrialRecords
from kendo_tune.trials.end_reason import EndReason
from tests.saved_runs import write_run

IMPORTANCE, BOUNDS = "Which parameters matter, and how?", "Should a bound be widened?"


def read_trial_table(path, metric="y", mode="min", scope=None):
    return TrialRecords(load_results(path, metric, mode, scope)).table


def load_results(path, metric, mode, scope):
    results = ExperimentResults(path, None, metric, mode, scope, None)
    results.prepare_models()
    return results


def test_exploded_losses_are_failures_with_a_region(transformer_report):
    trials, tables = transformer_report.tables["trials"], transformer_report.tables
    is_divergent = trials["config/lr"] >= DIVERGENT_LR
    assert (trials["status"] == "diverged").tolist() == is_divergent.tolist()
    assert trials["loss"][is_divergent].max() > 1e5
    region = f"lr ≥ {trials['config/lr'][is_divergent].min()}"
    assert tables["failures"].iloc[0].tolist() == [region, is_divergent.sum(), 1, 0]
    errors = tables["errors"].to_numpy().tolist()
    assert errors == [["Diverged to a huge finite value", is_divergent.sum()]]
    assert region in transformer_report.answers["Where do trials crash?"]


CURVES = {
    "rises": [3, 2.5, 20, 20],
    "exploded at its only report": [20],
    "recovers a little": [3, 3e6, 1e3, 50],
    "falls from a huge value": [3e6, 1e4, 500],
    "NaN": [3, 2.5, np.nan, np.nan],
    "inf": [3, np.inf],
    "one spike": [3, 900, 2.2, 2.1],
    "slow": [30, 25, 20, 18],
    "does not learn": [4, 4.1, 4.2, 4.1],
}


@pytest.mark.parametrize("scope", ["last", "all", "avg"])
@pytest.mark.parametrize("sign", [1, -1])
def test_divergence_is_judged_by_the_end_of_the_curve(scope, sign, tmp_path):
    curves = [*([3 + i / 50, 2.5, 2.2, 2 + i / 50] for i in range(30)), *CURVES.values()]
    configs = [{"x": x} for x in np.random.default_rng(0).permutation(len(curves)).tolist()]
    remaining = iter(curves)
    path = write_experiment(
        tmp_path / "run", configs, lambda _: [{"y": sign * y} for y in next(remaining)]
    )
    statuses = read_trial_table(path, "y", "min" if sign > 0 else "max", scope)["status"]
    assert (statuses == "diverged").tolist() == [False] * 30 + [True] * 6 + [False] * 3


@pytest.mark.parametrize("divergent_fraction", [0.2, 0.6])
@pytest.mark.parametrize("report_count", [1, 3])
def test_explosions_are_found_in_final_losses_and_in_a_majority(
    divergent_fraction, report_count, tmp_path
):
    def train(config):
        excess = (divergent_fraction - config["x"]) / divergent_fraction
        if excess > 0:
            return [{"y": 100 * 10 ** (5 * excess)}] * report_count
        return [{"y": 2 + config["x"] / 2 + 1 / step} for step in range(1, report_count + 1)]

    configs = [{"x": x} for x in np.linspace(0, 1, 40)]
    table = read_trial_table(write_experiment(tmp_path / "run", configs, train))
    assert (table["status"] == "diverged").equals(table["config/x"] < divergent_fraction)


@pytest.mark.parametrize("report_count", [1, 3])
def test_steep_function_has_no_divergence(report_count, tmp_path):
    def evaluate_rosenbrock(config):
        value = 100 * (config["b"] - config["a"] ** 2) ** 2 + (1 - config["a"]) ** 2
        return [{"y": value + 1 / step} for step in range(1, report_count + 1)]

    rng = np.random.default_rng(0)
    points = np.concatenate([rng.uniform(-2, 2, (20, 2)), rng.normal(1, 1e-3, (60, 2))])
    configs = [{"a": a, "b": b} for a, b in points]
    table = read_trial_table(write_experiment(tmp_path / "run", configs, evaluate_rosenbrock))
    assert set(table["status"]) == {"finished"}


def test_nan_between_validations_is_no_divergence(tmp_path):
    def train(config):
        return [{"y": 1 / step if step % 3 == 0 else np.nan} for step in range(1, config["x"])]

    configs = [{"x": length} for length in (4, 5, 6, 7, 8, 9, 10, 10)]
    prune_trial = partial(set_end_reason, reason=EndReason.PRUNED)
    table = read_trial_table(write_experiment(tmp_path / "run", configs, train, prune_trial))
    assert "diverged" not in set(table["status"])


def test_failure_region_of_two_parameters_is_found(tmp_path):
    def train(config):
        if config["batch"] > 0.5 and config["length"] > 0.5:
            raise RuntimeError("out of memory")
        return [{"y": 1.0}]

    points = np.random.default_rng(0).random((60, 3))
    configs = [dict(zip(("batch", "length", "lr"), point, strict=True)) for point in points]
    report = Report(write_experiment(tmp_path / "run", configs, train), "y", "min")
    region, _, rate, rate_elsewhere = report.tables["failures"].iloc[0]
    assert sorted(re.findall(r"(\w+) ≥ 0\.5", region)) == ["batch", "length"]
    assert (rate, rate_elsewhere) == (1, 0)


def test_importances_are_shares_and_ignore_explosions(transformer_report):
    importance = transformer_report.tables["importance"].set_index("parameter")
    assert list(importance.index[:2]) == ["lr", "dropout"] and importance["total"]["beta2"] < 0.03
    assert importance["total"].sum() == pytest.approx(1)
    assert (importance["alone"] <= importance["total"] + 1e-12).all()
    assert sum(map(int, re.findall(r"\((\d+)%\)", transformer_report.answers[IMPORTANCE]))) <= 100
    effects = transformer_report.tables["effects"]
    dropout, lr = (effects[effects["parameter"] == name] for name in ("dropout", "lr"))
    # The slope is 0.8 when fully trained, and 0.24 at the first report, where most trials stop.
    assert 0.3 < np.polyfit(dropout["value"].astype(float), dropout["mean"], 1)[0] < 1
    assert lr["value"].max() < DIVERGENT_LR and 1e-3 < lr["value"][lr["mean"].idxmin()] < 1e-2
    low, high = transformer_report.figures["effects on loss"].axes[0].get_ylim()
    assert 1.5 < low < high < 3.5


def test_parameter_that_matters_only_among_bad_configs_is_unimportant(tmp_path):
    def train(config):
        penalty = 4 * config["beta2"] if config["lr"] > 0.7 else 0
        return [{"y": 2 + (config["lr"] - 0.3) ** 2 + 0.2 * config["dropout"] + penalty}]

    points = np.random.default_rng(0).random((80, 3))
    configs = [dict(zip(("lr", "dropout", "beta2"), point, strict=True)) for point in points]
    report = Report(write_experiment(tmp_path / "run", configs, train), "y", "min")
    importance = report.tables["importance"].set_index("parameter")["total"]
    assert importance["beta2"] < 0.03 and min(importance["lr"], importance["dropout"]) > 0.2
    curve = report.tables["effects"].query("parameter == 'dropout'")
    slope, _ = np.polyfit(curve["value"].astype(float), curve["mean"], 1)
    assert slope == pytest.approx(0.2, abs=0.03)


def test_noise_of_early_reports_does_not_decide_the_importances(tmp_path):
    """As in reinforcement learning, only a narrow range of lr leaves the initial plateau."""
    rng, shares = np.random.default_rng(0), []

    def train(config, length):
        gain = 100 * np.exp(-(((np.log10(config["lr"]) + 3.5) / 0.6) ** 2))
        progress = np.arange(1, length + 1) / length
        return [{"loss": loss} for loss in (rng.normal(-5, 4, length) - gain * progress).tolist()]

    for name in "12345":
        configs = [
            {"lr": 10 ** (5 * unit[0] - 6)} | dict(zip("abcdef", unit[1:], strict=True))
            for unit in rng.random((40, 7)).tolist()
        ]
        report = Report(write_asha_experiment(tmp_path / name, configs, train, 10), "loss", "min")
        shares.append(report.tables["importance"].set_index("parameter")["total"]["lr"])
        assert not report.answers["Can the model be trusted?"].startswith("Yes")
    assert np.mean(shares) > 0.5


def test_stopped_trials_with_equal_curves_are_forecast_by_their_configs(tmp_path):
    def train(config, length):
        return [{"loss": 3 + config["is_stopped"]}, *[{"loss": 1 + config["x"]}] * (length - 1)]

    configs = [{"x": x, "is_stopped": 0} for x in np.linspace(0, 1, 12).tolist()]
    configs += [{"x": x, "is_stopped": 1} for x in (0.1, 0.5, 0.9)]
    path = write_asha_experiment(tmp_path / "run", configs, train, length=3)
    history = load_results(path, "loss", "min", None).history
    assert history["progress"][-3:].tolist() == [1, 1, 1]
    assert (np.diff(FinalScores.from_history(history).values[-3:, 0]) < -0.05).all()


def test_findings_describe_the_upper_bound_of_the_fidelity(tmp_path):
    def evaluate(config):  # the proxies have the lowest losses, and another optimum
        scale = config["width"] / 64
        return {"loss": scale + (config["x"] - 0.2 - 0.5 * scale) ** 2, "time_total_s": scale}

    space = {"width": tune.choice([8, 16, 32, 64]), "x": tune.uniform(0, 1)}
    points = [{"width": w, "x": x} for w in (8, 16, 64) for x in np.linspace(0, 1, 8).tolist()]
    search = KendoSearch(space, "loss", "min", points, fidelity="width", seed=0)
    write_run(tmp_path / "run", search, evaluate, len(points))
    report = Report(tmp_path / "run")
    assert ast.literal_eval(report.summary["config"]) == {"width": 64, "x": pytest.approx(5 / 7)}
    assert report.tables["progress"]["best loss"].min() > 1
    assert report.tables["importance"]["parameter"].tolist() == ["x"]
    effects = report.tables["effects"]
    assert effects["value"][effects["mean"].idxmin()] == pytest.approx(0.7, abs=0.1)
    assert "width" not in report.answers[BOUNDS]
    assert eval(report.summary["next space"], {"tune": tune})["width"].categories == [8, 16, 32, 64]
    assert "16 trials are below the upper bound of width" in report.html()


def test_repeats_of_a_config_count_as_their_mean(tmp_path):
    def evaluate(config):
        noise = np.random.default_rng([config["__trial_index__"], int(1e6 * config["x"])]).normal()
        return {"loss": 0.1 * (config["x"] - 0.3) ** 2 + 0.05 * noise}

    space = {"x": tune.choice([index / 8 for index in range(9)])}
    search = KendoSearch(space, "loss", "min", repeats=4, seed=0)
    write_run(tmp_path / "run", search, evaluate, 16)
    report = Report(tmp_path / "run")
    means = report.tables["trials"].groupby("config/x")["loss"].agg(["mean", "size"])
    config = ast.literal_eval(report.summary["config"])
    assert config == {"x": best_result(tmp_path / "run").config["x"]}
    mean, count = means.loc[config["x"]]
    assert count > 1 and report.tables["best"]["loss"].item() == pytest.approx(mean)
    assert f"mean of {count:.0f} repeats" in report.answers["What is the best config?"]
    assert report.tables["progress"]["best loss"].min() == pytest.approx(means["mean"].min())
    assert report.tables["fit"]["labels"].item() == len(means)


def test_size_of_the_widest_models_is_kept_and_attributed_to_width(two_objective_report):
    trials, importance = (two_objective_report.tables[name] for name in ("trials", "importance"))
    is_divergent = trials["config/lr"] >= DIVERGENT_LR
    assert (trials["status"] == "diverged").equals(is_divergent)
    assert (trials["config/width"][~is_divergent] == 1024).any()
    top = importance.query("metric == 'parameters'").iloc[0]
    assert top["parameter"] == "width" and top["total"] > 0.95
    assert two_objective_report.tables["fit"]["forecasts"].tolist()[1] == 0


def test_bound_is_widened_although_the_best_trial_is_not_at_it(transformer_report):
    bounds = transformer_report.tables["bounds"].set_index(["parameter", "side"])
    assert bounds["fraction at bound"]["dropout", "lower"] == 0
    answer = transformer_report.answers[BOUNDS]
    assert answer.startswith("Yes") and "dropout below" in answer and "lr " not in answer


@pytest.mark.parametrize("seed", [3, 4, 5])
def test_bound_is_widened_although_most_scores_are_forecasts(seed, tmp_path):
    path = write_asha_experiment(tmp_path / "run", sample_configs(40, seed))
    bounds = Report(path, "loss", "min").tables["bounds"].set_index(["parameter", "side"])
    assert bounds["probability of gain"]["dropout", "lower"] >= 0.75


@pytest.mark.parametrize("low", [1.0593e-7, 3.3e-5, 7e-3])
def test_bound_of_a_log_scale_is_widened_despite_an_unrelated_failure(low, tmp_path):
    def train(config):
        if config["lr"] > 0.8:
            raise RuntimeError("diverged")
        return [
            {"y": np.log(config["decay"]) / 5 + (config["lr"] - 0.4) ** 2 + config["layers"] / 20}
        ]

    rng = np.random.default_rng(0)
    configs = [
        {
            "decay": decay,
            "lr": 1.0 if decay == low else rng.random(),
            "layers": rng.integers(1, 20).item(),
        }
        for decay in np.geomspace(low, 1000 * low, 50).tolist()
    ]
    answer = Report(write_experiment(tmp_path / "run", configs, train), "y", "min").answers[BOUNDS]
    assert answer.startswith("Yes") and "decay below" in answer and "layers" not in answer


def test_range_in_which_most_trials_fail_is_left_out(tmp_path):
    def train(config):
        if config["lr"] > 0.7 and config["lr"] != 1:
            raise RuntimeError("diverged")
        return [{"y": 1 + (config["lr"] - 0.6) ** 2}]

    configs = [{"lr": lr} for lr in np.linspace(0, 1, 30).tolist()]
    report = Report(write_experiment(tmp_path / "run", configs, train), "y", "min")
    assert 0.65 < report.tables["effects"]["value"].max() <= 0.7


def test_bound_is_kept_if_the_optimum_is_inside(tmp_path):
    configs = [{"x": x} for x in np.linspace(0, 1, 30)]
    path = write_experiment(tmp_path / "run", configs, lambda c: [{"y": 1 + (c["x"] - 0.13) ** 2}])
    assert Report(path, "y", "min").answers[BOUNDS].startswith("No")


def test_figures_show_every_trial_and_label_forecasts(transformer_report, report):
    lines = transformer_report.figures["progress"].axes[0].lines
    numbers = np.concatenate([line.get_xdata() for line in lines if line.get_linestyle() == "None"])
    assert sorted(numbers) == list(range(1, 41))
    axes = transformer_report.figures["fit of loss"].axes[0]
    assert axes.get_xlabel() == "final loss, measured or forecast"
    [measured] = (line.get_xdata() for line in axes.lines if line.get_label() == "fully trained")
    finished = transformer_report.tables["trials"].query("status == 'finished'")
    assert sorted(measured) == sorted(finished["loss"])
    [figure] = (figure for name, figure in report.figures.items() if name.startswith("fit of"))
    assert figure.axes[0].get_xlabel().startswith("observed")


def test_trial_table_has_states_end_reasons_and_checkpoints(transformer_report, transformer_path):
    trials = transformer_report.tables["trials"].set_index("trial_id")
    assert list(trials.columns[:4]) == ["status", "end_reason", "loss", "training_iteration"]
    assert trials["status"][["t00037", "t00039"]].tolist() == ["paused", "running"]
    reasons = {status: set(group["end_reason"]) for status, group in trials.groupby("status")}
    assert reasons["finished"] == {"max_t"} and reasons["stopped"] == {"pruned"}
    assert reasons["paused"] == reasons["running"] == {None}
    assert trials["checkpoint"].tolist() == [
        f"{transformer_path}/{trial_id}/checkpoint_{iteration - 1:06.0f}"
        for trial_id, iteration in trials["training_iteration"].items()
    ]


def test_summary_gives_the_best_config_the_training_and_a_narrower_space(
    transformer_report, transformer_path
):
    summary, best = transformer_report.summary, best_result(transformer_path, "loss", "min")
    assert ast.literal_eval(summary["config"]) == best.config
    assert summary["checkpoint"] == best.checkpoint.path
    trials = transformer_report.tables["trials"]
    spent, is_cut = trials["training_iteration"], trials["end_reason"] == "pruned"
    assert (
        summary["training spent"]
        == f"{spent.sum():.0f} iterations, {12.5 * spent.sum() / 60:.1f} min"
    )
    assert summary["training saved"].startswith(f"{(27 - spent[is_cut]).sum():.0f} iterations")
    space = eval(summary["next space"], {"tune": tune})
    assert 2e-4 < space["lr"].lower < 3e-3 < space["lr"].upper < DIVERGENT_LR
    assert space["dropout"].upper < 0.45
    assert not any(build_search_space(space).parse_config(best.config)[1].out_of_range)


def test_summary_names_the_leading_trial_until_one_is_fully_trained(tmp_path):
    def pause_trial(trial):
        trial.status = trial.PAUSED

    configs = [{"x": 2}, {"x": 1}, {"x": 3}]
    path = write_experiment(tmp_path / "run", configs, lambda c: [{"y": c["x"]}], pause_trial)
    summary = Report(path, "y", "min").summary
    assert summary["best"] == "y 1 in trial t00001, which is not fully trained"


def test_narrowed_space_keeps_the_structure_and_the_kinds_of_domains():
    optimizers = [{"name": "sgd", "momentum": tune.quniform(0, 1, 0.1)}, {"name": "adam"}, "none"]
    space = build_search_space(
        {
            "optimizer": tune.choice(optimizers),
            "layers": [tune.lograndint(1, 100), tune.qrandint(8, 64, 8)],
            "it's": tune.uniform(0.9, 0.9999),
            "activation": np.tanh,
        }
    )
    selections = [np.array(v) for v in ([0, 1], [0.7, 0.9], [4, 9], [16, 32], [0.98765, 0.9999])]
    narrowed = eval(format_narrowed_space(space, selections, {}), {"tune": tune, "tanh": np.tanh})
    parameters = build_search_space(narrowed).parameters
    assert [(p.low, p.high) for p in parameters] == [
        (0, 1),
        (0.7, 0.9),
        (4, 9),
        (16, 32),
        (0.987, 0.9999),
    ]
    assert [(p.name, p.step, p.log) for p in parameters] == [
        (p.name, p.step, p.log) for p in space.parameters
    ]
    assert narrowed["activation"] is np.tanh


def test_config_source_evaluates_to_the_config():
    config = {"a": {"b": (np.float32(0.5),), "c": [None, True, 'x"\n']}, 3: float("inf"), "e": {}}
    assert eval(format_source(config)) == config


@pytest.mark.parametrize("scope", ["last", "all", "avg", "last-5-avg", "last-10-avg"])
def test_thinned_logs_give_the_scores_of_whole_logs(scope, tmp_path, monkeypatch):
    def train(config, length):
        reports = simulate_training(config, length)
        for report in reports[40:43] + reports[-3:-1] * (config["width"] == 64):
            report["loss"] = np.nan
        return reports

    path = write_asha_experiment(tmp_path / "run", sample_configs(12), train, length=100)
    thinned = load_results(path, "loss", "min", scope)
    monkeypatch.setattr("kendo_tune.ray_adapter.curves._MAX_UNTHINNED_REPORTS", 100)
    whole = load_results(path, "loss", "min", scope)
    for column in ("scores", "progress", "end_reason"):
        np.testing.assert_array_equal(thinned.history[column], whole.history[column])
    forecasts = (LearningCurveModel(r.history).predict(0).value for r in (thinned, whole))
    np.testing.assert_allclose(*forecasts, rtol=0.01)
    assert thinned.history.gaps == whole.history.gaps
    assert (thinned.history.version < whole.history.version) == (scope != "avg")
    assert len(thinned.read_curves("t00000")[0].values) == 100


def test_axis_omits_outliers_unless_they_are_required():
    values = np.array([1, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 1.7, 9, 20, np.nan])
    assert compute_axis_range(values, -1).high < 9
    assert compute_axis_range(values, -1, required_mask=~(values > 9)).high == 9
