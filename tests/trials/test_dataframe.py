"""Reading external trials from a DataFrame."""

import io

import numpy as np
import optuna
import pandas as pd
import pytest
from ray import tune

from kendo_tune import KendoSearch
from tests.searcher_helpers import (
    UNIT_SQUARE,
    make_searcher,
    run_trials,
    suggest_trial,
)
from tests.trainables import Norm, evaluate_quadratic

SPACE = {
    "lr": tune.loguniform(1e-5, 0.1),
    "net": {"layers": tune.randint(1, 5), "stack": tune.choice([[48], [96, 24], (8, 8)])},
    "decay": tune.choice([0.1 + 0.2, 1e-7, 1 / 3]),
    "norm": tune.choice([None, "bn", "1"]),
    "bias": tune.choice([True, False]),
    "kind": tune.choice([Norm.BATCH, Norm.LAYER, int]),
    "opt": tune.choice([{"name": "sgd", "mom": tune.uniform(0, 1)}, {"name": "adam"}]),
}


def build_table(configs, values):
    return pd.json_normalize([{"config": c} for c in configs], sep="/").assign(loss=values)


def round_trip_csv(table, write_options=None, read_options=None):
    return pd.read_csv(io.StringIO(table.to_csv(**write_options or {})), **read_options or {})


def convert_to_dotted_name(column):
    return column.removeprefix("config/").replace("/", ".")


def convert_to_mlflow(table):
    """Return the table as `mlflow.search_runs` would, with all parameters as strings."""
    parameters = table.drop(columns="loss").rename(columns=convert_to_dotted_name)
    parameters = parameters.map(str, na_action="ignore").add_prefix("params.")
    return parameters.assign(run_id=table.index, status="FINISHED", **{"metrics.loss": table.loss})


def load_table(table, **options):
    search = make_searcher({"x": tune.uniform(0, 1)}, **options)
    search.add_evaluated_trials(pd.read_csv(io.StringIO(table)) if type(table) is str else table)
    return search


def list_failed_values(search):
    history = search.study.history
    return sorted(history["point"][history.failed_mask, 0])


@pytest.fixture(scope="module")
def reference_run():
    search = make_searcher(SPACE, preset="paper")
    configs, values = run_trials(search, lambda config: config["lr"], 16)
    return search.study.history, build_table(configs, values)


@pytest.mark.parametrize(
    "transform",
    [
        lambda t: t,
        round_trip_csv,
        lambda t: round_trip_csv(t, read_options={"dtype": str, "keep_default_na": False}),
        lambda t: round_trip_csv(t, *[{"sep": ";", "decimal": ","}] * 2),
        lambda t: round_trip_csv(t.rename(columns=lambda c: f" {c.removeprefix('config/')} ")),
        lambda t: t.assign(**{"config/bias": t["config/bias"].map({True: "TRUE", False: "FALSE"})}),
        lambda t: t.rename(columns={"loss": "Loss", "config/lr": "config/LR"}),
        lambda t: t.iloc[:, ::-1].reindex(range(20)).convert_dtypes(),
        lambda t: t.set_index("config/lr"),
        lambda t: t.assign(lr=0.01, bias=0.5),
        convert_to_mlflow,
        lambda t: round_trip_csv(convert_to_mlflow(t)),
        lambda t: round_trip_csv(t.rename(columns=convert_to_dotted_name).assign(Name="run-1")),
    ],
    ids=[
        *("unchanged", "csv", "text", "semicolons", "bare names", "excel", "capitals"),
        *("blank rows", "index", "reported parameters", "mlflow", "mlflow csv", "wandb csv"),
    ],
)
def test_trials_are_independent_of_table_format(reference_run, transform, get_warnings):
    (expected, table), search = reference_run, make_searcher(SPACE)
    search.add_evaluated_trials(transform(table))
    history = search.study.history
    rows, expected_rows = history["scores"][:, 0].argsort(), expected["scores"][:, 0].argsort()
    for column in ("point", "scores"):
        np.testing.assert_allclose(history[column][rows], expected[column][expected_rows], 1e-11)
    assert history.valid_mask.all() and search.unused_rows.empty and get_warnings() == []


