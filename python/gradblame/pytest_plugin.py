"""pytest loads this in every project that has gradblame installed, so it only asks whether any test wants it."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradblame")
    group.addoption(
        "--gradblame", action="store_true", help="fail each test whose training has a gradient bug, with the diagnosis"
    )
    group.addoption("--gradblame-no-source", action="store_true", help="keep source text out of traces and diagnoses")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "gradblame(enabled=True, source=True, **expectations): record this test and fail it on a gradient bug. "
        "The keywords are those of gradblame.Run.check().",
    )


def pytest_collection_finish(session: pytest.Session) -> None:
    asked = session.config.getoption("gradblame") or any(item.get_closest_marker("gradblame") for item in session.items)
    if not asked or session.config.pluginmanager.has_plugin("gradblame-checks"):
        return
    if int(pytest.__version__.split(".")[0]) < 8:
        raise pytest.UsageError(f"gradblame needs pytest 8 or later, and this is {pytest.__version__}")
    from ._pytest_checks import Checks

    session.config.pluginmanager.register(Checks(), "gradblame-checks")
