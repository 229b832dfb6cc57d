"""Lightning, which starts the other ranks itself. It validates and saves, and rank 0 logs for 4% of each step.

Faults: a replica skips one optimizer step, or logs a metric that the others do not.
"""

import lightning
import torch
from torch.utils.data import DataLoader

from support.frameworks import script

STEPS_IN_EPOCH, BATCH = 40, 8


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = script.network()

    def loss(self, samples):
        script.compute()
        return torch.nn.functional.mse_loss(self.network(samples), samples)

    def on_train_start(self):
        script.began()

    def training_step(self, samples):
        loss = self.loss(samples)
        self.log("loss", loss, sync_dist=True)
        if script.strikes("extra_metric", self.global_rank, self.global_step):
            self.log("rare_class_loss", loss, sync_dist=True)
        return loss

    def on_train_batch_end(self, *_):
        if self.trainer.is_global_zero:
            script.compute(0.04)

    def optimizer_step(self, epoch, index, optimizer, closure):
        if script.strikes("skips_step", self.global_rank, epoch * STEPS_IN_EPOCH + index):
            closure()  # the forward and backward passes
        else:
            optimizer.step(closure=closure)

    def validation_step(self, samples):
        self.log("validation_loss", self.loss(samples), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
samples = torch.randn(STEPS_IN_EPOCH * BATCH * script.RANKS, script.WIDTH)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=script.RANKS,
    strategy="ddp",
    max_steps=script.STEPS,
    limit_val_batches=4,
    logger=lightning.pytorch.loggers.CSVLogger(script.FOLDER),
    log_every_n_steps=10,
    enable_progress_bar=False,
    enable_model_summary=False,
)
model = Autoencoder()
trainer.fit(model, DataLoader(samples, BATCH), DataLoader(samples, BATCH))
script.leave_digest(trainer.global_rank, model.parameters())
