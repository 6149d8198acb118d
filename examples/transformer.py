"""Tune a character-level transformer, pausing and resuming trials by their learning curves."""

import argparse
import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import ray
import torch
from ray import tune
from torch import nn

from kendo_tune import KendoScheduler, KendoSearch, best_result

SPACE = {
    "lr": tune.loguniform(1e-5, 3e-1),
    "weight_decay": tune.loguniform(1e-4, 1.0),
    "warmup_fraction": tune.uniform(0.0, 0.5),
    "beta1": tune.uniform(0.5, 0.98),
    "beta2": tune.uniform(0.8, 0.999),
    "init_std": tune.loguniform(2e-3, 0.5),
}
EPOCHS, STEPS_PER_EPOCH = 27, 10  # An epoch is the interval between two reports.
BATCH_SIZE, VALIDATION_SIZE = 32, 128  # in sequences
VOCABULARY_SIZE, CONTEXT_LENGTH, WIDTH, HEAD_COUNT, LAYER_COUNT = 128, 32, 64, 4, 2


def load_tokens():
    """Return the ASCII codes of Python's language reference, which the standard library holds."""
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    text = "\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    return torch.tensor(list(text.encode("ascii", "ignore")))


class Transformer(nn.Module):
    def __init__(self, init_std, width):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, width)
        self.positions = nn.Parameter(torch.empty(CONTEXT_LENGTH, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, HEAD_COUNT, 2 * width, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(LAYER_COUNT)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY_SIZE))
        self.register_buffer("mask", torch.full((CONTEXT_LENGTH,) * 2, -math.inf).triu(1))
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=init_std)

    def forward(self, sequences):
        """Return the mean cross-entropy of each next token in `(n, CONTEXT_LENGTH + 1)` tokens."""
        hidden = self.embedding(sequences[:, :-1]) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        logits = self.head(hidden)
        return nn.functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten())


class Trainer:
    """The training of one config: AdamW with linear warm-up and cosine decay."""

    def __init__(self, config, tokens):
        self.config, self.epoch = config, 0
        split_index = int(0.9 * len(tokens))
        self.train_sequences = tokens[:split_index].unfold(0, CONTEXT_LENGTH + 1, 1)
        stride = (len(tokens) - split_index) // VALIDATION_SIZE
        self.validation_sequences = tokens[split_index:].unfold(0, CONTEXT_LENGTH + 1, stride)
        torch.manual_seed(0)
        with tokens.device:
            self.model = Transformer(config["init_std"], config.get("width", WIDTH))
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(),
            betas=(config["beta1"], config["beta2"]),
            weight_decay=config["weight_decay"],
            fused=True,
        )

    def compute_learning_rate(self, step):
        progress = (step + 0.5) / (EPOCHS * STEPS_PER_EPOCH)
        peak, warmup = self.config["lr"], self.config["warmup_fraction"]
        if progress < warmup:
            return peak * progress / warmup
        return peak * (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2

    def train_epoch(self):
        """Train for one epoch, and return the validation loss in nats per character."""
        torch.manual_seed(self.epoch)  # A resumed trial draws the same batches.
        shape = STEPS_PER_EPOCH, self.config.get("batch_size", BATCH_SIZE)
        device = self.train_sequences.device
        indices = torch.randint(len(self.train_sequences), shape, device=device)
        for step, batch in enumerate(self.train_sequences[indices], self.epoch * STEPS_PER_EPOCH):
            self.optimizer.param_groups[0]["lr"] = self.compute_learning_rate(step)
            self.optimizer.zero_grad()
            self.model(batch).backward()
            self.optimizer.step()
        self.epoch += 1
        with torch.no_grad():
            return self.model(self.validation_sequences).item()

    def save_checkpoint(self, directory):
        state = self.epoch, self.model.state_dict(), self.optimizer.state_dict()
        torch.save(state, Path(directory) / "state.pt")

    def load_checkpoint(self, directory):
        self.epoch, model_state, optimizer_state = torch.load(Path(directory) / "state.pt", "cpu")
        self.model.load_state_dict(model_state)
        self.optimizer.load_state_dict(optimizer_state)


def train(config, tokens):
    trainer = Trainer(config, tokens.to("cuda" if torch.cuda.is_available() else "cpu"))
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as directory:
            trainer.load_checkpoint(directory)
    while trainer.epoch < EPOCHS:
        loss = trainer.train_epoch()
        with tempfile.TemporaryDirectory() as directory:
            trainer.save_checkpoint(directory)
            tune.report({"loss": loss}, checkpoint=tune.Checkpoint.from_directory(directory))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30)
    default_gpus = 0.25 if torch.cuda.is_available() else 0
    parser.add_argument("--gpus", type=float, default=default_gpus, help="GPUs per trial")
    parser.add_argument("--storage", help="an absolute path or a URI; by default ~/ray_results")
    args = parser.parse_args()

    ray.init(log_to_driver=False)  # Workers that Ray terminates at exit may print tracebacks.
    trainable = tune.with_parameters(train, tokens=load_tokens())
    results = tune.Tuner(
        tune.with_resources(trainable, {"CPU": 1, "GPU": args.gpus}),
        param_space=SPACE,
        tune_config=tune.TuneConfig(
            search_alg=KendoSearch(metric="loss", mode="min", seed=0),
            scheduler=KendoScheduler(max_t=EPOCHS),
            num_samples=args.trials,
            reuse_actors=True,  # An epoch is much shorter than the start-up of a worker.
        ),
        run_config=tune.RunConfig(storage_path=args.storage, verbose=0),
    ).fit()

    epoch_count = sum(result.metrics.get("training_iteration", 0) for result in results)
    print(f"Trained {epoch_count} of {EPOCHS * len(results)} epochs.")
    best = best_result(results)
    print(f"Best loss {best.metrics['loss']:.3f} nats per character")
    print("Best config:", best.config)
    print("Checkpoint:", best.checkpoint.path)


if __name__ == "__main__":
    main()
