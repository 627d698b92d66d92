"""Lightning, the Trainer and DeepSpeed on a device: healthy, and with a NaN that begins late."""

import importlib.util

import harness
import pytest

NET = """
import os, sys, torch
from torch import nn
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.calls = nn.Linear(8, 64), nn.Linear(64, 1), 0
    def forward(self, rows):
        self.calls += 1
        floor = -9 if sys.argv[1] == "broken" and self.calls >= 10 else 1
        hidden = (self.body(rows).tanh().square() + floor).sqrt()  # CAUSE
        return {"loss": self.head(hidden).float().square().mean()}
data = torch.randn(14 * 8, 64, 8)
"""
LOOPS = {
    "lightning": """
import lightning
class Wrapped(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def training_step(self, rows):
        return self.net(rows)["loss"]
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
where = dict(accelerator="cuda", devices=1, precision="bf16-mixed")
trainer = lightning.Trainer(max_epochs=1, gradient_clip_val=1, **where, **quiet)
trainer.fit(Wrapped(), torch.utils.data.DataLoader(data, 8))
""",
    "transformers": """
from transformers import Trainer, TrainingArguments
arguments = TrainingArguments("out", num_train_epochs=1, bf16=True, save_strategy="no", report_to=[])
arguments._n_gpu = 1
Trainer(Net(), arguments, train_dataset=[{"rows": rows} for rows in data]).train()
""",
    "deepspeed": """
import deepspeed
config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 3}, "zero_allow_untested_optimizer": True}
os.environ["LOCAL_RANK"] = os.environ["RANK"]
net = Net()
engine = deepspeed.initialize(model=net, optimizer=torch.optim.AdamW(net.parameters()), config=config)[0]
for rows in data.split(8):
    engine.backward(engine(rows.to(engine.device))["loss"])
    engine.step()
torch.distributed.destroy_process_group()
""",
}


@pytest.mark.parametrize("state", ["healthy", "broken"])
@pytest.mark.parametrize("package", LOOPS)
def test_framework(cuda, tmp_path, package, state):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    alone = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": harness.free_port()}
    ranks, env = (min(cuda.gpus, 2), alone | {"DS_ACCELERATOR": "cuda"}) if package == "deepspeed" else (1, {})
    run = cuda.record(tmp_path, NET + LOOPS[package], state, ranks=ranks, env=env, lags=True)
    if state == "healthy":
        run.assert_healthy()
    else:
        assert run.assert_blames("non-finite", "forward-op")["step"] == 10