def test_unused_rows_lists_each_skipped_row_with_its_cause(get_warnings):
    rows = {
        "valid": [0.1, "a", 1.0],
        "diverged": [0.2, "a", np.inf],
        "comma": ["0,3", "a", 1.0],
        "no x": [None, "a", 1.0],
        "option": [0.4, "c", 1.0],
        "percent": [0.5, "b", "85%"],
        "no loss": [0.6, "b", None],
    }
    search = KendoSearch()
    search.add_evaluated_trials(pd.DataFrame(rows, ["x", "act", "loss"]).T)
    space = {"x": tune.uniform(0, 1), "act": tune.choice(["a", "b"])}
    search.set_search_properties("loss", "min", space)
    assert search.unused_rows.to_dict() == {
        "comma": "'x' must be a number, not '0,3'",
        "no x": "'x' is missing",
        "option": "'c' matches none of the options of 'act'",
        "percent": "'loss' must be a number, not '85%'",
        "no loss": "'loss' is blank",
    }
    [warning] = get_warnings()
    assert warning.startswith("5 of the table's 7 rows") and "Row 'no loss'" in warning
    assert list_failed_values(search) == [0.2] and len(search.study.history) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;y;loss\n0.1;0.2;3", r"no column for \['x', 'y'\].*sep"),
        ("x,y,loss", "has 0 rows"),
        ("x,y,score\n0.1,0.2,3", "no column 'loss'.*metric="),
        ('x,y,loss\n"0,1","0,2",3', "No row.*'0,1'.*decimal"),
        ("x,y,loss\n0.1,0.2,", "No row.*value for 'loss'"),
    ],
)
def test_invalid_table_raises_and_leaves_searcher_unchanged(text, message):
    search = make_searcher()
    with pytest.raises(ValueError, match=message):
        search.add_evaluated_trials(pd.read_csv(io.StringIO(text)))
    assert suggest_trial(search)[1] == suggest_trial(make_searcher())[1]


def test_rows_of_one_trial_form_a_curve_and_shorter_trials_are_incomplete():
    table = pd.DataFrame(
        [("a", 0.1, 9, 2.0), ("a", 0.1, 1, 5.0), ("b", 0.2, 1, 6.0)],
        columns=["trial_id", "x", "training_iteration", "loss"],
    )
    search = make_searcher({"x": tune.uniform(0, 1)})
    search.add_evaluated_trials(table)
    assert search.pareto_front()[["loss", "config/x"]].to_numpy().tolist() == [[2.0, 0.1]]
    assert "ended at training_iteration 1" in search.unused_rows[2]


@pytest.mark.parametrize("multi_index", [False, True])
def test_optuna_table_is_read_with_states_and_flat_conditional_names(multi_index):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        if trial.suggest_categorical("name", ["sgd", "adam"]) == "sgd":
            x += trial.suggest_float("mom", 0, 1)
        if trial.number < 2:
            raise (optuna.TrialPruned, RuntimeError)[trial.number]
        return x, -(x**2)

    study = optuna.create_study(
        directions=["minimize"] * 2, sampler=optuna.samplers.RandomSampler(0)
    )
    study.optimize(objective, 10, catch=RuntimeError)
    search = make_searcher(
        {"x": UNIT_SQUARE["x"], "opt": SPACE["opt"]}, metric=["a", "b"], mode=["min"] * 2
    )
    search.add_evaluated_trials(study.trials_dataframe(multi_index=multi_index))
    assert search.unused_rows.to_dict() == {0: "its state is PRUNED, so it has no final value"}
    assert list_failed_values(search) == [study.trials[1].params["x"]]
    assert len(search.study.history) == 9
    front = search.pareto_front()
    assert front[["a", "b"]].to_numpy().tolist() == sorted(t.values for t in study.best_trials)
    np.testing.assert_allclose(front["config/x"] + front["config/opt/mom"].fillna(0), front["a"])


def test_search_warm_starts_from_table_with_different_objective_column():
    table = pd.DataFrame(np.random.default_rng(0).random((15, 2)), columns=["x", "y"])
    search = make_searcher()
    search.add_evaluated_trials(table.assign(error=evaluate_quadratic(table)), metric="error")
    assert min(run_trials(search, evaluate_quadratic, 3)[1]) < 1e-3


