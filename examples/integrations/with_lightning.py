"""Lightning, reporting through Ray's callback: `python examples/integrations/with_lightning.py`."""

import argparse

import lightning
import torch
from ray import tune
from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from kendo_tune import KendoScheduler, KendoSearch, best_result

EPOCHS = 4


class Regressor(lightning.LightningModule):
    def __init__(self, lr, width):
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 1))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        # Log every objective in this hook: the callback omits metrics that are not logged yet.
        self.log("val_loss", self.training_step(batch))
        # KendoScheduler verifies with this counter that a resumed trial has not restarted.
        self.log("epoch", float(self.current_epoch + 1))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def train(config):
    x = torch.randn(768, 8, generator=torch.Generator().manual_seed(0))
    splits = zip(x.split(512), (x[:, :1] * x[:, 1:2]).tanh().split(512), strict=True)
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        devices=1,
        callbacks=[TuneReportCheckpointCallback(["val_loss", "epoch"], filename="model.ckpt")],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loaders = [DataLoader(TensorDataset(*split), 64) for split in splits]
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as directory:
            trainer.fit(Regressor(**config), *loaders, ckpt_path=f"{directory}/model.ckpt")
    else:
        trainer.fit(Regressor(**config), *loaders)


def main(trial_count):
    results = tune.run(
        train,
        config={"lr": tune.loguniform(1e-4, 1e-1), "width": tune.lograndint(8, 256)},
        metric="val_loss",
        mode="min",
        search_alg=KendoSearch(),
        scheduler=KendoScheduler(max_t=EPOCHS),
        num_samples=trial_count,
        max_concurrent_trials=1,
        reuse_actors=True,
        verbose=0,
    )
    with best_result(results).checkpoint.as_directory() as directory:
        model = Regressor.load_from_checkpoint(f"{directory}/model.ckpt")
    print("Best config:", dict(model.hparams))
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    main(parser.parse_args().trials)
