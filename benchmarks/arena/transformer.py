"""A task that trains the model of examples/transformer.py, one epoch per report."""

from __future__ import annotations

from benchmarks.arena.task import Config, Result, Task, Training
from examples.transformer import EPOCHS, SPACE, Trainer, load_tokens

FIXED_CONFIGS = {"transformer": {}, "small-transformer": {"width": 32, "batch_size": 8}}


def make_transformer_task(name: str, device: str) -> Task:
    tokens = load_tokens().to(device)

    def start_training(config: Config) -> Training:
        trainer = Trainer(config | FIXED_CONFIGS[name], tokens)
        losses: list[float] = []

        def evaluate(epoch: int) -> Result:
            while len(losses) < epoch:
                losses.append(trainer.train_epoch())
            return {"loss": losses[epoch - 1]}

        return Training(EPOCHS, evaluate)

    return Task(SPACE, {"loss": "min"}, start_training, EPOCHS, EPOCHS)
