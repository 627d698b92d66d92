"""The models that the benchmarks train. Each builder returns a module and a function from it to a loss."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

Workload = tuple[nn.Module, Callable[[nn.Module], torch.Tensor]]


def gpt2(width: int, layers: int, tokens: tuple[int, int], device: str) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_embd=width, n_layer=layers, n_head=2, vocab_size=256, bos_token_id=0, eos_token_id=0)
    config.use_cache = False
    batch = torch.randint(256, tokens, device=device)
    return GPT2LMHeadModel(config).to(device), lambda model: model(batch).logits.mean()


def llama(width: int, layers: int, tokens: tuple[int, int], device: str) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    config = LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=8 * width, use_cache=False)
    batch = torch.randint(config.vocab_size, tokens, device=device)
    with torch.device(device):
        return LlamaForCausalLM(config), lambda model: model(batch, labels=batch).loss


def encoder(device: str) -> Workload:
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True, device=device) for _ in range(25)]
    tokens = torch.randn(2, 16, 256, device=device)
    return nn.Sequential(*layers), lambda model: model(tokens).float().square().mean()


def resnet18(device: str) -> Workload:
    from transformers import ResNetConfig, ResNetModel

    config = ResNetConfig(layer_type="basic", hidden_sizes=[64, 128, 256, 512], depths=[2, 2, 2, 2])
    images = torch.randn(8, 3, 64, 64, device=device)
    return ResNetModel(config).to(device), lambda model: model(images).pooler_output.mean()


class RoutedExperts(nn.Module):
    """Calls only the experts that got a token, so that hardly two steps run the same ops."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(8, 8)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(8))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        weights, routes = (self.gate(tokens) + 3 * torch.randn(len(tokens), 8)).softmax(-1).max(-1)
        mixed = tokens
        for route in routes.unique().tolist():
            rows = (routes == route).nonzero()[:, 0]
            mixed = mixed.index_add(0, rows, self.experts[route](tokens[rows]) * weights[rows, None])
        return mixed.tanh()


def stack_of(make_layer: Callable[[], nn.Module], depth: int, device: str) -> Workload:
    tokens = torch.randn(8, 8, device=device)
    return nn.Sequential(*(make_layer() for _ in range(depth))).to(device), lambda model: model(tokens).square().mean()


def compiled(workload: Workload) -> Workload:
    workload[0].compile()
    return workload


WORKLOADS: dict[str, Callable[[str], Workload]] = {
    "gpt2-16": lambda device: gpt2(16, 12, (2, 8), device),
    "gpt2-256": lambda device: gpt2(256, 4, (4, 128), device),
    "gpt2-wide": lambda device: gpt2(1024, 8, (16, 128), device),  # Large enough to keep a GPU busy.
    "gpt2-16-compiled": lambda device: compiled(gpt2(16, 12, (2, 8), device)),
    "gpt2-256-compiled": lambda device: compiled(gpt2(256, 4, (4, 128), device)),
    "llama": lambda device: llama(256, 8, (4, 128), device),
    "llama-wide": lambda device: llama(2048, 8, (4, 1024), device),
    "encoder": encoder,
    "resnet18": resnet18,
    "mlp": lambda device: stack_of(lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh()), 8, device),
    "experts": lambda device: stack_of(RoutedExperts, 4, device),
}


def trainer(model: nn.Module, loss_of: Callable[[nn.Module], torch.Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> None:
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
