"""DeepSpeed's ZeRO stages and torch's pipelines, judged by the program's own parameters."""

import pytest
from harness import assert_step_and_edit, gradblame
from recordings import replay

pytestmark = pytest.mark.recorded

ZERO = """
import sys, time, deepspeed, torch, torch.distributed as dist
from datetime import timedelta
from torch import nn
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
stage, fault = int(sys.argv[1]), sys.argv[2]
deepspeed.init_distributed("gloo", timeout=timedelta(seconds=20))
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side, self.head = nn.Linear(4, 4), nn.Linear(4, 6), nn.Linear(4, 1)
    def forward(self, x):
        hidden = self.main(x)
        if (fault, dist.get_rank(), step) != ("skip", 1, 2):  # skip
            side = self.side(x)[:, :4]
            hidden = hidden + (side.detach() if fault == "detach" else side)  # detach
        return self.head(hidden.sqrt() if fault == "root" and step >= 2 else hidden)  # root
model = Net()
groups = [{"params": [*model.main.parameters(), *model.head.parameters()]}, {"params": model.side.parameters()}]
optimizer = torch.optim.Adam(groups[:1] if fault == "forgotten" else groups)  # forgotten
config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2, "gradient_clipping": 1.0,
          "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000,
                                "stage3_prefetch_bucket_size": 0, "stage3_param_persistence_threshold": 0}}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for step in range(8):
    engine.backward(engine(torch.randn(4, 4)).square().mean())
    engine.step()
dist.destroy_process_group()
time.sleep(0.5)
"""
SIDE = ["side.bias", "side.weight"]


@pytest.mark.parametrize("stage", "123", ids="zero{}".format)
def test_healthy_zero(tmp_path, stage):
    run = replay(tmp_path, ZERO, stage, "none", ranks=2)
    run.assert_silent()
    assert [rank["steps"] for rank in run.report()["ranks"]] == [4, 4]
    told = " ".join(gradblame("why", "*", folder=tmp_path).stdout.split())
    assert "(6 parameter tensors) Each of 4 backward passes on 2 ranks entered the step once, with weight" in told


@pytest.mark.parametrize(
    ("stage", "fault", "kind", "cause"),
    [
        ("1", "detach", "unused-parameter", "detach"),
        ("3", "detach", "unused-parameter", "detach"),
        ("2", "forgotten", "optimizer-mismatch", "not-in-optimizer"),
        ("3", "skip", "rank-divergence", "branch"),
        ("2", "root", "non-finite", "forward-op"),
    ],
)
def test_fault_under_zero(tmp_path, stage, fault, kind, cause):
    run = replay(tmp_path, ZERO, stage, fault, ranks=2, options=["--kill-on-hang"])
    finding = run.assert_blames(kind, cause, marker=fault)
    assert fault == "root" or sorted(finding["parameters"]) == SIDE
    edit = ("unsafe", 'hidden = hidden + (side if fault == "detach" else side)') if fault == "detach" else None
    assert_step_and_edit(finding, 2 if fault in ("skip", "root") else None, edit)


@pytest.mark.parametrize("stage", "23", ids="two-steps-of-zero{}".format)
def test_steps_are_the_engines_and_not_those_of_each_group(tmp_path, stage):
    run = replay(tmp_path, ZERO, stage, "detach", ranks=2, options=["--steps", "2"])
    assert [rank["steps"] for rank in run.report()["ranks"]] == [2, 2]
    run.assert_blames("unused-parameter", "detach", marker="detach")


@pytest.mark.parametrize("stage", "23", ids="weights-of-zero{}".format)
def test_an_engines_weights_are_seen_to_move_or_not(tmp_path, stage):
    source = ZERO.replace("else groups)", "else groups, lr=float(fault))").replace("range(8)", "range(16)")
    run = replay(tmp_path, source, stage, "1e-30", ranks=2)
    run.assert_blames("no-update", "rounded-away", marker="forgotten")


THROUGH_A_FRAMEWORK = """
import sys, time, deepspeed, torch, torch.distributed as dist
from torch import nn
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
stage, fault, way = int(sys.argv[1]), sys.argv[2], sys.argv[3]
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
    def forward(self, x):
        side = self.side(x)
        side = side.detach() if fault == "detach" else side  # CAUSE
        return {"loss": self.head(self.main(x) + side).square().mean()}
config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 1, "gradient_clipping": 1.0,
          "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}}
model, rows = Net(), [{"x": torch.randn(4)} for _ in range(32)]
if way == "trainer":
    from transformers import Trainer, TrainingArguments
    arguments = TrainingArguments("out", per_device_train_batch_size=4, max_steps=4, save_strategy="no",
                                  deepspeed=config, report_to=[], optim="adamw_torch")
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
else:
    from accelerate import Accelerator, DeepSpeedPlugin
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config))
    optimizer, loader = torch.optim.Adam(model.parameters()), torch.utils.data.DataLoader(rows, 4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    assert isinstance(model, deepspeed.DeepSpeedEngine)
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
time.sleep(0.5)
"""


@pytest.mark.parametrize(("stage", "way"), [("2", "accelerate"), ("3", "trainer")])
@pytest.mark.parametrize("fault", ["none", "detach"])
def test_zero_through_a_framework(tmp_path, stage, way, fault):
    run = replay(tmp_path, THROUGH_A_FRAMEWORK, stage, fault, way, ranks=2)
    if fault == "none":
        run.assert_silent()
    else:
        finding = run.assert_blames("unused-parameter", "detach")
        assert sorted(finding["parameters"]) == SIDE
        assert_step_and_edit(finding, None, ("unsafe", 'side = side if fault == "detach" else side'))


PIPELINE = """
import sys, time, torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
dist.init_process_group("gloo")
rank, schedule, cut_on = dist.get_rank(), getattr(pipelining, sys.argv[1]), int(sys.argv[2])
class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({f"before{rank}": nn.Linear(4, 4), f"after{rank}": nn.Linear(4, 4)})
    def forward(self, x):
        x = self.parts[f"before{rank}"](x)
        if rank == cut_on:
            x = x.detach()  # CAUSE
        return self.parts[f"after{rank}"](x)
model = Stage()
run = schedule(pipelining.PipelineStage(model, rank, 3, torch.device("cpu")), n_microbatches=3, loss_fn=F.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    optimizer.zero_grad()
    run.step(*[torch.randn(6, 4)][: rank == 0], target=torch.randn(6, 4) if rank == 2 else None)
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
time.sleep(0.3)
"""


@pytest.mark.parametrize(("schedule", "cut_on"), [("ScheduleGPipe", 0), ("Schedule1F1B", 2), ("ScheduleGPipe", 1)])
def test_a_cut_explains_the_stages_before_it(tmp_path, schedule, cut_on):
    finding = replay(tmp_path, PIPELINE, schedule, str(cut_on), ranks=3).assert_blames("unused-parameter", "detach")
    layers = [f"{side}{rank}" for rank in range(cut_on + 1) for side in ("before", "after")][:-1]
    assert set(finding["parameters"]) == {f"parts.{layer}.{name}" for layer in layers for name in ("weight", "bias")}
    assert finding["cause"]["ranks"] == [cut_on]
    assert_step_and_edit(finding, None, ("unsafe", "pass"))


def test_healthy_pipeline(tmp_path):
    replay(tmp_path, PIPELINE, "Schedule1F1B", "9", ranks=3).assert_silent()
