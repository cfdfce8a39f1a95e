"""Three epochs on two ranks, each with an evaluation and a checkpoint."""

import lightning
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        self.layer(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3)
trainer.fit(Model(), DataLoader(torch.ones(200, 4), 5), DataLoader(torch.ones(40, 4), 10))
