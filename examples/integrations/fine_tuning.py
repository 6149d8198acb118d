"""Fine-tune a pretrained model for loss and size: `python examples/integrations/fine_tuning.py`.

Run it again after an interruption, and it resumes.
"""

import argparse
import random
import tempfile
from pathlib import Path

from ray import tune
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from kendo_tune import KendoScheduler, KendoSearch, best_result, pareto_front

EPOCHS = 4
ADJECTIVES = (["awful", "boring", "dull", "weak"], ["great", "lovely", "superb", "fun"])


class ReportToTune(TrainerCallback):
    """Reports each checkpoint with its evaluation. Saving and evaluating must share a schedule."""

    def on_evaluate(self, args, state, control, metrics, model, **kwargs):
        # KendoScheduler verifies with the step counter that a resumed trial has not restarted.
        self.metrics = metrics | {"step": state.global_step, "size": model.num_parameters()}

    def on_save(self, args, state, control, **kwargs):
        directory = f"{args.output_dir}/checkpoint-{state.global_step}"
        tune.report(self.metrics, checkpoint=tune.Checkpoint.from_directory(directory))


def make_dataset(tokenizer, seed):
    rng = random.Random(seed)
    labels = rng.choices([0, 1], k=64)
    texts = [f"the {rng.choice(['film', 'book'])} was {rng.choice(ADJECTIVES[y])}" for y in labels]
    return [{**tokenizer(text), "labels": y} for text, y in zip(texts, labels, strict=True)]


def train(config):
    tokenizer = AutoTokenizer.from_pretrained(config["model"])
    model = AutoModelForSequenceClassification.from_pretrained(
        config["model"], num_hidden_layers=config["layers"]
    )
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = TrainingArguments(
            output_directory,
            learning_rate=config["lr"],
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=16,
            eval_strategy="epoch",
            save_strategy="epoch",
            save_total_limit=1,
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(
            model,
            arguments,
            train_dataset=make_dataset(tokenizer, seed=0),
            eval_dataset=make_dataset(tokenizer, seed=1),
            processing_class=tokenizer,
            callbacks=[ReportToTune()],
        )
        if checkpoint := tune.get_checkpoint():
            with checkpoint.as_directory() as directory:
                trainer.train(resume_from_checkpoint=directory)
        else:
            trainer.train()


def main(trial_count, model_name, directory):
    space = {"model": model_name, "lr": tune.loguniform(1e-5, 1e-2), "layers": tune.randint(1, 4)}
    if tune.Tuner.can_restore(directory):
        tuner = tune.Tuner.restore(str(directory), train, param_space=space)
    else:
        search = KendoSearch(metric=["eval_loss", "size"], mode=["min", "min"], prior={"lr": 2e-4})
        tuner = tune.Tuner(
            train,
            param_space=space,
            tune_config=tune.TuneConfig(
                search_alg=search,
                scheduler=KendoScheduler(max_t=EPOCHS, keep_checkpoints=1),
                num_samples=trial_count,
                max_concurrent_trials=1,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(directory.name, str(directory.parent), verbose=0),
        )
    results = tuner.fit()
    print(pareto_front(results).drop(columns=["config/model", "checkpoint"]))
    with best_result(results, metric="eval_loss").checkpoint.as_directory() as best_directory:
        model = AutoModelForSequenceClassification.from_pretrained(best_directory)
    print("The model with the lowest loss has", model.num_parameters(), "parameters.")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--directory", type=Path, default=Path("~/ray_results/fine_tuning"))
    options = parser.parse_args()
    main(options.trials, options.model, options.directory.expanduser().absolute())
