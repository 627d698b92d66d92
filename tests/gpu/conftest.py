"""These tests run on the stand-in for CUDA, or with --gpu on real devices."""

import os
import textwrap
from dataclasses import dataclass
from pathlib import Path

import building
import harness
import pytest
from cpp_project import shared_folder

LAG_MS = 20


@dataclass
class Cuda:
    env: dict
    gpus: int
    is_real: bool

    def needs(self, gpus):
        if self.gpus < gpus:
            pytest.skip(f"needs {gpus} GPUs, and torch sees {self.gpus}")

    def record(self, folder, source, *arguments, lags=False, env=None, **options):
        env = self.env | {"STAND_IN_LAG_MS": LAG_MS if lags else 0} | (env or {})
        return harness.record(folder, source, *arguments, env=env, **options)

    def record_moved(self, folder, source, *arguments, **options):
        """Runs a program that was written for a CPU, with its lines where they were."""
        return self.record(folder, "import on_cuda; " + textwrap.dedent(source), *arguments, **options)

    def run_plain(self, folder, *arguments, ranks=1, env=None):
        """The program that was last recorded there, without gradblame."""
        command = harness.launcher(ranks, "train.py", *arguments, env=self.env)
        return harness.execute(command, folder, self.env | (env or {}))


@pytest.fixture(scope="session")
def cuda(request, tmp_path_factory):
    is_real = request.config.getoption("gpu")
    try:
        env = {} if is_real else building.environment_for(harness.PYTHON, shared_folder(tmp_path_factory, "stand-in"))
    except building.DoesNotFit as reason:
        pytest.skip(str(reason))
    search_path = [str(Path(__file__).parent / "programs"), env.get("PYTHONPATH") or os.environ.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    asked = harness.execute([harness.PYTHON, "-c", "import torch; print(torch.cuda.device_count())"], harness.ROOT, env)
    assert asked.returncode == 0, asked.stderr
    if int(asked.stdout) == 0:
        pytest.skip("torch sees no GPU")
    with harness.warm_server(env) as address:
        yield Cuda(env | {harness.WARM_SOCKET: address}, int(asked.stdout), is_real)


@pytest.fixture
def stand_in(cuda):
    if cuda.is_real:
        pytest.skip("only the stand-in can show this")
    return cuda


@pytest.fixture(params=[False, True], ids=["prompt", "lagging"])
def lags(request):
    """Whether the host runs steps ahead of the device."""
    return request.param
