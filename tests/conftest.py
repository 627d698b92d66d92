import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent / "e2e"))
pytest.register_assert_rewrite("harness", "checking")


def pytest_configure():
    """`nohup` and a shell's `&` ignore these signals, and children would inherit that. They inherit no handler."""
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def warm_python():
    """Starts the server that `harness.record` forks its programs from, unless one is named already."""
    import harness

    if os.environ.get(harness.WARM_SOCKET):
        yield
        return
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "socket")
        server = harness.start([harness.PYTHON, harness.WARM_PYTHON, "--serve", address], folder)
        assert server.stdout.readline() == "ready\n", server.stderr.read()
        os.environ[harness.WARM_SOCKET] = address
        yield
        del os.environ[harness.WARM_SOCKET]
        server.kill()
        server.wait()


@pytest.fixture(scope="session")
def tagger(tmp_path_factory, warm_python):
    """The output folder of one run of `checking.TAGGER`. Tests only read it."""
    import checking
    import harness

    run = harness.record(tmp_path_factory.mktemp("tagger"), checking.TAGGER)
    assert run.result.returncode == 0, run.result.stderr
    return run.folder / "gradblame-out"
