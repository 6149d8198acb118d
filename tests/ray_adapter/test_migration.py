"""Read, migrate and resume an interrupted experiment that 0.2.0 wrote."""

import json
import pickle
import pickletools
import tarfile
from pathlib import Path

import pytest
import ray
from ray import cloudpickle, tune

from kendo_tune import KendoSearch, Report, best_result
from kendo_tune.cli import main
from kendo_tune.ray_adapter.migration import BACKUP_DIRECTORY, migrate_experiment
from kendo_tune.trials.history import Status
from tests.fixtures.release_0_2_0 import EXPERIMENT_ARCHIVE, FIXTURES, TRIAL_COUNT, train

pytestmark = pytest.mark.skipif(
    tuple(map(int, ray.__version__.split(".")[:2])) < (2, 61),
    reason="Ray 2.61 wrote the fixture, and older versions may not load its pickles",
)


@pytest.fixture
def experiment(tmp_path):
    with tarfile.open(EXPERIMENT_ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    # Tune saves the absolute storage path, and would write the new trials of a moved run there.
    [path] = tmp_path.glob("run/search_gen_state-*")
    state = pickle.loads(path.read_bytes())
    state["experiment"].storage.storage_fs_path = str(tmp_path)
    path.write_bytes(cloudpickle.dumps(state))
    return tmp_path / "run"


def read_files(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def load_saved_study(experiment):
    search = KendoSearch()
    search.restore(max(experiment.glob("searcher-state-*")))
    return search.study


def test_unmigrated_experiment_is_readable(experiment):
    expected = json.loads((FIXTURES / "experiment-0.2.0.json").read_text())
    best = best_result(experiment).metrics
    assert (best["trial_id"], best["loss"]) == (expected["best_trial_id"], expected["best_loss"])
    front = KendoSearch.from_experiment(experiment).pareto_front()
    assert front["trial_id"].tolist() == [expected["best_trial_id"]]
    assert expected["best_trial_id"] in Report(experiment).html()


def test_unmigrated_restore_raises_documented_error_and_changes_nothing(experiment):
    original_files = read_files(experiment)
    with pytest.raises(ModuleNotFoundError) as error:
        tune.Tuner.restore(str(experiment), train)
    assert f"`{error.value}`" in (FIXTURES.parents[1] / "docs/resuming.md").read_text()
    assert read_files(experiment) == original_files


@pytest.mark.usefixtures("local_ray")
def test_migrated_experiment_resumes(experiment, capsys):
    before = load_saved_study(experiment)
    main(["migrate", str(experiment)])
    results = tune.Tuner.restore(str(experiment), train).fit()
    after = load_saved_study(experiment)
    assert (len(results), results.num_errors) == (TRIAL_COUNT, 0)
    assert {Path(result.path).parent for result in results} == {experiment}
    assert set(after.history.row_by_trial_id) == {r.metrics["trial_id"] for r in results}
    [rows] = (before.history["status"] != Status.RUNNING).nonzero()
    assert len(rows) == 9
    assert after.history["scores"][rows].tolist() == before.history["scores"][rows].tolist()
    assert before.rungs.scores["0 1.0"].items() < after.rungs.scores["0 1.0"].items()
    assert len(after.source_tasks) == 1
    assert all(callable(result.config["activation"]) for result in results)
    assert f"KENDO after {TRIAL_COUNT} trials" in capsys.readouterr().out


def test_migration_keeps_arguments_and_pickles_only_public_modules(experiment):
    migrate_experiment(str(experiment))
    content = (experiment / "tuner.pkl").read_bytes()
    strings = {argument for _, argument, _ in pickletools.genops(content) if type(argument) is str}
    modules = {string for string in strings if string.startswith("kendo_tune")}
    assert modules == {"kendo_tune.searcher", "kendo_tune.scheduler", "kendo_tune.callback"}
    tuner_state = pickle.loads(content)
    search = tuner_state["_tune_config"].search_alg
    assert (search.metric, search.mode, search.dispatcher.mode) == ("loss", "min", "local")
    assert search.study.space.layout == load_saved_study(experiment).space.layout
    scheduler_state = tuner_state["_tune_config"].scheduler.__getstate__()
    assert (scheduler_state["milestones"], scheduler_state["max_t"]) == ([1, 2, 4], 4)
    assert tuner_state["_run_config"].callbacks[0].__getstate__()["interval"] == 7


def test_migration_keeps_originals_and_is_idempotent(experiment, capsys):
    original_files = read_files(experiment)
    main(["migrate", experiment.as_uri()])
    assert "Migrated tuner.pkl;" in capsys.readouterr().out
    migrated_files = read_files(experiment)
    assert migrated_files == original_files | {
        "tuner.pkl": migrated_files["tuner.pkl"],
        f"{BACKUP_DIRECTORY}/tuner.pkl": original_files["tuner.pkl"],
    }
    main(["migrate", str(experiment)])
    assert "needs no migration" in capsys.readouterr().out
    assert read_files(experiment) == migrated_files


def test_searcher_embedded_in_snapshot_is_restored_from_state_file(experiment):
    # Tune embeds the stopper in this form, along with any searcher that it refers to.
    embedded = {"_type": "CLOUDPICKLE_FALLBACK", "value": (experiment / "tuner.pkl").read_bytes()}
    [snapshot] = experiment.glob("experiment_state-*.json")
    snapshot.write_text(json.dumps(embedded, default=bytes.hex))
    assert snapshot.name in migrate_experiment(str(experiment))
    content = bytes.fromhex(json.loads(snapshot.read_text())["value"])
    search = pickle.loads(content)["_tune_config"].search_alg
    assert len(search.study.history) == len(load_saved_study(experiment).history) > 0


@pytest.mark.parametrize(
    ("pattern", "modify", "message"),
    [
        ("searcher-state-*", None, "no searcher-state-"),
        ("tuner.pkl", lambda content: content[:-500], "Cannot migrate"),
        ("tuner.pkl", lambda content: content.replace(b"\x04math", b"\x04gone"), "PYTHONPATH"),
    ],
    ids=["missing state file", "truncated pickle", "missing user module"],
)
def test_failed_migration_changes_nothing(experiment, capsys, pattern, modify, message):
    [path] = experiment.glob(pattern)
    if modify is None:
        path.unlink()
    else:
        path.write_bytes(modify(path.read_bytes()))
    original_files = read_files(experiment)
    with pytest.raises(SystemExit, match="1"):
        main(["migrate", str(experiment)])
    assert message in capsys.readouterr().err
    assert read_files(experiment) == original_files


@pytest.mark.parametrize("name", [".", "missing"])
def test_migration_rejects_other_directories(tmp_path, name):
    with pytest.raises(FileNotFoundError, match="not a Tune experiment directory"):
        migrate_experiment(str(tmp_path / name))
