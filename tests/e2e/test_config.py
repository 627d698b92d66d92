"""Finding gradblame.toml, reading it however it was saved, and what a mistake in it gets."""

import re
from pathlib import Path

import pytest
from checking import allowance, verdict
from harness import GRADBLAME, ROOT, finish, gradblame, start

GOLDEN = (ROOT / "tests/data/configs/gradblame.toml").read_text(encoding="utf-8")
AS_PYPROJECT = "[tool.gradblame]\n" + GOLDEN.replace("[[allow]]", "[[tool.gradblame.allow]]")


def reasons(judged):
    assert (judged["outcome"], judged["unused_allowances"]) == ("passed", [])
    return sorted((each["line"], each["reason"]) for finding in judged["findings"] for each in finding["allowed_by"])


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(GOLDEN.encode(), id="clean"),
        pytest.param(GOLDEN.encode("utf-8-sig"), id="bom"),
        pytest.param(GOLDEN.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(GOLDEN.replace("\n", "\r\n").encode("utf-16"), id="powershell"),
        pytest.param(GOLDEN.rstrip().encode(), id="no-last-line-end"),
        pytest.param(GOLDEN.replace('"', "'").replace(" = ", "\t=").encode(), id="single-quotes-and-tabs"),
    ],
)
def test_the_golden_file_reads_the_same_however_it_is_saved(tmp_path, tagger, saved):
    (tmp_path / "gradblame.toml").write_bytes(saved)
    assert reasons(verdict(tmp_path, tagger)) == [
        (8, "the tagger reads token states only"),
        (13, "проверено: the encoder is trained elsewhere"),
    ]


def test_the_nearest_file_above_counts_and_other_tools_files_do_not(tmp_path, tagger):
    inner = tmp_path / "プロジェクト/src"
    inner.mkdir(parents=True)
    (tmp_path / "gradblame.toml").write_text("not read")
    (inner.parent / "pyproject.toml").write_text(AS_PYPROJECT)
    (inner / "pyproject.toml").write_text("[tool.other\n")
    judged = verdict(inner, tagger)
    assert (judged["config"], len(reasons(judged))) == ("../pyproject.toml", 2)


