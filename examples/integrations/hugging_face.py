"""Hugging Face's Trainer.hyperparameter_search: `python examples/integrations/hugging_face.py`."""

import argparse
import tempfile

import torch
from ray import tune
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from kendo_tune import KendoScheduler, KendoSearch, best_result

EPOCHS = 4


def model_init():
    """Build a small model that needs no download; real code would call `from_pretrained`."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    return BertForSequenceClassification(BertConfig(vocab_size=16, num_hidden_layers=1, **sizes))


def define_space(_):
    """Return the search space, whose keys are fields of TrainingArguments."""
    return {"learning_rate": tune.loguniform(1e-5, 1e-1), "weight_decay": tune.uniform(0, 0.3)}


def main(trial_count):
    tokens = torch.randint(16, (192, 8), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row.tolist(), "labels": int(0 in row)} for row in tokens]
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = TrainingArguments(
            output_directory,
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=16,
            # A report has a checkpoint, and so allows a pause, only if these two coincide.
            eval_strategy="epoch",
            save_strategy="epoch",
            save_total_limit=1,
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(
            args=arguments, model_init=model_init, train_dataset=rows[:128], eval_dataset=rows[128:]
        )
        run = trainer.hyperparameter_search(
            define_space,
            backend="ray",
            n_trials=trial_count,
            direction="minimize",
            # The Trainer names its metric "objective" and does not pass the mode to Tune.
            search_alg=KendoSearch(metric="objective", mode="min"),
            scheduler=KendoScheduler(max_t=EPOCHS),
            max_concurrent_trials=1,
            reuse_actors=True,
            verbose=0,
        )
    print("Best config:", best_result(run.run_summary).config)
    return run.run_summary


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=15)
    main(parser.parse_args().trials)
