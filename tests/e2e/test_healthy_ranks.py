"""Distributed programs that a careless cross-check would flag."""

import pytest
from distributed import replay_ranks

pytestmark = pytest.mark.recorded

LOOP = """
def train(model, optimizer, steps=3, after_backward=lambda: None):
    for step in range(steps):
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        after_backward()
        optimizer.step()
"""

HEALTHY = {
    "hand_written_all_reduce": """
        net = mlp()
        wrapped_but_unused = DDP(net)
        def average():
            for parameter in net.parameters():
                dist.all_reduce(parameter.grad.data.div_(2))
        train(net, sgd(net), after_backward=average)
    """,
    "flattened_all_reduce_under_no_sync": """
        model = DDP(mlp())
        def average():
            gradients = [parameter.grad for parameter in model.parameters()]
            flat = torch.cat([gradient.flatten() for gradient in gradients]) / world
            dist.all_reduce(flat, async_op=True).wait()
            for gradient, part in zip(gradients, flat.split([each.numel() for each in gradients])):
                gradient.copy_(part.view_as(gradient))
        with model.no_sync():
            train(model, sgd(model), after_backward=average)
    """,
    "reduced_in_gradient_hooks": """
        model = DDP(mlp())
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda each: dist.all_reduce(each.grad.div_(2)))
        train(model.module, sgd(model))
    """,
    "communication_hooks": """
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
        model = DDP(mlp(), gradient_as_bucket_view=True)
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        train(model, sgd(model))
        model = DDP(mlp())
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        train(model, sgd(model), steps=5)
    """,
    "join_with_zero_redundancy": """
        from torch.distributed.algorithms.join import Join
        from torch.distributed.optim import ZeroRedundancyOptimizer
        model = DDP(mlp(nn.BatchNorm1d(8)))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        with Join([model, optimizer]):
            train(model, optimizer, steps=2 + 2 * rank)
        optimizer.consolidate_state_dict()
    """,
    "post_local_sgd": """
        from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
        from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
        from torch.distributed.optim import PostLocalSGDOptimizer
        model = DDP(mlp())
        alone, _ = dist.new_subgroups(1)
        model.register_comm_hook(local.PostLocalSGDState(None, alone, 1), local.post_localSGD_hook)
        train(model, PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(2, warmup_steps=1)), steps=5)
    """,
    "local_sgd_by_hand": """
        model = DDP(mlp())
        optimizer = sgd(model)
        for round in range(2):
            with model.no_sync():
                train(model, optimizer)
            for parameter in model.parameters():
                dist.all_reduce(parameter.data)
                parameter.data /= world
    """,
    "moving_average_on_one_rank": """
        net = mlp()
        if rank == 0:
            average = nn.ModuleDict({"online": net, "mean": copy.deepcopy(net).requires_grad_(False)})
        model = DDP(net)
        train(model, sgd(model))
    """,
    "returned_gradients_reduced_by_hand": """
        model = DDP(mlp())
        optimizer = sgd(model)
        for step in range(2):
            found = torch.autograd.grad(model.module(batch()).sum(), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), found):
                parameter.grad = gradient.contiguous()
                dist.all_reduce(parameter.grad)
            optimizer.step()
    """,
    "each_side_writes_its_own_call": """
        if rank != 0:
            dist.barrier()
        net = mlp()
        if rank == 0:
            dist.barrier()
        model = DDP(net)
        train(model, sgd(model))
        if rank == 0:
            dist.all_reduce(torch.ones(2))
            dist.gather(torch.ones(2), [torch.empty(2), torch.empty(2)])
            model.module(batch())
        else:
            dist.all_reduce(torch.zeros(2))
            dist.gather(torch.ones(2))
        dist.all_gather_object([None, None], "x" * 100 * rank)
        dist.monitored_barrier()
    """,
    "ring_exchange_and_wildcard_receive": """
        model = DDP(mlp())
        def exchange():
            calls = [dist.P2POp(dist.isend, batch(), 1 - rank), dist.P2POp(dist.irecv, batch(), 1 - rank)]
            for work in dist.batch_isend_irecv(calls):
                work.wait()
        train(model, sgd(model), after_backward=exchange)
        dist.send(batch(), 0) if rank else dist.recv(batch())
    """,
    "group_made_again": """
        model = DDP(mlp())
        train(model, sgd(model))
        del model
        dist.destroy_process_group()
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=world)
        model = DDP(mlp(nn.Linear(8, 8)), static_graph=True)
        train(model, sgd(model))
    """,
    "private_head_for_each_rank": """
        body, head = DDP(mlp()), nn.Sequential(nn.Linear(4, 2 + rank), nn.Linear(2 + rank, 2, bias=False))
        model = nn.Sequential(body, head)
        train(model, sgd(model))
    """,
    "meta_gradients_inside_the_forward": """
        model = DDP(mlp())
        optimizer = sgd(model)
        for step in range(3):
            inner = torch.autograd.grad(model.module(batch()).sum(), list(model.parameters()), create_graph=True)
            optimizer.zero_grad()
            (model(batch()).sum() + sum(each.square().sum() for each in inner)).backward()
            optimizer.step()
    """,
    "pipeline_by_hand": """
        stage = nn.Linear(4, 4)
        optimizer = sgd(stage)
        for step in range(3):
            if rank == 0:
                hidden, gradient = stage(batch()), torch.empty(4, 4)
                dist.send(hidden.detach(), 1)
                dist.recv(gradient, 1)
                hidden.backward(gradient)
            else:
                hidden = torch.empty(4, 4)
                dist.recv(hidden, 0)
                stage(hidden.requires_grad_()).sum().backward()
                dist.send(hidden.grad, 0)
            optimizer.step()
            optimizer.zero_grad()
    """,
    "pipeline_schedule": """
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B
        part = mlp()
        optimizer = sgd(part)
        stage = PipelineStage(part, rank, 2, torch.device("cpu"))
        schedule = Schedule1F1B(stage, 2, loss_fn=nn.functional.mse_loss)
        for step in range(3):
            optimizer.zero_grad()
            schedule.step(batch()) if rank == 0 else schedule.step(target=batch())
            optimizer.step()
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_raises_no_alarm(tmp_path, name):
    replay_ranks(tmp_path, LOOP, HEALTHY[name]).assert_silent()
