"""An autoencoder on two ranks of Lightning. Its penalty passes through item(), and so has no effect."""

import lightning
import torch
from torch import nn


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(8, 4), nn.Linear(4, 8)

    def training_step(self, batch):
        code = self.encoder(batch)
        penalty = code.abs().mean().item()
        self.log("penalty", penalty)
        return nn.functional.mse_loss(self.decoder(code), batch) + 0.1 * penalty

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=100, logger=False)
trainer.fit(Autoencoder(), torch.utils.data.DataLoader(torch.randn(256, 8), batch_size=8))
