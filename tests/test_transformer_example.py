"""The training code of examples/transformer.py, and the benchmark task that wraps it."""

import math

import pytest

from benchmarks.arena.transformer import make_transformer_task
from examples.transformer import EPOCHS, STEPS_PER_EPOCH, VOCABULARY_SIZE, Trainer, load_tokens

CONFIG = {
    "lr": 0.01,
    "weight_decay": 0.01,
    "warmup_fraction": 0.1,
    "beta1": 0.9,
    "beta2": 0.99,
    "init_std": 0.05,
}


def test_resumed_training_matches_the_uninterrupted_benchmark_task(device, tmp_path):
    tokens = load_tokens().to(device)
    trainer, resumed = Trainer(CONFIG, tokens), Trainer(CONFIG, tokens)
    first_loss = trainer.train_epoch()
    trainer.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    expected = (
        make_transformer_task("transformer", str(device)).start_training(CONFIG).evaluate(2)["loss"]
    )
    assert resumed.train_epoch() == pytest.approx(expected, abs=1e-4)
    assert expected < first_loss < math.log(VOCABULARY_SIZE)


@pytest.mark.parametrize(("warmup_fraction", "peak_step"), [(0.0, 0), (0.2, 54)])
def test_learning_rate_peaks_after_warmup_and_decays_to_zero(warmup_fraction, peak_step):
    trainer = Trainer(CONFIG | {"warmup_fraction": warmup_fraction}, load_tokens())
    rates = [trainer.compute_learning_rate(step) for step in range(EPOCHS * STEPS_PER_EPOCH)]
    assert rates.index(max(rates)) == peak_step
    assert (max(rates), rates[-1]) == pytest.approx((CONFIG["lr"], 0), abs=1e-6)
