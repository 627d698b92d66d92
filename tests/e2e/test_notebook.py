"""`gradblame.record()` in a real Jupyter kernel."""

import html

import pytest
from checking import MODEL, importable
from harness import TIME_LIMIT_S, environment, marked_lines
from jupyter_client.manager import start_new_kernel


@pytest.fixture
def cell(tmp_path):
    """Runs a cell, and returns what it shows by MIME type, or its error under "error"."""
    manager, client = start_new_kernel(
        startup_timeout=TIME_LIMIT_S, cwd=tmp_path, env=environment(IPYTHONDIR=tmp_path / "ipython", **importable())
    )

    def run(source):
        shown = {}

        def collect(message):
            content = message["content"]
            if message["msg_type"] == "error":
                shown["error"] = f"{content['ename']}: {content['evalue']}"
            shown.update(content.get("data", {}))

        client.execute_interactive(source, output_hook=collect, timeout=TIME_LIMIT_S)
        return shown

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_cut_in_an_earlier_cell_is_shown_with_its_source_and_then_mended(cell):
    source = MODEL.lstrip().replace("# CAUSE", "# CAUSE <b>")
    (line,) = marked_lines(source, "CAUSE")
    assert cell(source) == {}
    assert cell("import gradblame\nmodel = Net(cut=True)") == {}

    shown = cell("with gradblame.record() as run:\n    train(model)\nrun")
    text, _, page = shown["text/html"].partition("<iframe")
    for form in (shown["text/plain"], html.unescape(text)):
        assert f"--> In[1]:{line} in Net.forward" in form and "else x)  # CAUSE <b>" in form, form
    assert "<b>" not in text and "body.weight" in html.unescape(page)
    assert cell("run.findings[0].cause.location.file")["text/plain"] == "'In[1]'"
    assert cell("run.check()")["error"].startswith("CheckFailed:")

    assert cell("model.cut = False\nrun = gradblame.record().start()") == {}
    assert cell("train(model)") == {}
    assert cell("run.stop()\nrun.check(must_train=['*'])") == {}