@pytest.mark.parametrize(
    ("header", "states"),
    [
        ("State,x,loss", ["finished", "failed", "crashed", "killed", "running"]),
        ("status,params.x,metrics.loss", ["FINISHED", "FAILED", "FAILED", "KILLED", "SCHEDULED"]),
        ("Status,x,loss", ["FINISHED", "FAILED", "FAILED", "KILLED", "RUNNING"]),
        ("state,params_x,value", ["COMPLETE", "TrialState.FAIL", "FAIL", "PRUNED", "WAITING"]),
        ("status,config/x,loss", ["TERMINATED", "ERROR", "ERROR", "PAUSED", "PENDING"]),
    ],
    ids=["wandb", "mlflow", "mlflow ui", "optuna", "tune"],
)
def test_only_finished_rows_are_final(header, states):
    rows = [f"{state},{index / 10},{5 - index}" for index, state in enumerate(states)]
    search = load_table("\n".join([header, *rows, f"{states[0]},0.9,NaN"]))
    assert search.pareto_front()["loss"].tolist() == [5]
    assert list_failed_values(search) == [0.1, 0.2, 0.9]
    assert search.unused_rows.index.tolist() == [3, 4]


def test_parameter_named_state_is_not_a_state_column():
    search = make_searcher({"state": tune.choice(["running", "failed"])})
    search.add_evaluated_trials(pd.DataFrame({"state": ["running", "failed"], "loss": [2, 1]}))
    assert search.pareto_front()["config/state"].item() == "failed" and search.unused_rows.empty


@pytest.mark.parametrize("transform", [lambda table: table, round_trip_csv])
def test_dict_columns_of_the_wandb_api_are_expanded(transform):
    summaries = [{"val": {"loss": loss}, "x": 0.5} for loss in (2.0, 1.0, float("nan"))]
    table = pd.DataFrame({"summary": summaries, "config": [{"x": x} for x in (0.1, 0.2, 0.3)]})
    search = load_table(transform(table), metric="val/loss")
    assert search.pareto_front()["config/x"].item() == 0.2 and list_failed_values(search) == [0.3]


def test_finished_state_overrides_the_length_of_a_trial():
    search = load_table("State,x,training_iteration,loss\nfinished,.1,9,1\nfinished,.2,3,2")
    assert search.study.history.complete_mask.all() and search.unused_rows.empty


def test_shorter_trial_without_a_state_is_best_if_it_beats_the_longest():
    search = load_table("x,training_iteration,loss\n.1,9,2\n.2,3,1")
    assert search.pareto_front()["config/x"].item() == 0.2 and search.unused_rows.empty


@pytest.mark.parametrize("step_column", ["training_iteration", "_step"])
def test_nan_in_a_curve_is_a_gap_unless_it_outlasts_earlier_gaps(step_column):
    curves = {0.1: [np.nan, 3, np.nan, 2, np.nan], 0.2: [1, 1, 1, np.nan, np.nan]}
    rows = [(x, x, step, loss) for x in curves for step, loss in enumerate(curves[x], 1)]
    table = pd.DataFrame(rows[::-1], columns=["run_id", "x", step_column, "loss"])
    search = load_table(table.assign(state="finished"))
    assert search.pareto_front()["loss"].item() == 2 and list_failed_values(search) == [0.2]


def test_suggestions_are_independent_of_row_order():
    rows = [
        (trial, x, step, round(abs(x - 0.7), 1) + 1 / step)
        for trial, x in enumerate(np.linspace(0, 1, 220))
        for step in range(1, 3 + trial % 2)
    ]
    table = pd.DataFrame(rows, columns=["trial_id", "x", "training_iteration", "loss"])
    variants = table, table.sort_values("loss"), table.sample(frac=1, random_state=0)
    assert len({suggest_trial(load_table(variant))[1]["x"] for variant in variants}) == 1


def test_size_limit_counts_trials_instead_of_rows(monkeypatch):
    monkeypatch.setattr("kendo_tune.study.study.MAX_TRIALS", 3)
    table = pd.DataFrame({"x": 0.5, "training_iteration": range(1, 9), "loss": range(8, 0, -1)})
    assert load_table(table.assign(trial_id="a")).pareto_front()["loss"].item() == 1
    with pytest.raises(ValueError, match="8 earlier trials"):
        load_table(table)
