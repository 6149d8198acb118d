import html
import os
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from benchmarks.synthetic_experiment import write_experiment
from kendo_tune import KendoLogger, KendoSearch, Report, cli, hypervolume
from tests.report.conftest import FORMULA, IMAGE, SCRIPT
from tests.searcher_helpers import UNIT_SQUARE, make_searcher, run_trials
from tests.trainables import evaluate_quadratic, report_trade_off
from tests.tune_helpers import run_tuner


def test_each_section_matches_known_objective(report):
    tables, answers = report.tables, list(report.answers.values())
    assert tables["best"].loc[0, ["trial_id", IMAGE, "config/batch"]].tolist() == [
        "t00079",
        0.5,
        32,
    ]
    assert answers[1].startswith("Yes") and tables["progress"].iloc[-1].tolist() == [80, 0.5]
    importance = tables["importance"].set_index("parameter")["total"]
    assert set(importance.index[:2]) == {FORMULA, "width"} and importance.index[2] == SCRIPT
    assert importance["unused"] < 0.01
    assert answers[3].startswith("Yes") and "from width above 1." in answers[3]
    assert tables["failures"].iloc[:, [0, 2, 3]].to_numpy().tolist() == [["batch ≥ 256", 1, 0]]
    assert tables["errors"]["error"].tolist() == [f"RuntimeError: out of memory {SCRIPT}"]
    assert tables["kernels"].iloc[0, 1:].sum() == pytest.approx(1, abs=0.01)
    assert answers[6].startswith("Yes") and tables["fit"]["r2"].item() > 0.95


def test_converged_search_excludes_only_the_outlier(tmp_path):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.random((20, 2)), 0.5 + 1e-3 * rng.standard_normal((80, 2))])

    def evaluate_config(config):
        a, b = config["a"] - 0.5, config["b"] - 0.5
        return [{"y": 1e50 if config["a"] == x[:, 0].max() else 3 * a**2 + b**2}]

    report = Report(
        write_experiment(tmp_path / "run", [{"a": a, "b": b} for a, b in x], evaluate_config),
        "y",
        "min",
    )
    assert report.tables["trials"].query("status == 'diverged'")["y"].tolist() == [1e50]
    importance = report.tables["importance"]
    assert importance["parameter"].tolist() == ["a", "b"] and importance["total"][1] > 0.1


def test_model_of_pure_noise_is_reported_as_unreliable(tmp_path):
    rng = np.random.default_rng(0)
    configs = [{"x": x} for x in rng.random(40)]
    experiment_path = write_experiment(
        tmp_path / "run", configs, lambda _: [{"y": rng.standard_normal()}]
    )
    assert Report(experiment_path, "y", "max").answers["Can the model be trusted?"].startswith("No")


@pytest.mark.parametrize("trial_count", [0, 1, 3])
def test_report_renders_with_too_few_trials_to_model(trial_count, tmp_path):
    experiment_path = write_experiment(
        tmp_path / "run", [{"x": x} for x in range(trial_count)], lambda c: [{"y": c["x"]}]
    )
    assert f"It has {trial_count} results" in Report(experiment_path, "y", "max").html()


