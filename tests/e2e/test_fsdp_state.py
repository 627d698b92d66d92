"""FSDP's own failures, loud and silent, and sharded training that is sound."""

import pytest
from distributed import program
from harness import assert_step_and_edit, execute, launcher
from sharding import WAYS, record_sharded, replay_sharded

NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block, self.head = nn.Linear(4, 4), mlp(), nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.block(self.embed(x)))

def train(model, loss_of, optimizer=None):
    optimizer = optimizer or sgd(model)
    impatient()
    for step in range(3):
        loss_of(model, step).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

def plainly(model, step):
    return model(batch())
"""

FAULTS = {
    "result_in_an_opaque_object": ("fsdp1", "fsdp-state", "output-hidden", 1, """
        class Result:
            pass

        class Boxed(Net):
            def forward(self, x):
                result = Result()
                result.logits = self.head(self.block(self.embed(x)))  # CAUSE
                return result

        net = Boxed()
        train(shard(net, net.block), lambda model, step: model(batch()).logits)
    """),
    "auxiliary_loss_kept_in_a_unit": ("fsdp2", "fsdp-state", "output-hidden", 1, """
        class Routed(nn.Module):
            def __init__(self):
                super().__init__()
                self.expert, self.gate = nn.Linear(4, 4), nn.Linear(4, 4)

            def forward(self, x):
                result = self.expert(x)
                self.balance = self.gate(result).square().mean()  # CAUSE
                return result

        net, routed = Net(), Routed()
        net.block = routed
        train(shard(net, routed), lambda model, step: model(batch()) + routed.balance)
    """),
    "other_method_called": ("fsdp2 fsdp1_original", "fsdp-state", "wrapper-bypassed", 4, """
        class Generating(Net):
            def generate(self, x):
                return self.head(self.block(self.embed(x)))

        net = Generating()
        model = shard(net, net.block)
        train(model, plainly)
        with torch.no_grad():
            model.generate(batch())  # CAUSE
    """),
    "forward_called_past_the_hooks": ("fsdp2", "fsdp-state", "wrapper-bypassed", 1, """
        class Direct(Net):
            def forward(self, x):
                return self.head(self.block.forward(self.embed(x)))  # CAUSE

        net = Direct()
        train(shard(net, net.block), plainly)
    """),
    "inner_unit_called_first": ("fsdp1 fsdp2", "fsdp-state", "wrapper-bypassed", None, """
        net = Net()
        model = shard(net, net.block)
        features = net.block(batch())  # CAUSE
        train(model, plainly)
    """),
    "weight_of_another_unit_read": ("fsdp1_original fsdp1 fsdp2", "fsdp-state", "used-outside-forward", 1, """
        class Tied(Net):
            def forward(self, x):
                hidden = self.head(self.block(self.embed(x)))
                return nn.functional.linear(hidden, self.embed.weight.t())  # CAUSE

        net = Tied()
        train(shard(net, net.embed), plainly)
    """),
    "backward_in_forward": ("fsdp1", "fsdp-state", "backward-inside-forward", 1, """
        class Stepping(Net):
            def forward(self, x):
                loss = super().forward(x).sum()
                loss.backward()  # CAUSE

        net = Stepping()
        shard(net, net.block)(batch())
    """),
    "frozen_between_forward_and_backward": ("fsdp1", "fsdp-state", "requires-grad-off", 2, """
        def freezing(model, step):
            outputs = model(batch())
            model.requires_grad_(step == 0)  # CAUSE
            return outputs

        net = Net()
        train(shard(net, net.block), freezing)
    """),
    "optimizer_built_before_sharding": ("fsdp1 fsdp2", "optimizer-mismatch", "parameter-replaced", None, """
        net = Net()
        optimizer = torch.optim.Adam(net.parameters())  # CAUSE
        train(shard(net, net.block), plainly, optimizer)
    """),
    "state_dict_on_one_rank": ("fsdp1", "rank-divergence", "branch", 2, """
        net = Net()
        model = shard(net, net.block)
        def saving(model, step):
            if rank == 0 and step == 1:  # CAUSE
                model.state_dict()
            return model(batch())
        train(model, saving)
    """),
    "full_tensor_on_one_rank": ("fsdp2", "rank-divergence", "branch", 2, """
        net = Net()
        def logging(model, step):
            if rank == 0 and step == 1:  # CAUSE
                net.head.weight.full_tensor().norm().item()
            return model(batch())
        train(shard(net, net.block), logging)
    """),
    "validation_on_one_rank": ("fsdp2 fsdp1", "rank-divergence", "branch", 4, """
        net = Net()
        model = shard(net, net.block)
        train(model, plainly)
        if rank == 0:  # CAUSE
            with torch.no_grad():
                model(batch())
        dist.barrier()
    """),
    "layer_dropped_on_one_rank": ("fsdp2 fsdp1", "rank-divergence", "branch", 2, """
        class Dropping(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList(mlp() for _ in range(3))

            def forward(self, x, dropped):
                for index, layer in enumerate(self.layers):
                    if index == dropped:  # CAUSE
                        continue
                    x = layer(x)
                return x

        net = Dropping()
        train(shard(net, *net.layers), lambda model, step: model(batch(), 1 if step == rank == 1 else None))
    """),
    "unit_chosen_by_rank": ("fsdp1 fsdp2", "rank-divergence", "branch", 1, """
        class Choosing(nn.Module):
            def __init__(self):
                super().__init__()
                self.experts = nn.ModuleList([mlp(), mlp()])

            def forward(self, x):
                return self.experts[rank](x)  # CAUSE

        net = Choosing()
        train(shard(net, *net.experts), plainly)
    """),
    "root_bypassed_before_any_forward": ("fsdp1", "fsdp-state", "wrapper-bypassed", 1, """
        class Late(Net):
            def forward(self, x):
                return self.head(self.block(x))

        net = Late()
        shard(net, net.block).module(batch())  # CAUSE
    """),
    "shards_replaced_by_loading": ("fsdp2 hybrid", "optimizer-mismatch", "parameter-replaced", None, """
        net = Net()
        model = shard(net, net.block)
        optimizer = torch.optim.SGD(model.parameters())  # CAUSE
        model.load_state_dict({name: each.clone() for name, each in model.state_dict().items()}, assign=True)
        train(model, plainly, optimizer)
    """),
    "gradients_cleared_before_the_step": ("fsdp2", "optimizer-mismatch", "gradient-cleared", None, """
        net = Net()
        optimizer = sgd(shard(net, net.block))
        for step in range(3):
            net(batch()).sum().backward()
            optimizer.zero_grad()  # CAUSE
            optimizer.step()
    """),
    "syncing_never_switched_on": ("fsdp2 fsdp1 hybrid fsdp1_original", "unsynced-gradients", "no-sync", 1, """
        net = Net()
        model = shard(net, net.block)
        optimizer = sgd(model)
        if model is net:
            model.set_requires_gradient_sync(False)
        with contextlib.nullcontext() if model is net else model.no_sync():
            out = model(batch())  # CAUSE
            out.sum().backward()
        optimizer.step()
    """),
}  # fmt: skip
EDITS = {
    "root_bypassed_before_any_forward": ("unsafe", "shard(net, net.block)(batch())"),
    "gradients_cleared_before_the_step": ("unsafe", "optimizer.step()"),
}


def test_a_hang_that_follows_crossed_calls_is_explained_while_it_lasts(tmp_path):
    source = """
        class Pondering(Net):
            def forward(self, x):
                for _ in range(1 + rank):  # CAUSE
                    x = self.embed(x)
                return self.head(x)

        net = Pondering()
        model = shard(net, net.embed, net.head)
        model(batch()).sum().backward()
    """
    run = record_sharded(tmp_path, "fsdp2", NET, source, options=["--kill-on-hang"])
    assert "MAX" in run.assert_blames("rank-divergence", "uneven-steps")["fixes"][0]


@pytest.mark.recorded
@pytest.mark.parametrize(("name", "way"), [(name, way) for name, (ways, *_) in FAULTS.items() for way in ways.split()])
def test_blames_the_line_that_upset_fsdp(tmp_path, name, way):
    _, kind, cause, step, source = FAULTS[name]
    finding = replay_sharded(tmp_path, way, NET, source).assert_blames(kind, cause)
    assert_step_and_edit(finding, step, EDITS.get(name))


@pytest.mark.recorded
@pytest.mark.parametrize(
    ("name", "way"), [("result_in_an_opaque_object", "fsdp2"), ("auxiliary_loss_kept_in_a_unit", "fsdp1_original")]
)
def test_a_hidden_output_is_no_fault_where_the_weights_are_gathered_anyway(tmp_path, name, way):
    replay_sharded(tmp_path, way, NET, FAULTS[name][-1]).assert_silent()


def test_adapter_steps_aside_when_a_private_name_is_gone(tmp_path):
    source = """
        from torch.distributed.fsdp import _runtime_utils
        from gradblame._recording import Recording, record_again

        Recording.current.stop()
        del _runtime_utils._reduce_grad_no_shard
        record_again(os.environ["GRADBLAME_RUN"])
        net = Net()
        train(shard(net, net.block), plainly)
        Recording.current.stop()
    """
    run = record_sharded(tmp_path, "fsdp1", NET, source)
    run.assert_healthy(not_judged=["unobserved"])
    assert any("FSDP1" in gap["message"] for gap in run.report()["not_judged"])


LLAMA = """
import hashlib
import torch.distributed.checkpoint as checkpoints
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed import fsdp
from transformers import LlamaConfig, LlamaForCausalLM

with torch.device("meta"):
    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, vocab_size=32)
    net = LlamaForCausalLM(LlamaConfig(use_cache=False, **sizes))
