"""KendoLogger's console messages, through its hook and without Ray."""

from types import SimpleNamespace

import pytest
from ray import tune
from ray.tune.experiment import Trial

from kendo_tune import KendoLogger
from kendo_tune.ray_adapter.internals import TuneContext
from kendo_tune.trials.end_reason import EndReason
from tests.searcher_helpers import make_searcher


@pytest.fixture
def run(request, tmp_path, monkeypatch, capsys):
    """An object whose `add_trial` simulates a trial and whose `log_progress` returns lines."""
    search = make_searcher(**getattr(request, "param", {}))
    callback, trials = KendoLogger(interval=0), []
    controller = SimpleNamespace(
        search_alg=SimpleNamespace(searcher=search), is_finished=lambda: True
    )
    monkeypatch.setattr("kendo_tune.callback.get_tune_context", lambda: TuneContext(controller))
    monkeypatch.setattr("kendo_tune.callback.get_staging_directory", lambda trial: tmp_path)

    def add_trial(losses, status, reason=None):
        trial_id = f"t{len(trials)}"
        trials.append(
            SimpleNamespace(trial_id=trial_id, config=search.suggest(trial_id), status=status)
        )
        for step, loss in enumerate(losses, 1):
            search.study.report(trial_id, {"loss": loss, "training_iteration": step})
        if reason:
            search.study.tell(trial_id, reason)
        return trials[-1]

    def log_progress():
        callback.on_step_end(0, trials)
        return capsys.readouterr().out.splitlines()

    return SimpleNamespace(add_trial=add_trial, log_progress=log_progress)


def test_best_config_and_trial_counts_precede_the_kernels(run):
    finished = [run.add_trial([3, 2 + i / 10], Trial.TERMINATED, EndReason.MAX_T) for i in range(8)]
    run.add_trial([1.0], Trial.TERMINATED, EndReason.PRUNED)
    run.add_trial([3e6], Trial.TERMINATED, EndReason.PRUNED)
    run.add_trial([], Trial.ERROR, EndReason.CRASHED)
    for status in (Trial.RUNNING, Trial.PAUSED, Trial.PAUSED):
        run.add_trial([3], status)
    heading, config, gain, models = run.log_progress()
    counts = "1 running, 2 paused, 1 stopped, 2 failed, 8 finished"
    assert heading == f"KENDO after 11 trials | best: loss 2 | {counts}"
    assert config == f"  best config (trial t0, loss 2): {finished[0].config}"
    assert gain.startswith("  expected gain") and models.startswith("  weights of loss: ")
    assert run.log_progress() == []


def test_leading_trial_is_printed_before_any_trial_ends(run):
    run.add_trial([3], Trial.PAUSED)
    leader = run.add_trial([3, 2], Trial.RUNNING)
    assert run.log_progress()[:2] == [
        "KENDO after 0 trials | 1 running, 1 paused, 0 stopped, 0 failed, 0 finished",
        f"  best config so far, not fully trained (trial t1, loss 2): {leader.config}",
    ]


FIDELITY_ARGUMENTS = {
    "space": {"width": tune.choice([8, 64]), "x": tune.uniform(0, 1)},
    "points_to_evaluate": [{"width": 8}, {"width": 64}],
    "fidelity": "width",
}


@pytest.mark.parametrize("run", [FIDELITY_ARGUMENTS], indirect=True)
def test_proxy_is_never_printed_as_the_best(run):
    run.add_trial([1], Trial.TERMINATED, EndReason.COMPLETED)
    heading, config, *_ = run.log_progress()
    assert "best" not in heading and "below the upper bound of width (trial t0" in config
    run.add_trial([2], Trial.TERMINATED, EndReason.COMPLETED)
    heading, config, *_ = run.log_progress()
    assert "best: loss 2 " in heading and config.startswith("  best config (trial t1, loss 2)")
