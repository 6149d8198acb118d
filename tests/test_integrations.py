"""Run each integration example with a few trials, on a real Ray."""

import runpy
from pathlib import Path

import pytest
from transformers import BertConfig, BertModel, BertTokenizer

from kendo_tune import KendoSearch, best_result

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples/integrations"
pytestmark = [pytest.mark.usefixtures("local_ray"), pytest.mark.filterwarnings("ignore")]


def run_example(name, trial_count, *arguments):
    """Return the example's results, after checking that the searcher recorded every trial."""
    # Workers cannot import the module `example`, so its functions are pickled by value.
    example = runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"), run_name="example")
    results = example["main"](trial_count, *arguments)
    search = KendoSearch.from_experiment(results)
    history = search.study.history
    assert (len(history), history.failed_mask.sum(), search.fallback_count) == (trial_count, 0, 0)
    return results


def assert_trials_resume(logs):
    """Some trial was resumed, and none repeated or skipped an epoch."""
    assert any((log["iterations_since_restore"] < log["training_iteration"]).any() for log in logs)
    for log in logs:
        assert log["epoch"].tolist() == log["training_iteration"].tolist()


def test_torch_with_checkpoints_and_asha(default_storage, capsys):
    best = best_result(run_example("torch_asha", 8))
    assert best.metrics["training_iteration"] == 9
    assert f"Loss of its checkpoint: {best.metrics['loss']:.4f}" in capsys.readouterr().out


def test_lightning(default_storage, capsys):
    results = run_example("with_lightning", 6)
    assert_trials_resume(results.trial_dataframes.values())
    best = best_result(results)
    assert f"Best config: {best.config}" in capsys.readouterr().out


def test_hugging_face(default_storage):
    results = run_example("hugging_face", 7)
    assert_trials_resume(results.trial_dataframes.values())
    best = best_result(results)
    assert best.metrics["objective"] == best.metrics["eval_loss"] < 0.75


def test_fine_tuning_resumes_trials_and_loads_the_best_checkpoint(tmp_path, capsys):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "awful", "dull", "great", "lovely"]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model_directory = str(tmp_path / "model")
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(model_directory)
    BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(model_directory)
    results = run_example("fine_tuning", 4, model_directory, tmp_path / "run")
    assert_trials_resume([result.metrics_dataframe for result in results])
    size = best_result(results, metric="eval_loss").metrics["size"]
    assert f"has {size} parameters" in capsys.readouterr().out


def test_ray_train_with_two_workers(default_storage):
    assert best_result(run_example("ray_train", 1)).metrics["workers"] == 2


def test_sklearn_with_a_conditional_space(default_storage):
    results = run_example("conditional_sklearn", 8)
    assert {trial.config["model"]["kind"] for trial in results.trials} == {"svm", "trees"}
    assert best_result(results).metrics["auc"] > 0.98
