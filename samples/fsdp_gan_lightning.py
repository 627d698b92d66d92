"""A Lightning GAN under FSDP keeps its loss on self in training_step, and runs backward in a later hook.

    gradblame run -- torchrun --nproc-per-node 2 samples/fsdp_gan_lightning.py [--fixed]

With --fixed it returns that loss too, and then checks its weights against those of unsharded training.
"""

import sys

import lightning
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.functional import softplus

BATCHES = torch.randn(4, 5, 6, generator=torch.Generator().manual_seed(1))


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.discriminator = nn.Linear(6, 1)
        self.generator = nn.Linear(6, 6)

    def loss_of(self, player, real):
        fake = self.generator(real.flip(0))
        if player == 1:
            return softplus(-self.discriminator(fake)).mean()
        return (softplus(self.discriminator(fake.detach())) + softplus(-self.discriminator(real))).mean()

    def training_step(self, real, index):
        self.loss = self.loss_of(index % 2, real).clone()
        return self.loss if "--fixed" in sys.argv else None

    def on_train_batch_end(self, outputs, real, index):
        optimizer = self.optimizers()[index % 2]
        optimizer.zero_grad()
        with optimizer.toggle_model():
            self.manual_backward(self.loss)
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(player.parameters(), lr=0.1) for player in (self.discriminator, self.generator)]


class FsdpOnCpu(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, use_orig_params=True, device_id=torch.device("cpu"))


def train_unsharded():
    gan = Gan()
    optimizers = gan.configure_optimizers()
    for index, real in enumerate(BATCHES):
        gan.zero_grad()
        gan.loss_of(index % 2, real).backward()
        optimizers[index % 2].step()
    return gan


sharded = Gan()
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy=FsdpOnCpu(), max_epochs=1, barebones=True, use_distributed_sampler=False
)
trainer.fit(sharded, torch.utils.data.DataLoader(BATCHES, batch_size=None))
expected = train_unsharded()
with FullyShardedDataParallel.summon_full_params(trainer.strategy.model):
    torch.testing.assert_close(dict(sharded.named_parameters()), dict(expected.named_parameters()))
print("Both players were trained, and their weights match unsharded training.")
