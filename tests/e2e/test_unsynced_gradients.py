"""Replicas that drift apart in silence, and DDP's "ready twice"."""

import pytest
from distributed import replay_ranks
from harness import assert_step_and_edit

pytestmark = pytest.mark.recorded

NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(), nn.Linear(4, 4)

    def forward(self, inputs):
        return self.head(self.body(inputs))

    def loss(self, inputs):
        return self(inputs).square().mean()

net = Net()
optimizer = sgd(net)
"""

UNSYNCED = {
    "bare_reference_kept": ("wrapper-bypassed", """
        model = DDP(net)
        for step in range(2):
            net(batch()).sum().backward()  # CAUSE
            optimizer.step()
    """),
    "method_in_a_helper_from_a_later_step": ("wrapper-bypassed", """
        model = DDP(net)
        def objective(step):
            if step < 3:
                return model(batch()).sum()
            return model.module.loss(batch())  # CAUSE
        for step in range(5):
            objective(step).backward()
            optimizer.step()
            optimizer.zero_grad()
    """),
    "forward_delegated_by_getattr": ("wrapper-bypassed", """
        class Transparent(DDP):
            def __getattr__(self, name):
                try:
                    return super().__getattr__(name)
                except AttributeError:
                    return getattr(self.module, name)
        model = Transparent(net)
        for step in range(2):
            model.loss(batch()).backward()  # CAUSE
            optimizer.step()
    """),
    "last_partial_window": ("no-sync", """
        model = DDP(net)
        for index in range(5):
            with model.no_sync() if index % 2 == 0 else contextlib.nullcontext():
                model(batch()).sum().backward()  # CAUSE
            if index % 2 or index == 4:
                optimizer.step()
                optimizer.zero_grad()
    """),
    "only_backward_outside_no_sync": ("no-sync", """
        model = DDP(net)
        for step in range(2):
            with model.no_sync():
                loss = model(batch()).sum()  # CAUSE
            loss.backward()
            optimizer.step()
    """),
    "thawed_and_added_to_optimizer": ("unfrozen-after-wrap", """
        net.body.requires_grad_(False)
        model, optimizer = DDP(net), sgd(net.head)
        for step in range(4):
            if step == 2:
                for parameter in net.body.parameters():
                    parameter.requires_grad = True  # CAUSE
                optimizer.add_param_group({"params": net.body.parameters()})
            model(batch()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """),
    "layer_added_after_wrap": ("parameter-replaced", """
        model = DDP(net)
        net.body.append(nn.Linear(4, 4))  # CAUSE
        optimizer = sgd(net)
        for step in range(2):
            model(batch()).sum().backward()
            optimizer.step()
    """),
    "second_backward_of_one_forward": ("earlier-backward", """
        model = DDP(net)
        for step in range(2):
            outputs = model(batch())
            outputs.sum().backward(retain_graph=True)  # CAUSE
            outputs.square().sum().backward()
            optimizer.step()
    """),
    "gradients_from_autograd_grad": ("wrapper-bypassed", """
        model = DDP(net)
        for step in range(2):
            found = torch.autograd.grad(model(batch()).sum(), list(net.parameters()))  # CAUSE
            for parameter, gradient in zip(net.parameters(), found):
                parameter.grad = gradient
            optimizer.step()
    """),
    "updated_by_hand": ("wrapper-bypassed", """
        del optimizer
        model = DDP(net)
        for step in range(2):
            net.loss(batch()).backward()  # CAUSE
            torch.optim.Adam(net.parameters()).step()
    """),
}  # fmt: skip

TWICE = {
    "layer_shared_by_two_checkpoints": ("reentrant-checkpoint", """
        from torch.utils.checkpoint import checkpoint
        def forward(inputs):
            hidden = net.head(inputs)
            for _ in range(2):
                hidden = checkpoint(net.body, hidden, use_reentrant=True)  # CAUSE
            return hidden
        net.forward = forward
        model = DDP(net)
        model(batch()).sum().backward()
    """),
    "checkpoint_hides_from_search": ("reentrant-checkpoint", """
        from torch.utils.checkpoint import checkpoint
        net.forward = lambda inputs: checkpoint(net.head, net.body(inputs), use_reentrant=True)  # CAUSE
        model = DDP(net, find_unused_parameters=True)
        model(batch()).sum().backward()
    """),
    "temperature_used_in_the_loss": ("used-outside-forward", """
        net.temperature = nn.Parameter(torch.ones(()))
        model = DDP(net, find_unused_parameters=True)
        outputs = model(batch())
        scaled = outputs / net.temperature  # CAUSE
        scaled.sum().backward()
    """),
    "auxiliary_loss_kept_on_self": ("output-hidden", """
        def forward(inputs):
            hidden = net.body(inputs)
            net.auxiliary = net.head(hidden).mean()  # CAUSE
            return hidden
        net.forward = forward
        model = DDP(net, find_unused_parameters=True)
        (model(batch()).sum() + net.auxiliary).backward()
    """),
}  # fmt: skip

LATER_STEPS = {"method_in_a_helper_from_a_later_step": 4, "last_partial_window": 3, "thawed_and_added_to_optimizer": 3}
SAFE_EDITS = {
    "layer_shared_by_two_checkpoints": "hidden = checkpoint(net.body, hidden, use_reentrant=False)",
    "checkpoint_hides_from_search": (
        "net.forward = lambda inputs: checkpoint(net.head, net.body(inputs), use_reentrant=False)"
    ),
}


@pytest.mark.parametrize("name", UNSYNCED)
def test_blames_what_kept_gradients_from_being_averaged(tmp_path, name):
    cause, source = UNSYNCED[name]
    run = replay_ranks(tmp_path, NET, source)
    assert run.result.returncode == 0, run.result.stderr
    finding = run.assert_blames("unsynced-gradients", cause)
    assert finding["ranks"] == [0, 1]
    assert_step_and_edit(finding, LATER_STEPS.get(name, 1))


@pytest.mark.parametrize("name", TWICE)
def test_blames_why_a_parameter_was_ready_twice(tmp_path, name):
    cause, source = TWICE[name]
    finding = replay_ranks(tmp_path, NET, source).assert_blames("marked-ready-twice", cause)
    assert_step_and_edit(finding, 1, ("safe", SAFE_EDITS[name]) if name in SAFE_EDITS else None)
