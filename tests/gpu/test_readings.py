"""How a device's values are read: every type, late or never, in graphs, and at what cost."""

import json
import re

import pytest
import test_values
from harness import blamed_line, marked_lines

MOST_MEGABYTES_HELD = 24
MODEL = """
import os, sys, torch
from torch import nn
torch.manual_seed(0)
def make():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    return model, torch.optim.AdamW(model.parameters(), capturable=True)
def train(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
data = torch.randn(2048, 8)
"""


@pytest.mark.parametrize("kind", test_values.KINDS)
def test_each_type_and_layout_is_read(cuda, tmp_path, kind):
    if kind == "sparse" and not cuda.is_real:
        pytest.skip("the stand-in has no sparse kernels")
    run = cuda.record_moved(tmp_path, test_values.TYPES, kind, lags=True)
    [finding] = run.problems()
    assert (finding["kind"], finding["step"]) == ("non-finite", 3), run.result.stderr
    assert blamed_line(finding["cause"]) in marked_lines(run.source, kind), run.result.stderr


@pytest.mark.parametrize("options", [[], ["--values", "ops"]], ids=["default", "ops"])
def test_results_are_bit_identical(cuda, tmp_path, options):
    run = cuda.record_moved(tmp_path, test_values.EXACT.replace(".detach()", ".detach().cpu()"), options=options)
    run.assert_healthy()
    assert json.loads(run.result.stdout) == json.loads(cuda.run_plain(tmp_path).stdout)


@pytest.mark.parametrize(("given", "kept"), test_values.BYPASSES)
def test_a_placeholder_is_not_judged(cuda, tmp_path, given, kept):
    cuda.record_moved(tmp_path, test_values.PLACEHOLDER, given, kept).assert_healthy()


@pytest.mark.parametrize("columns", [128, 8200], ids=["whole", "in-pieces"])
def test_a_large_weight_of_which_two_numbers_move_has_moved(cuda, tmp_path, columns):
    run = cuda.record_moved(tmp_path, test_values.TWO_NUMBERS_MOVE, columns)
    assert run.result.stdout == "2\n"
    run.assert_healthy()


LAST_STEP = """
def main():
    model, optimizer = make()
    for step in range(1, int(sys.argv[1])):
        train(optimizer, (model(data).square().mean() * (step != 11)).sqrt())  # CAUSE
main()
"""


@pytest.mark.parametrize(("end", "options"), [(12, []), (40, ["--steps", "11"])], ids=["freed", "ended-by-steps"])
def test_weights_that_the_last_step_spoils_are_found(cuda, tmp_path, end, options):
    run = cuda.record_moved(tmp_path, MODEL + LAST_STEP, end, lags=True, options=options)
    assert run.assert_blames("non-finite", "backward-op")["step"] == 11


def test_under_light_a_nan_has_its_step_and_one_more_run_its_line(cuda, tmp_path, lags):
    source = MODEL + LAST_STEP.replace("11", "51")
    run = cuda.record_moved(tmp_path, source, 56, "--token=secret", lags=lags, options=["--light"])
    assert [(each["kind"], each["step"]) for each in run.problems()] == [("non-finite", 51)], run.result.stderr
    [options] = re.findall(r"for the line, run: gradblame run (.*) -- .* \(and its arguments\)", run.result.stderr)
    assert "secret" not in run.result.stderr
    cuda.record_moved(tmp_path, source, 56, lags=lags, options=options.split()).assert_blames(
        "non-finite", "backward-op"
    )


def test_under_light_gradients_are_read_before_ddp_averages_them(cuda, tmp_path):
    source = """
torch.distributed.init_process_group("gloo")
model, optimizer = make()
model = nn.parallel.DistributedDataParallel(model)
for step in range(1, 56):
    train(optimizer, (model(data).square().mean() * ((os.environ["RANK"], step) != ("1", 51))).sqrt())
torch.distributed.destroy_process_group()
"""
    [finding] = cuda.record_moved(tmp_path, MODEL + source, ranks=2, options=["--light"]).problems()
    assert (finding["message"], finding["step"]) == ("a finite loss gave gradients that are NaN", 51)
    assert finding["cause"]["ranks"] == [1]


def test_a_model_that_is_deleted_after_an_evaluation_is_freed(cuda, tmp_path):
    source = """
model, optimizer = make()
train(optimizer, model(data).square().mean())
large = nn.Sequential(*[nn.Linear(256, 256) for _ in range(256)])
for _ in range(3):
    train(optimizer, model(data).square().mean())
    with torch.no_grad():
        large(torch.ones(1, 256))
del large
print(torch.cuda.memory_allocated() >> 20)
"""
    run = cuda.record_moved(tmp_path, MODEL + source)
    assert int(run.result.stdout) - int(cuda.run_plain(tmp_path).stdout) <= MOST_MEGABYTES_HELD


