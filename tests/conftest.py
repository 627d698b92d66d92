import os
import signal
import sys
from pathlib import Path

import pytest

sys.path[:0] = [str(Path(__file__).parent / name) for name in ("e2e", "stand_in")]
pytest.register_assert_rewrite("harness", "checking", "marks", "recordings")


def pytest_addoption(parser):
    parser.addoption(
        "--live", type=int, metavar="N", help="run every Nth recorded test on torch, and leave out the rest"
    )
    parser.addoption("--device-thread", action="store_true", help="run each backward on autograd's device thread")
    parser.addoption("--gpu", action="store_true", help="run tests/gpu on real devices, and not on the stand-in")
    parser.addoption("--store", choices=["runs", "text"], help="store the runs that changed, or the kept reports, anew")


def pytest_collection_modifyitems(config, items):
    if every := config.getoption("live"):
        recorded = [item for item in items if item.get_closest_marker("recorded")]
        left_out = set(recorded) - set(recorded[::every])
        items[:] = [item for item in items if item not in left_out]


def recording_mode(config):
    return "live" if config.getoption("live") else config.getoption("store") or "replay"


@pytest.fixture(autouse=True)
def recording_of_this_test(request):
    import recordings

    recordings.current = recordings.Current(request.node.nodeid, recording_mode(request.config))


def pytest_configure():
    """`nohup` and a shell's `&` ignore these signals, and children would inherit that. They inherit no handler."""
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def device_thread(request, tmp_path_factory):
    import harness

    if request.config.getoption("device_thread"):
        harness.SETTINGS["LD_PRELOAD"] = harness.build_device_thread(tmp_path_factory.mktemp("device-thread"))


@pytest.fixture(scope="session", autouse=True)
def warm_python(request, device_thread):
    """Starts the server that `harness.record` forks its programs from, unless one is named already."""
    import harness

    replays = recording_mode(request.config) in ("replay", "text")
    needs_no_torch = replays and all(item.get_closest_marker("recorded") for item in request.session.items)
    has_own_server = all("cuda" in item.fixturenames for item in request.session.items)
    if needs_no_torch or has_own_server or os.environ.get(harness.WARM_SOCKET):
        yield
        return
    with harness.warm_server() as address:
        os.environ[harness.WARM_SOCKET] = address
        yield
        del os.environ[harness.WARM_SOCKET]


@pytest.fixture(scope="session")
def tagger(tmp_path_factory, warm_python):
    """The output folder of one run of `checking.TAGGER`. Tests only read it."""
    import checking
    import harness

    run = harness.record(tmp_path_factory.mktemp("tagger"), checking.TAGGER)
    assert run.result.returncode == 0, run.result.stderr
    return run.folder / "gradblame-out"