net.gradient_checkpointing_enable({"use_reentrant": False})

def fill(module, recurse=False):
    module.to_empty(device="cpu", recurse=recurse)
    for tensor in (*module.parameters(recurse), *module.buffers(recurse)):
        nn.init.normal_(tensor, std=0.1) if tensor.ndim > 1 else nn.init.ones_(tensor)

if sys.argv[1] == "fsdp1":
    model = fsdp.FullyShardedDataParallel(
        net, auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({type(net.model.layers[0])}), param_init_fn=fill,
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16), use_orig_params=True, device_id=torch.device("cpu"))
else:
    mesh = dist.device_mesh.init_device_mesh("cpu", (world,))
    for module in (*net.model.layers, net):
        model = fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
    net.to_empty(device="cpu")
    for tensor in (*(each.to_local() for each in net.parameters()), *net.buffers()):
        nn.init.normal_(tensor, std=0.1)
optimizer, digest = torch.optim.AdamW(model.parameters()), hashlib.sha256()
for index, tokens in enumerate(torch.randint(32, (4, 2, 2, 6))[:, rank]):
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    digest.update(repr(loss.item()).encode())
    if index % 2:
        optimizer.step()
        optimizer.zero_grad()
checkpoints.save(get_model_state_dict(model), checkpoint_id=f"saved-{os.environ['MASTER_PORT']}")
for parameter in model.parameters():
    digest.update(repr(getattr(parameter, "_local_tensor", parameter).tolist()).encode())
os.write(1, f"digest {rank} {digest.hexdigest()}\\n".encode())
"""


@pytest.mark.parametrize("way", [pytest.param("fsdp1", marks=pytest.mark.slow), "fsdp2"])
def test_sharded_transformer_is_healthy_and_bit_identical(tmp_path, way):
    run = record_sharded(tmp_path, way, LLAMA, arguments=[way])
    run.assert_healthy()
    (tmp_path / "plain.py").write_text(program(WAYS[way], LLAMA))
    plain = execute(launcher(2, "plain.py", way), tmp_path)
    assert sorted(plain.stdout.splitlines()) == sorted(run.result.stdout.splitlines())
    assert plain.stdout.count("digest") == 2
