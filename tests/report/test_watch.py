"""`kendo-tune report --watch`, without a browser."""

import os
from functools import partial

import pytest

from benchmarks.synthetic_experiment import write_experiment
from kendo_tune import Report, cli
from kendo_tune.report.watch import watch_experiment


def write_trials(directory, count):
    return write_experiment(directory, [{"x": x} for x in range(count)], lambda c: [{"y": c["x"]}])


def test_page_is_rewritten_only_after_a_readable_change(tmp_path, get_warnings):
    directory = write_trials(tmp_path / "run", 2)
    [snapshot] = directory.glob("experiment_state*")
    snapshot.write_text("{")
    updates = watch_experiment(
        str(directory), partial(Report, directory, "y", "min"), directory, 1e-3
    )
    assert next(updates) is None and next(updates) is None
    write_trials(directory, 2)
    page = next(updates)
    assert page == directory / "run-report.html" and next(updates) is None
    snapshot.write_text("{")
    assert next(updates) is None and "2 trials: 2 finished" in page.read_text()
    assert ["truncated or corrupt" in message for message in get_warnings()] == [True, True]
    write_trials(directory, 3)
    assert next(updates) == page and "3 trials: 3 finished" in page.read_text()
    with (directory / "t00000/result.json").open("a") as log:
        log.write('{"y": 7, "training_iteration": 2}\n')
    assert next(updates) == page
    assert [path.name for path in directory.glob("*report*")] == [page.name]


def test_command_watches_until_interrupted(tmp_path, monkeypatch, capsys):
    directory, page = write_trials(tmp_path / "run", 2), tmp_path / "page.html"

    def add_trial_then_interrupt(seconds):
        if (directory / "t00002").exists():
            raise KeyboardInterrupt
        write_trials(directory, 3)

    monkeypatch.setattr("kendo_tune.report.watch.time.sleep", add_trial_then_interrupt)
    cli.main(
        ["report", str(directory), "--watch", "-o", str(page), "--metric", "y", "--mode", "min"]
    )
    assert capsys.readouterr().out.splitlines() == [str(page), "Stopped watching."]
    assert "3 trials: 3 finished" in page.read_text()


def test_error_in_an_idle_experiment_ends_the_command(tmp_path, capsys):
    directory = write_trials(tmp_path / "run", 2)
    for path in directory.rglob("*"):
        os.utime(path, (0, 0))
    with pytest.raises(SystemExit, match="1"):
        cli.main(["report", str(directory), "--watch", "--metric", "z", "--mode", "min"])
    assert "No trial has reported 'z'" in capsys.readouterr().err
