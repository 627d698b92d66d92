"""What the tests of `check`, of the Python API and of the pytest plugin share."""

import json
import os
import textwrap
from pathlib import Path

import jsonschema
import referencing
from harness import GRADBLAME, ROOT, execute, gradblame, launcher

# The embedding is frozen, the pooler's result is dropped, the encoder (编码器) is cut off, and the expert may rest.
TAGGER = """
import torch
from torch import nn

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Linear(4, 4)
        self.编码器 = nn.Linear(4, 4)
        self.pooler = nn.Linear(4, 4)
        self.expert = nn.Linear(4, 4)
        self.head = nn.Linear(4, 1)

    def forward(self, x, step):
        x = self.编码器(self.embedding(x)).detach()  # CAUSE
        self.pooler(x)
        if step % 2 == 0:
            x = self.expert(x)
        return self.head(x)

model = Tagger()
model.embedding.requires_grad_(False)  # FREEZE
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    optimizer.zero_grad()
    model(torch.randn(2, 4), step).sum().backward()
    optimizer.step()
"""
ENCODER, POOLER = ["编码器.bias", "编码器.weight"], ["pooler.bias", "pooler.weight"]

# A model with one switch that cuts it, for programs that bring their own loop.
MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, cut=False):
        super().__init__()
        self.cut, self.body, self.head = cut, nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        x = self.body(x)
        return self.head(x.detach() if self.cut else x)  # CAUSE

def train(model, steps=2, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
"""


def allowance(*parameters, kind="unused-parameter", **more):
    keys = {"kind": kind} | ({"parameters": parameters} if parameters else {}) | more
    lines = (f"{key.replace('_', '-')} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in keys.items())
    return "[[allow]]\n" + "".join(lines)


def _closed(schema):
    """The published schemas admit later fields. Here each field that is printed must be described."""
    if isinstance(schema, dict):
        closing = {"additionalProperties": False} if schema.get("type") == "object" else {}
        return {key: _closed(value) for key, value in schema.items()} | closing
    return schema


def assert_valid(document, name):
    schemas = {path.name: _closed(json.loads(path.read_text())) for path in (ROOT / "docs/schemas").glob("*.json")}
    resources = [(key, referencing.Resource.from_contents(schema)) for key, schema in schemas.items()]
    registry = referencing.Registry().with_resources(resources)
    jsonschema.Draft202012Validator(schemas[f"{name}.schema.json"], registry=registry).validate(document)


def verdict(folder, *arguments):
    """What `check` concludes, held against its schema and its exit code."""
    result = gradblame("check", "--format", "json", *arguments, folder=folder)
    assert result.stdout, result.stderr
    judged = json.loads(result.stdout)
    assert_valid(judged, "check")
    assert result.returncode == ["passed", "failed", "not-judged"].index(judged["outcome"])
    return judged


def failing(judged):
    """Each failing finding as its kind, its cause and the parameters that nothing allows."""
    return sorted(
        (each["finding"]["kind"], each["finding"]["cause"]["kind"], sorted(each["unexpected"]))
        for each in judged["findings"]
        if each["standing"] == "fails"
    )


def importable():
    """The environment in which `import gradblame` finds the package under test, also if it is only built."""
    package = Path(GRADBLAME).resolve().parents[1]
    folders = [str(package.parent)] if (package / "__init__.py").exists() else []
    return {"PYTHONPATH": os.pathsep.join(folders), "PYTHONDONTWRITEBYTECODE": "1"}


def run_python(folder, source, *arguments, ranks=1, env=None):
    """Runs `source` as main.py beside model.py, without `gradblame run`."""
    if not (folder / "model.py").exists():
        (folder / "model.py").write_text(MODEL)
    (folder / "main.py").write_text(textwrap.dedent(source))
    return execute(launcher(ranks, "main.py", *arguments), folder, importable() | (env or {}))
