"""What traces and reports hold of the program's source: what is needed, what ran, and for whom."""

import json
import stat

import pytest
from checking import MODEL, importable, run_python
from harness import blamed_line, execute, gradblame, launcher, record

# Every literal that holds "secret", and the number, stands on a line that runs no op.
WITH_KEYS = '''\
"""The first secret."""
import os, sys, torch
TOKEN = "secret-at-top"  # secret-in-comment
PIN = 73519046
HOSTS = [
    "secret-in-list",
]
URL = TOKEN + "secret-in-sum"
os.environ["KEY"] = """secret-over
secret-lines"""

class Settings:
    password = 'secret-in-class'

def never_called():
    return "secret-elsewhere"

def main(default="secret-default"):
    key = f"secret-in-main {PIN}"
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for step in range(2):
        with torch.set_grad_enabled(sys.argv[1] == "healthy"):  # CAUSE
            remark = "secret-in-block"
            hidden = net[0](torch.ones(4))
        net[1](hidden).sum().backward()
        optimizer.step()
LAST = "secret-after-function"
if __name__ == "__main__": main()
AFTER = "secret-after-call"
'''


def traces(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*.gbt"))


@pytest.mark.parametrize("health", ["healthy", "broken"])
def test_no_key_is_in_a_trace_or_a_report(tmp_path, health):
    run = record(tmp_path, WITH_KEYS, health)
    run.assert_healthy() if health == "healthy" else run.assert_blames("unused-parameter", "no-grad")
    stored = traces(tmp_path)
    assert b"net[1](hidden).sum().backward()" in stored
    assert [part for part in (b"secret", b"73519046", b"PIN =") if part in stored] == []
    for shape in ("text", "json", "html", "markdown", "sarif", "svg", "dot"):
        shown = gradblame("report", "--format", shape, folder=tmp_path).stdout
        assert shown and [part for part in ("secret", "73519046", "remark = ", "for step") if part in shown] == [], (
            shape
        )


CALLERS = """
import torch
def load(name, token):
    return torch.nn.ModuleDict({"body": torch.nn.Linear(4, 4), "head": torch.nn.Linear(4, 1)})
net = load("model", token="secret-of-caller")  # secret-in-comment
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for row in ["1", "2", "3", "secret" + " row"]:
    if row != "secret-in-condition" and len(row) != 73519046:
        hidden = net["body"](torch.full((1, 4), float(row)))
        hidden = hidden.detach() if row != "shown text" else hidden  # CAUSE
    net["head"](hidden).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def output_of(folder):
    shown = [gradblame("report", "--format", shape, folder=folder).stdout.encode() for shape in ("json", "sarif")]
    return b"".join(shown + [path.read_bytes() for path in (folder / "gradblame-out").rglob("*.*") if path.is_file()])


def test_only_the_literals_that_a_finding_shows_are_kept(tmp_path):
    run = record(tmp_path, CALLERS.replace('"secret" + " row"', '"4"'))
    (tmp_path / "train.py").unlink()
    assert (
        '"shown text" else hidden  # CAUSE'
        in run.assert_blames("unused-parameter", "detach")["cause"]["location"]["source"]
    )
    assert [part for part in (b"secret", b"73519046") if part in output_of(tmp_path)] == []
    assert b"shown text" not in traces(tmp_path)


def test_without_source_no_text_of_the_programs_exception_is_kept(tmp_path):
    run = record(tmp_path, CALLERS, options=["--no-source"])
    assert run.problems() and b"ValueError" in traces(tmp_path) and b"secret" not in output_of(tmp_path)


def test_a_report_opens_the_source_only_when_asked_and_only_as_it_ran(tmp_path):
    record(tmp_path, CALLERS)
    (quotes,) = tmp_path.rglob("*.quotes")
    for change, options, is_shown in (("", [], False), ("\n", ["--quote"], False), ("", ["--quote"], True)):
        quotes.write_text("damaged")
        (tmp_path / "train.py").write_text(CALLERS + change)
        shown = gradblame("report", *options, folder=tmp_path).stdout
        assert ('"shown text"' if is_shown else '"**********"') in shown


@pytest.mark.parametrize(("file", "folder", "expected"), [(0o644, 0o755, 0o644), (0o600, 0o755, 0o600),
                                                          (0o640, 0o755, 0o640), (0o644, 0o700, 0o600)])  # fmt: skip
def test_a_trace_and_its_page_are_no_more_readable_than_the_source(tmp_path, file, folder, expected):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text(MODEL + "train(Net())")
    (tmp_path / "code/train.py").chmod(file)
    (tmp_path / "code").chmod(folder)
    command = ["sh", "-c", 'umask 022; exec "$@"', "-", *launcher(1, "code/train.py", cold=True)]
    gradblame("run", "--", *command, folder=tmp_path)
    trace, page = (stat.S_IMODE(next(tmp_path.rglob(name)).stat().st_mode) for name in ("*.gbt", "report.html"))
    assert trace == expected and page & ~expected == 0


def test_record_and_pytest_can_leave_the_source_out(tmp_path):
    program = """
    import gradblame
    from model import Net, train
    with gradblame.record("out", source=False) as run:
        train(Net(cut=True))
    print(run.findings[0].cause.kind, run.findings[0].cause.location.source)
    """
    assert run_python(tmp_path, program).stdout == "detach None\n"
    assert b"x.detach()" not in traces(tmp_path)
    test = "import pytest, model\n@pytest.mark.gradblame({})\ndef test_it():\n    model.train(model.Net(cut=True))\n"
    for marker, option in (("source=False", "-q"), ("", "--gradblame-no-source")):
        (tmp_path / "test_it.py").write_text(test.format(marker))
        (tmp_path / "main.py").write_text(f"import pytest\npytest.main([{option!r}, '-p', 'no:cacheprovider'])")
        shown = execute(launcher(1, "main.py"), tmp_path, importable()).stdout
        assert "unused-parameter" in shown and "x.detach()" not in shown, shown


EDITS = """
import importlib, torch
TEXT = '''def warm_up(net):
    return net[0](torch.ones(2))

def loss_of(net):
    hidden = net[0](torch.ones(2))
    hidden = hidden.detach()
    return net[1](hidden).sum()
'''
def save(text):
    with open("helper.py", "w") as file:
        file.write(text)

net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
{}
helper.loss_of(net).backward()
optimizer.step()
"""


@pytest.mark.parametrize(
    ("actions", "line", "shown"),
    [
        ("import helper\nsave('\\n' + TEXT)", 6, False),
        ("import helper\nsave(TEXT.replace('detach', 'double'))", 6, False),
        ("import helper\nsave(TEXT + 'def unfinished(')", 6, False),
        ("import helper\nsave(TEXT + 'MORE = 1')", 6, True),
        ("import helper\nhelper.warm_up(net)\nsave('\\n' + TEXT)", 6, True),
        ("save('\\n' + TEXT)\nimport helper", 7, True),
        ("import helper\nhelper.warm_up(net)\nsave('\\n' + TEXT)\nimportlib.reload(helper)", 7, True),
    ],
    ids=["moved", "reworded", "half typed", "added below", "after its first op", "before its import", "reloaded"],
)
def test_a_file_that_is_saved_during_the_run_is_quoted_as_it_ran_or_not_at_all(tmp_path, actions, line, shown):
    (tmp_path / "helper.py").write_text(EDITS.split("'''")[1])
    program = EDITS.format("import builtins; builtins.torch = torch\n" + actions)
    run = record(tmp_path, program, env={"PYTHONDONTWRITEBYTECODE": "1"})
    (finding,) = run.problems()
    assert blamed_line(finding["cause"], "helper.py") == line
    assert finding["cause"]["location"].get("source") == ("    hidden = hidden.detach()" if shown else None)
    assert ("saved after it was loaded" in run.result.stderr) == (not shown)


@pytest.mark.core
def test_positions_are_those_that_python_reports(tmp_path):
    program = """
import json, random, sys, torch, traceback
chance = random.Random(0)
def statement():
    padding, gap = " " * chance.choice([0, 3, 90, 300]), "\\n" * chance.choice([0, 0, 1, 70])
    return gap + chance.choice([f"x = {padding}x + 1", f"x = (x{gap} +{padding} 1)", "x = x.relu()"]) + "\\n"
text = "".join(statement() for _ in range(400)) + "x = (x\\n" + " " * 200 + ".exp()).add_(1)\\nx.sum().backward()\\n"
code = compile(text, "generated.py", "exec")
try:
    exec(code, {"x": torch.ones(2, requires_grad=True)})
except RuntimeError as error:
    last = traceback.extract_tb(error.__traceback__)[1]
    position = [last.lineno, getattr(last, "colno", None), getattr(last, "end_colno", None)]
try:  # The line of a call that spans several depends on the Python.
    exec(compile(text.replace("add_(1)", "add_(())"), "generated.py", "exec"), {"x": torch.ones(2)})
except TypeError as error:
    print(json.dumps([traceback.extract_tb(error.__traceback__)[1].lineno, *position]))
"""
    run = record(tmp_path, program)
    write, line, column, end = json.loads(run.result.stdout)
    (finding,) = run.problems()
    needed = finding["story"][-1]["location"]
    assert (needed["line"], finding["cause"]["location"]["line"]) == (line, write)
    assert column is None or (needed["column"], needed["end_column"]) == (column + 1, end + 1)