def test_two_files_in_one_folder_are_refused(tmp_path, tagger):
    (tmp_path / "gradblame.toml").write_text(GOLDEN)
    (tmp_path / "pyproject.toml").write_text(AS_PYPROJECT)
    result = gradblame("check", tagger, folder=tmp_path)
    assert result.returncode == 2 and "both gradblame.toml and pyproject.toml" in result.stderr
    assert verdict(tmp_path, tagger, "--config", "pyproject.toml")["outcome"] == "passed"


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        ('\nmust_train = ["*"]', 2, "Did you mean `must-train`?"),
        ("colour = true", 1, "The choices are fail-on, strict"),
        ('[[allow]]\nkind = "unused-parameter"\nparameter = ["a"]', 3, "Did you mean `parameters`?"),
        ('[[allow]]\nkind = "unused-parameters"', 2, "Did you mean `unused-parameter`?"),
        ('[[allow]]\nkind = "unused-parameter"\nparameters = "a.*"', 3, 'parameters = ["a.*"]'),
        ('[[allow]]\nkind = "unused-parameter"\nparameters = []', 3, "`parameters` is empty"),
        ('[[allow]]\nkind = "unused-parameter"\nstrict = true', 3, "Move it above the first [[allow]]"),
        ('[[allow]]\nkind = "unused-parameter"\nat-most = "2"', 3, "a whole number"),
        ('\n[[allow]]\nparameters = ["a"]', 2, "has no `kind`"),
        ('[[allow]]\nkind = "unused-parameter"\ncause = "detatch"', 3, "Did you mean `detach`?"),
        ('[allow]\nkind = "unused-parameter"', 1, "in double brackets"),
        ('kind = "unused-parameter"', 1, "put [[allow]] above it"),
        ("[tool.gradblame]\nstrict = true", 1, "Only pyproject.toml has"),
        ('strict = "true"', 1, "without quotes"),
        ('fail-on = "warn"', 1, "Did you mean `warning`?"),
        ('accept-not-judged = ["missing-rank"]', 1, 'cannot be "missing-rank"'),
        ("\n\nfail-on = \u201cerror\u201d", 3, "Use straight quotes"),
        ('must-train = ["a" "b"]', 1, "a list has commas"),
        ("strict = true\nstrict = false", 2, "State each key once"),
        ("strict: true", 1, 'key = "value"'),
    ],
)
def test_a_mistake_gets_its_line_and_a_suggestion(tmp_path, tagger, text, line, advice):
    (tmp_path / "gradblame.toml").write_text(text)
    result = gradblame("check", tagger, folder=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith(f"gradblame: gradblame.toml:{line}: ") and advice in result.stderr


@pytest.mark.parametrize(
    "heading",
    ["tools.gradblame", "tool.GradBlame", "tool.grad-blame", "tool.gradblam", "gradblame", '"tool.gradblame"'],
)
def test_a_misspelt_section_is_not_ignored(tmp_path, tagger, heading):
    (tmp_path / "pyproject.toml").write_text(f'[project]\nname = "x"\n[{heading}]\nmust-train = ["*"]\n')
    result = gradblame("check", tagger, "--fail-on=error", folder=tmp_path)
    assert result.returncode == 2
    assert result.stderr.startswith("gradblame: pyproject.toml:3: ") and "[tool.gradblame]" in result.stderr


@pytest.mark.parametrize("name", [".gradblame.toml", "GradBlame.toml", "grad-blame.toml", "gradblame.toml.txt"])
def test_a_misnamed_file_is_not_ignored(tmp_path, tagger, name):
    (tmp_path / name).write_text(GOLDEN)
    result = gradblame("check", tagger, "--fail-on=error", folder=tmp_path)
    assert result.returncode == 2 and f"does not read {name}. Name it gradblame.toml" in result.stderr
    assert verdict(tmp_path, tagger, "--config", name)["outcome"] == "passed"


def test_a_named_file_must_have_the_table_unless_it_is_about_to_get_it(tmp_path, tagger):
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "x"\n')
    result = gradblame("check", tagger, "--config=pyproject.toml", folder=tmp_path)
    assert result.returncode == 2 and "has no [tool.gradblame]" in result.stderr
    assert gradblame("check", tagger, "--config=pyproject.toml", "--write-baseline", folder=tmp_path).returncode == 0


TOML_1_1 = (
    '[project]\ndependencies = ["gradblame"]\n[tool.other]\nsource = {\n  at = 07:30,\n  colour = "\\e\\x41",\n}\n'
)


@pytest.mark.parametrize(
    ("text", "config"),
    [(TOML_1_1, None), (TOML_1_1 + AS_PYPROJECT, "pyproject.toml"), (TOML_1_1 + "[tool.broken\n", None)],
    ids=["alone", "with ours", "broken"],
)
def test_other_tools_tables_do_not_matter(tmp_path, tagger, text, config):
    (tmp_path / "pyproject.toml").write_text(text)
    assert verdict(tmp_path, tagger)["config"] == config


@pytest.mark.parametrize("words", [["report"], ["check", "--fail-on=error"], ["why", "head.*"], ["--help"]])
def test_output_that_is_lost_is_a_failure(tagger, words):
    with open("/dev/full", "w") as full:
        result = finish(start([GRADBLAME, *words], tagger.parent, stdout=full))
    assert result.returncode == 2 and "cannot write to standard output" in result.stderr


def test_run_reads_the_file_before_it_starts_the_command(tmp_path):
    (tmp_path / "gradblame.toml").write_text("strct = true")
    result = gradblame("run", "--check", "--", "touch", "started", folder=tmp_path)
    assert result.returncode == 2 and "Did you mean `strict`?" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["gradblame.toml"]


def test_every_documented_kind_and_cause_can_be_allowed(tmp_path, tagger):
    kinds = [page.stem for page in (ROOT / "docs/findings").glob("[a-z]*.md")]
    causes = re.findall(r"^- `([a-z-]+)`:", "".join(map(Path.read_text, ROOT.glob("docs/findings/*.md"))), re.MULTILINE)
    allowances = [allowance(kind=kind) for kind in kinds] + [allowance(cause=cause) for cause in causes]
    (tmp_path / "gradblame.toml").write_text("".join(allowances))
    assert verdict(tmp_path, tagger)["outcome"] == "passed"
