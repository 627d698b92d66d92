"""The distributed samples on CUDA, with NCCL and as many ranks as there are GPUs for, up to two."""

import shutil

import pytest
from harness import ROOT, blamed_line, free_port
from test_samples import SAMPLES

ON_CUDA = ["gan_detach", "pooler_dropped", "teacher_not_frozen", "frozen_network_wrapped"]


@pytest.mark.parametrize("name", ON_CUDA)
def test_sample_is_diagnosed_and_its_fix_is_healthy(cuda, tmp_path, name):
    _, kind, cause, text = SAMPLES[name]
    shutil.copy(ROOT / "samples/ranks.py", tmp_path)
    source = (ROOT / "samples" / f"{name}.py").read_text()

    def run(*arguments):
        alone = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        return cuda.record(tmp_path, source, "--cuda", *arguments, ranks=min(cuda.gpus, 2), env=alone)

    (finding,) = run().problems()
    assert (finding["kind"], finding["cause"]["kind"]) == (kind, cause)
    assert text in source.splitlines()[blamed_line(finding["cause"]) - 1]
    run("--fixed").assert_healthy()
