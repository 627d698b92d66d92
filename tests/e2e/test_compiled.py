"""torch.compile makes the same graphs, with the same breaks, under recording."""

import pytest
from harness import execute, launcher, record

PROGRAM = """
import copy, torch
from torch import nn
from torch._dynamo.utils import counters

class Builds(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.register_buffer("weights", torch.ones(4))

    def forward(self, x):
        for layer in self.layers[:2]:
            x = layer(x)
        self.weights = self.weights + 1
        x = nn.Sequential(nn.ReLU(), self.layers[2])(x)
        return nn.CrossEntropyLoss(weight=self.weights)(x, torch.tensor([0, 1]))

def show(function, fullgraph):
    graphs = []
    def backend(graph, _):
        graphs.append([node.name for node in graph.graph.nodes])
        return graph.forward
    counters.clear()
    try:
        torch.compile(function, backend=backend, fullgraph=fullgraph)(torch.ones(2, 4)).sum().backward()
    except torch._dynamo.exc.Unsupported:
        graphs.append("refused")
    print(graphs, sum(counters["graph_break"].values()))

net = nn.Linear(4, 4)
"""
PLAIN_TORCH = """
for fullgraph in (True, False):
    torch._dynamo.reset()
    show(Builds(), fullgraph)
    show(lambda x: copy.deepcopy(net)(x), fullgraph)
    show(lambda x: nn.Linear(4, 1)(net(x)), fullgraph)
"""
TRANSFORMERS = """
from transformers import LlamaConfig, LlamaForCausalLM
config = LlamaConfig(vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2,
                     use_cache=False)
model = LlamaForCausalLM(config)
show(lambda x: model(input_ids=x.long(), labels=x.long()).loss, True)
"""


@pytest.mark.parametrize(
    "work", [pytest.param(PLAIN_TORCH, id="torch", marks=pytest.mark.core), pytest.param(TRANSFORMERS, id="llama")]
)
def test_graphs_and_breaks_are_as_without_recording(tmp_path, work):
    # Cold, because dynamo remembers nn.Module's methods as they are when it is imported.
    run = record(tmp_path, PROGRAM + work, cold=True)
    plain = execute(launcher(1), tmp_path)
    assert (plain.returncode, run.result.returncode) == (0, 0), plain.stderr + run.result.stderr
    assert "[[" in plain.stdout and run.result.stdout == plain.stdout
