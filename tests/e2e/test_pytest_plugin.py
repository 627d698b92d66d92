"""The plugin, inside a pytest of its own."""

import importlib.metadata
import shutil
import sys
from xml.etree import ElementTree

import pytest
from checking import MODEL, allowance, importable, run_python
from harness import PYTHON, ROOT, execute, marked_lines

pytestmark = pytest.mark.skipif(sys.executable != PYTHON, reason="the other Python need not have pytest")

PLUGIN = ["-p", "gradblame.pytest_plugin", "-p", "no:cacheprovider", "--strict-markers"]
ONLY_NAMED_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
BLAME = f"--> model.py:{min(marked_lines(MODEL, 'CAUSE'))} "

SUITE = """
import pytest, torch
from model import Net, train

@pytest.fixture(scope="module")
def shared():
    return Net(cut=True)

@pytest.fixture
def frozen():
    model = Net()
    model.body.requires_grad_(False)
    return model

@pytest.mark.gradblame
def test_healthy():
    train(Net())

@pytest.mark.gradblame
def test_cut(shared):
    train(shared)

@pytest.mark.gradblame(allow=[{"kind": "unused-parameter", "parameters": ["body.*"]}])
def test_allowed():
    train(Net(cut=True))

@pytest.mark.gradblame(must_train=["*"])
def test_frozen(frozen):
    train(frozen)

@pytest.mark.gradblame
def test_marked_without_training():
    pass

@pytest.mark.gradblame(must_trian=["*"])
def test_misspelt():
    train(Net())

@pytest.mark.gradblame
def test_raises():
    Net()(torch.ones(4)).exp().add_(1).backward()

@pytest.mark.gradblame
def test_skips():
    pytest.skip()

@pytest.mark.gradblame(False)
def test_exempt():
    train(Net(cut=True))

def test_unmarked_cut():
    train(Net(cut=True))

def test_unmarked_without_training():
    Net()(torch.ones(4))
"""
MARKED_FAILURES = {"test_cut", "test_frozen", "test_marked_without_training", "test_misspelt", "test_raises"}

SPAWNING = """
import time
import pytest, torch
from model import Net, train

def rank_main(rank, store, cut):
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    train(torch.nn.parallel.DistributedDataParallel(Net(cut), find_unused_parameters=True))
    torch.distributed.destroy_process_group()
    time.sleep(0.2)

@pytest.mark.gradblame
@pytest.mark.parametrize(("method", "cut"), [("fork", False), ("fork", True), ("spawn", True)])
def test_ranks(tmp_path, method, cut):
    torch.multiprocessing.start_processes(rank_main, (tmp_path / "store", cut), nprocs=2, start_method=method)
"""


def run_pytest(folder, suite, *options):
    """The message of each test that failed, by name, and all that was printed."""
    (folder / "test_suite.py").write_text(suite)
    arguments = [*PLUGIN, "--junitxml=results.xml", f"--basetemp={folder / 'tmp'}", *options]
    main = "import pytest, sys\nif __name__ == '__main__':\n    sys.exit(pytest.main())"
    result = run_python(folder, main, *arguments, env=ONLY_NAMED_PLUGINS)
    cases = list(ElementTree.parse(folder / "results.xml").iter("testcase"))
    assert cases and all(case.find("error") is None for case in cases), result.stdout + result.stderr
    failures = {case.get("name"): case.findtext("failure") for case in cases if case.find("failure") is not None}
    assert result.returncode == int(bool(failures))
    return failures, result.stdout


def test_a_marked_test_fails_with_the_diagnosis(tmp_path):
    failures, printed = run_pytest(tmp_path, SUITE)
    assert set(failures) == MARKED_FAILURES, printed
    assert BLAME in failures["test_cut"]
    assert "model.body.requires_grad_(False)" in failures["test_frozen"]
    assert "nothing was recorded" in failures["test_marked_without_training"]
    assert "Did you mean `must-train`?" in failures["test_misspelt"]
    assert "inplace operation" in failures["test_raises"] and "error[inplace-modification]" in printed


def test_the_option_checks_every_test_that_trains(tmp_path):
    (tmp_path / "gradblame.toml").write_text('must-train = ["in_another_model.*"]\n' + allowance("body.bias"))
    failures, printed = run_pytest(tmp_path, SUITE, "--gradblame", "-k", "unmarked or exempt or healthy")
    assert set(failures) == {"test_unmarked_cut"}, printed
    assert "but not body.weight" in " ".join(failures["test_unmarked_cut"].split())


def test_ranks_that_a_test_starts_are_judged(tmp_path):
    failures, printed = run_pytest(tmp_path, SPAWNING)
    assert set(failures) == {"test_ranks[fork-True]", "test_ranks[spawn-True]"}, printed
    assert all(BLAME in message and "ranks 0-1" in message for message in failures.values()), printed


def test_the_samples_test_passes(tmp_path):
    shutil.copytree(ROOT / "samples/checked_project", tmp_path / "sample")
    failures, printed = run_pytest(tmp_path / "sample", "")
    assert failures == {} and "1 passed" in printed


def test_unasked_it_imports_neither_torch_nor_the_api(tmp_path):
    loaded = "sorted(name for name in sys.modules if name.split('.')[0] in ('torch', 'gradblame'))"
    suite = f"import sys\ndef test_loaded():\n    assert {loaded} == ['gradblame', 'gradblame.pytest_plugin']"
    (tmp_path / "test_suite.py").write_text(suite)
    result = execute([sys.executable, "-m", "pytest", *PLUGIN], tmp_path, importable() | ONLY_NAMED_PLUGINS)
    assert result.returncode == 0, result.stdout


def test_pytest_finds_the_installed_plugin_by_itself(tmp_path):
    if not any(importlib.metadata.distributions(name="gradblame")):
        pytest.skip("gradblame is built, but not installed")
    assert "--gradblame" in execute([sys.executable, "-m", "pytest", "--help"], tmp_path).stdout
