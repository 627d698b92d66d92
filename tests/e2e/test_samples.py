"""Each sample gets its diagnosis, and its fix is healthy."""

import shutil
from pathlib import Path

import pytest
from harness import ROOT, blamed_line, record, torch_release

# Ranks, kind, cause, and text of the blamed line.
SAMPLES = {
    "gan_detach": (2, "unused-parameter", "detach", "fake.detach()"),
    "pooler_dropped": (2, "unused-parameter", "output-dropped", "self.pooler(states"),
    "teacher_not_frozen": (2, "unused-parameter", "no-grad", "with torch.no_grad()"),
    "frozen_network_wrapped": (2, "nothing-to-train", "requires-grad-off", "requires_grad_(False)"),
    "residual_in_place": (1, "inplace-modification", "inplace-op", "hidden += inputs"),
    "buffer_broadcast": (2, "inplace-modification", "buffer-broadcast", "tower(right)"),
    "fsdp_gan_lightning": (2, "fsdp-state", "output-hidden", "self.loss = "),
}


def run_sample(folder, name, *arguments):
    shutil.copy(ROOT / "samples/ranks.py", folder)
    source = (ROOT / "samples" / f"{name}.py").read_text()
    launched = {"TORCHELASTIC_RUN_ID": "none", "GROUP_RANK": 0}
    return record(folder, source, *arguments, ranks=SAMPLES[name][0], env=launched)


def test_every_sample_is_listed():
    assert {path.stem for path in Path(ROOT / "samples").glob("*.py")} == {*SAMPLES, "ranks"}


@pytest.mark.parametrize("name", SAMPLES)
def test_sample_is_diagnosed(tmp_path, name):
    if name == "buffer_broadcast" and torch_release() >= (2, 11):
        pytest.skip("this torch restores the version counters of broadcast buffers")
    _, kind, cause, text = SAMPLES[name]
    run = run_sample(tmp_path, name)
    assert run.result.returncode != 0
    (finding,) = run.problems()
    assert (finding["kind"], finding["cause"]["kind"]) == (kind, cause)
    line = blamed_line(finding["cause"])
    assert text in run.source.splitlines()[line - 1]
    assert f"error[{kind}]" in run.result.stderr
    assert f"train.py:{line}" in run.result.stderr


@pytest.mark.parametrize("name", SAMPLES)
def test_fixed_sample_is_healthy(tmp_path, name):
    run_sample(tmp_path, name, "--fixed").assert_healthy()
