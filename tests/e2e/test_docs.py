"""The docs' links lead somewhere, their commands exist, and their examples run."""

import json
import re
import shlex
import shutil
import sys

import pytest
from harness import ROOT, execute, gradblame, launcher, record
from markdown_it import MarkdownIt

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def tokens(page):
    return [
        each for block in MarkdownIt().enable("table").parse(page.read_text()) for each in block.children or [block]
    ]


def code(page, language=None):
    kinds = ("fence",) if language else ("fence", "code_block", "code_inline")
    return [each.content for each in tokens(page) if each.type in kinds and language in (None, each.info)]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for link in filter(None, (each.attrs.get("href") or each.attrs.get("src") for each in tokens(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


@each_page
def test_commands_options_and_make_targets_exist(tmp_path, page):
    text = "\n".join(code(page))
    for name, words in re.findall(r"(?:^|\$ |&& |srun )gradblame ([a-z-]+)(?=\s|$)([^&#\n]*)", text, re.MULTILINE):
        shown = gradblame(name, "--help", folder=tmp_path).stdout
        assert f"gradblame {name} " in shown, name
        options = [word for word in shlex.split(words.partition(" -- ")[0]) if re.match(r"--?[a-z]", word)]
        assert [option for option in options if option not in shown] == [], words
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"^make ([\w-]+)", text, re.MULTILINE)) <= set(targets)


def test_the_readme_shows_what_the_sample_prints(tmp_path):
    for name in ("gan_detach.py", "ranks.py"):
        shutil.copy(ROOT / "samples" / name, tmp_path)
    printed = gradblame("run", "--", *launcher(2, "gan_detach.py"), folder=tmp_path).stderr
    assert code(ROOT / "README.md", "console")[0].partition("...\n\n")[2] in printed


def test_the_python_examples_run(tmp_path):
    script, test = code(ROOT / "docs/python.md", "python")
    (tmp_path / "example.py").write_text(script)
    shown = execute(launcher(1, "example.py"), tmp_path)
    assert shown.returncode == 0 and "warning[unused-parameter]" in shown.stdout, shown.stderr
    (tmp_path / "test_example.py").write_text(test)
    assert "1 passed" in execute([sys.executable, "-m", "pytest", "-q"], tmp_path).stdout


def test_the_example_configuration_passes_the_program_that_it_describes(tmp_path):
    program = """
    import torch
    from torch import nn
    bert = nn.ModuleDict({"encoder": nn.Linear(2, 2), "pooler": nn.Linear(2, 2)})
    model = nn.ModuleDict({"embedding": nn.Embedding(3, 2).requires_grad_(False), "bert": bert})
    optimizer = torch.optim.SGD(model.parameters())
    bert.encoder(model.embedding(torch.arange(3))).sum().backward()
    optimizer.step()
    """
    record(tmp_path, program)
    (tmp_path / "gradblame.toml").write_text(code(ROOT / "docs/ci.md", "toml")[0])
    judged = json.loads(gradblame("check", "--format", "json", folder=tmp_path).stdout)
    assert (judged["outcome"], len(judged["findings"]), judged["unused_allowances"]) == ("passed", 1, [])
