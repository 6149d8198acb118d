import numpy as np
import pytest
from ray.tune.experiment import Trial

from benchmarks.report import sample_configs, write_asha_experiment
from benchmarks.synthetic_experiment import write_experiment
from kendo_tune import Report

SCRIPT = "<script>document.title='hacked'</script>"
IMAGE = '"><img src=x onerror=alert(1)>'
FORMULA = r"$\oops$ 学习率 {{7*7}}"


def train_model(config):
    if config["batch"] >= 256:
        raise RuntimeError(f"out of memory {SCRIPT}")
    loss = (
        (np.log10(config[FORMULA]) + 3) ** 2 + 3 * (1 - config["width"]) + (config[SCRIPT] == "b")
    )
    return [{IMAGE: loss + 1 / step, "ms": config["width"]} for step in (1, 2)]


@pytest.fixture(scope="session")
def experiment_path(tmp_path_factory):
    rng = np.random.default_rng(0)
    configs = [
        {
            FORMULA: 10 ** rng.uniform(-5, -1),
            "width": width,
            "batch": int(2 ** rng.integers(4, 9)),
            SCRIPT: str(rng.choice([IMAGE, "b"])),
            "unused": rng.random(),
            "constant": 1,
        }
        for width in rng.random(79)
    ]
    best = configs[0] | {FORMULA: 1e-3, "width": 1.0, "batch": 32, SCRIPT: IMAGE}
    return write_experiment(
        tmp_path_factory.mktemp("runs") / "my run", [*configs, best], train_model
    )


@pytest.fixture(scope="session")
def report(experiment_path):
    return Report(experiment_path, IMAGE, "min")


@pytest.fixture(scope="session")
def transformer_path(tmp_path_factory):
    """40 trials under ASHA. Trial 37 is paused and trial 39 is running."""

    def set_live_status(trial):
        trial.run_metadata.start_time = 1 + int(trial.trial_id[1:])
        trial.status = {"t00037": Trial.PAUSED, "t00039": Trial.RUNNING}.get(
            trial.trial_id, trial.status
        )

    configs = sample_configs(40, seed=2)
    for index in (37, 39):
        configs[index]["lr"] = 1e-4
    directory = tmp_path_factory.mktemp("runs") / "transformer"
    return write_asha_experiment(directory, configs, edit_trial=set_live_status)


@pytest.fixture(scope="session")
def transformer_report(transformer_path):
    return Report(transformer_path, "loss", "min")


@pytest.fixture(scope="session")
def two_objective_report(transformer_path):
    return Report(transformer_path, ["loss", "parameters"], ["min", "min"])
