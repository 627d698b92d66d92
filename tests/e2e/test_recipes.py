"""Types the commands of the walk-through and of each recipe, and expects the output that the page shows."""

import os
import re
import shutil
from pathlib import Path

import pytest
from harness import GRADBLAME, PYTHON, ROOT, execute

RECIPES = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", (ROOT / "docs/recipes.md").read_text(), re.MULTILINE))
TENSORBOARD, LIBTORCH = "Sending the numbers to TensorBoard", "LibTorch"
FAILS_ON_PURPOSE = re.compile(r"check failed|the job hangs|^step \d+, ", re.MULTILINE)


def blocks(text, *languages):
    return re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def follow(text, samples, folder):
    shutil.copytree(ROOT / "samples" / samples, folder, dirs_exist_ok=True)
    sources = "".join(path.read_text() for path in folder.iterdir() if path.is_file())
    assert [excerpt for excerpt in blocks(text, "python", "cmake") if excerpt not in sources] == []
    path = os.pathsep.join([str(Path(GRADBLAME).parent), str(Path(PYTHON).parent), os.environ["PATH"]])
    entries = re.split(r"^\$ ", "".join(blocks(text, "console")).replace("\\\n", ""), flags=re.MULTILINE)[1:]
    assert entries
    for command, _, shown in (entry.partition("\n") for entry in entries):
        result = execute(["sh", "-c", f"{command} 2>&1"], folder, {"PATH": path})
        assert (result.returncode != 0) == bool(FAILS_ON_PURPOSE.search(shown)), result.stdout
        rest = " ".join(result.stdout.split())
        for piece in filter(None, (" ".join(each.split()) for each in shown.split("...\n"))):
            assert piece in rest, result.stdout
            rest = rest.partition(piece)[2]


def test_the_walkthrough(tmp_path):
    follow((ROOT / "docs/walkthrough.md").read_text(), "walkthrough", tmp_path)
    assert "They are frozen here" in (tmp_path / "gradblame-out/report.html").read_text()


@pytest.mark.parametrize("title", [title for title in RECIPES if title not in (TENSORBOARD, LIBTORCH)])
def test_recipe(tmp_path, title):
    follow(RECIPES[title], "recipes", tmp_path)


@pytest.mark.slow
def test_the_recipe_for_libtorch(tmp_path):
    follow(RECIPES[LIBTORCH], "recipes", tmp_path)


def test_tensorboard_gets_every_step(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    follow(RECIPES[TENSORBOARD], "recipes", tmp_path)
    rates = EventAccumulator(str(tmp_path / "runs")).Reload().Scalars("learning_rate/AdamW")
    assert [(each.step, each.value) for each in rates] == [(step, pytest.approx(0.001)) for step in range(1, 41)]