def test_weights_that_are_freed_before_a_doubt_arrives_are_not_judged(cuda, tmp_path):
    source = """
        import gc
        def main():
            table = torch.nn.Embedding(4096, 4)
            optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
            for step in range(1, 12):
                torch.cuda._sleep(int(step == 11) * 500_000_000)
                optimizer.zero_grad()
                (table.weight[4000].square() * (step != 11)).sqrt().sum().backward()
                optimizer.step()
        import torch
        main()
        gc.collect()
    """
    cuda.record_moved(tmp_path, source, env={"STAND_IN_LAG_MS": 500}).assert_healthy(not_judged=["unobserved"])


def test_a_device_that_never_answers_is_not_judged_and_not_waited_for_long(stand_in, tmp_path):
    run = stand_in.record_moved(tmp_path, MODEL + LAST_STEP, 10, env={"STAND_IN_LAG_MS": 3_600_000})
    run.assert_healthy(not_judged=["unobserved"])


def test_an_error_of_the_device_stays_the_programs_own(stand_in, tmp_path):
    source = """
import cuda_stand_in
model, optimizer = make()
for step in range(9):
    loss = model(data).square().mean()
    if step == 6:
        loss.register_hook(lambda _: cuda_stand_in.fail_assertion())
    train(optimizer, loss)
    loss.item()
"""
    run = stand_in.record_moved(tmp_path, MODEL + source)
    plain = stand_in.run_plain(tmp_path)
    assert run.result.returncode == plain.returncode != 0
    assert "device-side assert" in run.result.stderr
    assert run.result.stderr.count("CUDA warning") == plain.stderr.count("CUDA warning")
    assert run.problems() == []


def test_no_context_is_made_on_a_device_that_the_program_leaves_alone(stand_in, tmp_path):
    source = """
        import cuda_stand_in, torch
        model = torch.nn.Linear(64, 64, device="cuda:1")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(8):
            optimizer.zero_grad()
            model(torch.ones(2, 64, device="cuda:1")).square().mean().backward()
            optimizer.step()
        print(cuda_stand_in.contexts())
    """
    run = stand_in.record(tmp_path, source)
    run.assert_healthy()
    assert run.result.stdout == "[1]\n"


def test_a_nan_in_a_replayed_graph_is_not_blamed_on_the_optimizer(cuda, tmp_path):
    source = """
model, optimizer = make()
with torch.cuda.stream(torch.cuda.Stream()):
    train(optimizer, model(data).square().mean())
torch.cuda.synchronize()
optimizer.zero_grad()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    model(data).square().mean().backward()
    optimizer.step()
for step in range(3, 15):
    data.fill_(float("nan") if step == 9 else 1.0)
    graph.replay()  # CAUSE
"""
    assert cuda.record_moved(tmp_path, MODEL + source, lags=True).assert_blames("non-finite", "unknown")["step"] == 9


GRAPHED = """
import os, torch
from torch import nn
torch.manual_seed(0)
captures, begin = [], torch.cuda.CUDAGraph.capture_begin
torch.cuda.CUDAGraph.capture_begin = lambda *given, **named: (captures.append(1), begin(*given, **named))[1]
first, second = (nn.Sequential(nn.Linear(64, 64), nn.Tanh()).cuda() for _ in range(2))
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.01)
data = torch.randn(16, 64).cuda()
first, second = ({} for each in (first, second))
for step in range(40):
    optimizer.zero_grad()
    loss = second(first(data).exp().sqrt()).softmax(-1).square().mean()
    loss.backward()
    optimizer.step()
print(len(captures), loss.item().hex())
"""
GRAPHERS = {
    "callables": "torch.cuda.make_graphed_callables(each, (data.clone().requires_grad_(each is second),))",
    "trees": "torch.compile(each, backend='cudagraphs')",
    "inductor": "torch.compile(each, mode='reduce-overhead')",
}


@pytest.mark.parametrize("options", [[], ["--light"]], ids=["default", "light"])
@pytest.mark.parametrize("grapher", GRAPHERS)
def test_the_same_graphs_are_captured(cuda, tmp_path, grapher, options):
    if grapher == "inductor" and not cuda.is_real:
        pytest.skip("the stand-in cannot run Triton's kernels")
    run = cuda.record(tmp_path, GRAPHED.format(GRAPHERS[grapher]), options=options)
    run.assert_healthy()
    assert run.result.stdout == cuda.run_plain(tmp_path).stdout != ""


def test_little_memory_is_held(cuda, tmp_path):
    source = """
model = nn.Sequential(*[nn.Linear(256, 256) for _ in range(4)])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(6):
    with torch.no_grad():
        rows = torch.ones(1024, 256)
        for _ in range(100):
            rows = rows.sqrt()
    train(optimizer, model(rows).square().mean())
print(torch.cuda.max_memory_allocated() >> 20)
"""
    run = cuda.record_moved(tmp_path, MODEL + source)
    run.assert_healthy()
    assert int(run.result.stdout) - int(cuda.run_plain(tmp_path).stdout) <= MOST_MEGABYTES_HELD
