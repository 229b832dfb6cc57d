"""Lightning's Trainer, which runs a whole step inside DDP's forward pass, with DDP's reduction off."""

import os

import lightning
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

import ccld_dcp as dcp
from support.trainer.dcp_models import gradient_error, plain_backward, samples, seeded, train

DATASET = samples([9, 3, 5, 7, 8, 2])


class Module(lightning.LightningModule):
    def __init__(self, wrapper_prepared):
        super().__init__()
        self.model, self.automatic_optimization = seeded(masks=[{}]), False
        self.wrapper_prepared, self.errors = wrapper_prepared, []

    def forward(self, **inputs):
        return self.model(**inputs)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        run = dcp.prepare(self.trainer.strategy.model if self.wrapper_prepared else self.model)
        return ({"step": step} for step in run.steps(DATASET, tokens_per_step=20))

    def training_step(self, batch):
        train(self.model, batch["step"])
        reference = seeded(masks=[{}])
        reference.load_state_dict(self.model.state_dict())
        plain_backward(reference, DATASET, batch["step"].sample_ids)
        self.errors.append(gradient_error(self.model, reference))
        self.optimizers().step()
        self.optimizers().zero_grad()


def errors():
    os.environ |= {"LOCAL_RANK": os.environ["RANK"], "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
    modules = [Module(wrapper_prepared) for wrapper_prepared in (True, False)]
    for module in modules:
        options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 1, "barebones": True}
        lightning.Trainer(plugins=[TorchElasticEnvironment()], **options).fit(module)
    return [module.errors for module in modules]