def test_cli_writes_to_working_directory_and_reports_truncated_log(experiment_path, tmp_path):
    copy_path = shutil.copytree(experiment_path, tmp_path / "runs/copy")
    with (copy_path / "t00079/result.json").open("a") as log:
        log.write('{"ms": 0.')
    command = [
        os.path.join(os.path.dirname(sys.executable), "kendo-tune"),
        "report",
        f"{copy_path}/",
    ]
    command += ["--metric", IMAGE, "--metric", "ms", "--mode", "min", "--mode", "min"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    page = html.unescape((tmp_path / process.stdout.strip()).read_text())
    message = f"Line 3 of {copy_path}/t00079/result.json is truncated or corrupt"
    assert process.stdout == "copy-report.html\n" and message in process.stderr and message in page
    assert "What is the front?" in page and "hypervolume" in page


def test_cli_reports_invalid_arguments(experiment_path, tmp_path, capsys):
    (tmp_path / "truncated").mkdir()
    [state] = experiment_path.glob("experiment_state*")
    (tmp_path / "truncated" / state.name).write_text(state.read_text()[:5000])
    (tmp_path / "empty").mkdir()
    for arguments, message in [
        ([tmp_path / "missing"], "There is no experiment at"),
        ([tmp_path / "empty"], "is not a Tune experiment directory"),
        ([experiment_path.parent], f"Did you mean {experiment_path}?"),
        ([experiment_path / "t00000"], f"Did you mean {experiment_path}?"),
        ([tmp_path / "truncated"], "is truncated or corrupt"),
        ([experiment_path], "pass metric and mode"),
        (
            [experiment_path, "--metric", "los", "--mode", "min"],
            "No trial has reported 'los'; the reported metrics are",
        ),
        ([tmp_path / "missing", "--watch"], "There is no experiment at"),
        ([experiment_path, "--watch", "--interval", "0"], "--interval must be a positive number"),
        ([experiment_path, "-o", tmp_path / "no/page.html"], "does not exist"),
    ]:
        with pytest.raises(SystemExit, match=r"[12]"):
            cli.main(["report", *map(str, arguments)])
        assert message in capsys.readouterr().err


def read_scalars(log_directory):
    """Read TensorBoard's records: a length, a checksum, an event and another checksum."""
    scalars = {}
    for path in sorted(log_directory.glob("events.*")):
        content = path.read_bytes()
        while content:
            [length] = struct.unpack("<Q", content[:8])
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            scalars |= {
                value.tag: (event.step, value.simple_value) for value in event.summary.value
            }
    return scalars


@pytest.mark.usefixtures("local_ray")
def test_tuner_run_is_logged_reported_and_usable_for_warm_start(tmp_path, capsys):
    reference = {"loss": 2, "ms": 2}
    search = KendoSearch(
        metric=["loss", "ms"], mode=["min", "min"], reference_point=reference, cost="time_total_s"
    )
    results = run_tuner(
        report_trade_off, search, tmp_path, 14, run_options={"callbacks": [KendoLogger()]}
    )
    volume, logged = hypervolume(results), read_scalars(tmp_path / "run/kendo")
    assert logged["kendo/best/hypervolume"] == (14, pytest.approx(volume))
    assert logged["kendo/jobs/driver"][1] > 0 and "kendo/weights_of_ms/rbf" in logged
    counts = "0 running, 0 paused, 0 stopped, 0 failed, 14 finished"
    heading = f"KENDO after 14 trials | best: hypervolume {volume:.4g} | {counts}"
    assert f"{heading}\n  best config for loss" in capsys.readouterr().out

    report = Report(results.experiment_path)
    assert report.tables["front"]["trial_id"].tolist() == search.pareto_front()["trial_id"].tolist()
    assert report.tables["progress"].iloc[-1].tolist() == [14, pytest.approx(volume)]
    assert report.tables["importance"].query("metric == 'ms'")["parameter"].tolist() == ["x", "y"]
    assert len(report.figures) == 8 and report.html().count("<figure role=") == 7
    assert report.tables["trials"]["end_reason"].tolist() == ["completed"] * 14
    assert "of the hypervolume" in report.summary["expected gain"]

    from_table = make_searcher(metric=["loss", "ms"], mode=["min", "min"])
    from_table.add_evaluated_trials(results.get_dataframe())
    assert (
        from_table.hypervolume(reference) == pytest.approx(volume) and from_table.unused_rows.empty
    )
    warm_started = make_searcher(UNIT_SQUARE, related=[results.experiment_path])
    assert run_trials(warm_started, evaluate_quadratic, 1)[1][0] < 0.1
