"""The commands that answer in the terminal, and users' text in every format that is text."""

import json
import re

import pytest
from harness import ROOT, gradblame, record
from shown_runs import HOSTILE_FILE, HOSTILE_NAMES, line_of, output, refusal

pytestmark = pytest.mark.xdist_group("shown")
PAGES = sorted(path for path in (ROOT / "docs/findings").glob("*.md") if path.stem != "README")


def test_why_tells_who_reads_reduces_and_steps_a_parameter():
    story = output("healthy", "why", "tags.weight")
    for text in ("self.tags(states)", "model(tokens).backward()", "DDP(Tagger())"):
        assert f"train.py:{line_of('healthy', text)}" in story
    assert "SGD" in story and "ranks 0-1" in story


def test_why_tells_where_it_was_frozen_or_cut():
    assert re.search(r"frozen .*\n.*requires_grad_\(False\)", output("healthy", "why", "embed.*"))
    assert f"train.py:{line_of('gan', 'fake.detach()')}" in output("gan", "why", "generator")


def test_why_tells_the_same_in_json():
    told, text = json.loads(output("healthy", "why", "tags", "--format", "json")), output("healthy", "why", "tags")
    [story] = told["stories"]
    assert sorted(story["parameters"]) == ["tags.bias", "tags.weight"]
    [read] = [line for line in story["lines"] if line["role"] == "read"]
    assert read["location"]["line"] == line_of("healthy", "self.tags(states)")
    assert told["magnitudes"]["gradient"] in " ".join(text.split())
    assert all(layer["largest_entries"][0] > 0 for layer in told["magnitudes"]["layers"]) and told["ledgers"]


def test_why_suggests_a_name():
    assert "encoder.*" in refusal("healthy", "why", "encodre.*")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_explain_shows_the_page_of_the_docs(tmp_path, page):
    def words(text):
        return re.findall(r"[A-Za-z]+", re.sub(r"\]\(.*?\)", "", text))

    first_paragraph = page.read_text().split("\n\n")[1]
    assert " ".join(words(first_paragraph)) in " ".join(words(gradblame("explain", page.stem, folder=tmp_path).stdout))


def test_explain_takes_pytorchs_message_and_suggests_a_kind(tmp_path):
    message = "RuntimeError: Expected to mark a variable ready only once. This error is caused by"
    assert gradblame("explain", message, folder=tmp_path).stdout.startswith("# marked-ready-twice")
    assert "Did you mean graph-freed?" in gradblame("explain", "graph-fred", folder=tmp_path).stderr


@pytest.mark.parametrize(
    "command", [["report"], ["why", "*"], ["check", "--fail-on=error"], ["report", "--format=markdown"]], ids=" ".join
)
def test_no_escape_reaches_a_terminal(command):
    assert not re.search("[\x00-\x09\x0b-\x1f\u202e]", output("hostile", *command))


def test_json_keeps_names_and_decodes_the_source():
    (finding,) = json.loads(output("hostile", "report", "--format", "json"))["findings"]
    assert set(finding["parameters"]) == {
        f"towers.{name}.{part}" for name in HOSTILE_NAMES for part in ("weight", "bias")
    }
    assert finding["cause"]["location"]["file"] == HOSTILE_FILE
    assert "café </script>" in finding["cause"]["location"]["source"]


def test_layers_that_the_program_dropped_are_not_counted(tmp_path):
    program = """
import torch
from torch import nn
model = nn.Module()
model.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
model.layers = model.layers[:2]
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(4):
    model.layers(torch.randn(2, 4)).square().mean().backward()
    optimizer.step(), optimizer.zero_grad()
"""
    assert "4 of 4 parameter tensors" in " ".join(record(tmp_path, program).result.stderr.split())
    told = gradblame("why", "*", folder=tmp_path).stdout
    assert "4 parameter tensors" in told and "layers.5" not in told
