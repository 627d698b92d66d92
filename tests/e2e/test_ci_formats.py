"""SARIF, Markdown, GitHub's annotations, and the published JSON schemas."""

import json
import shutil
from urllib.parse import unquote

import jsonschema
import pytest
from checking import MODEL, TAGGER, allowance, assert_valid
from harness import ROOT, gradblame, marked_lines, record
from markdown_it import MarkdownIt

SUBFOLDER = "src/训练, 100%"
(CAUSE,) = marked_lines(TAGGER, "CAUSE")


@pytest.fixture
def checkout(tmp_path, tagger):
    """The run was recorded elsewhere; here its program lies at the root of a repository."""
    (tmp_path / ".git").mkdir()
    (tmp_path / "train.py").write_text(TAGGER)
    shutil.copytree(tagger, tmp_path / "gradblame-out")
    return tmp_path


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A run in a subfolder, whose names and source would be markup in each format."""
    root = tmp_path_factory.mktemp("repository")
    (root / ".git").mkdir()
    (root / SUBFOLDER).mkdir(parents=True)
    source = MODEL.replace("# CAUSE", "# CAUSE ``` <b>") + (
        "model = Net(cut=True)\n"
        "model.register_parameter('a|<img src=x>[l](u){0}\\n::error::*b*', nn.Parameter(torch.ones(1)))\n"
        "train(model)\n"
    )
    record(root / SUBFOLDER, source)
    return root


def sarif(folder, *words):
    log = json.loads(gradblame(*words, "--format", "sarif", folder=folder).stdout)
    assert log["version"] == "2.1.0"
    (run,) = log["runs"]
    assert {result["ruleId"] for result in run["results"]} == {rule["id"] for rule in run["tool"]["driver"]["rules"]}
    return run


def test_the_schemas_are_schemas():
    for name in ("report", "check"):
        schema = json.loads((ROOT / f"docs/schemas/{name}.schema.json").read_text())
        jsonschema.Draft202012Validator.check_schema(schema)


def test_reports_keep_to_their_schema(tmp_path, checkout):
    killed = "import os\ntry:\n    Net()(torch.ones(4)).exp().add_(1).backward()\nfinally:\n    os.kill(os.getpid(), 9)"
    (tmp_path / "killed").mkdir()
    report = record(tmp_path / "killed", MODEL + killed).report()
    assert "victim" in report["findings"][0] and "last_seen" in report["ranks"][0]
    assert_valid(report, "report")
    assert_valid(json.loads(gradblame("report", "--format", "json", folder=checkout).stdout), "report")
    with pytest.raises(jsonschema.ValidationError):
        assert_valid(report | {"ranks": [report["ranks"][0] | {"undescribed": 1}]}, "report")


@pytest.mark.parametrize("command", ["report", "check"])
def test_sarif_marks_the_expression_in_letters(checkout, command):
    result = next(each for each in sarif(checkout, command)["results"] if each["properties"]["cause"] == "detach")
    place = result["locations"][0]["physicalLocation"]
    assert (result["level"], place["artifactLocation"]["uri"]) == ("warning", "train.py")
    region = place["region"]
    assert region["startLine"] == CAUSE
    if "startColumn" in region:  # Python has columns from 3.11 on.
        marked = TAGGER.splitlines()[CAUSE - 1][region["startColumn"] - 1 : region["endColumn"] - 1]
        assert marked == "self.编码器(self.embedding(x)).detach()"


@pytest.mark.parametrize("here", [".", SUBFOLDER])
def test_sarif_paths_start_at_the_repository(awkward, here):
    results = sarif(awkward / here, "check", awkward / SUBFOLDER / "gradblame-out")["results"]
    (uri,) = {each["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] for each in results}
    assert uri.isascii() and " " not in uri and unquote(uri) == f"{SUBFOLDER}/train.py"


def test_sarif_leaves_out_what_is_allowed_and_admits_what_was_not_judged(checkout):
    run = sarif(checkout, "check", "--expect", allowance("*"))
    assert [result["level"] for result in run["results"]] == ["note"]
    assert run["invocations"][0]["executionSuccessful"]
    assert not sarif(checkout, "check", "no-such-folder")["invocations"][0]["executionSuccessful"]


def test_markdown_keeps_the_users_text_as_text(awkward):
    text = gradblame("check", "--format", "markdown", folder=awkward / SUBFOLDER).stdout
    page = MarkdownIt("commonmark").enable("table").render(text)
    assert page.startswith("<h2>gradblame: check failed: 2 warnings")
    assert (page.count("<td>"), page.count("<pre>")) == (8, 2)
    assert "<td>a|&lt;img src=x&gt;[l](u){0}" in page and "``` &lt;b&gt;" in page
    assert not any(tag in page for tag in ("<img", "<a ", "<b>", "<em>"))


def test_annotations_escape_the_users_text(awkward):
    shown = gradblame("check", folder=awkward / SUBFOLDER, env={"GITHUB_ACTIONS": "true"}).stdout
    commands = [line for line in shown.splitlines() if line.lstrip().startswith("::")]
    assert len(commands) == 2
    assert all(line.startswith("::error file=src/训练%2C 100%25/train.py,line=") for line in commands)


def test_in_github_actions_check_annotates_and_adds_to_the_summary(checkout):
    (checkout / "gradblame.toml").write_text(allowance("pooler.*", "gone.*"))
    summary = checkout / "summary.md"
    summary.write_text("An earlier step.\n")
    assert "::" not in gradblame("check", folder=checkout, env={"GITHUB_STEP_SUMMARY": summary}).stdout
    result = gradblame("check", folder=checkout, env={"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": summary})
    places = [line.partition(",title")[0] for line in result.stdout.splitlines() if line.startswith("::")]
    assert places == [f"::error file=train.py,line={CAUSE}", "::warning file=gradblame.toml,line=3"]
    assert summary.read_text().startswith("An earlier step.\n\n## gradblame: check failed")
    assert summary.read_text().count("## gradblame") == 1


def test_with_an_output_file_the_log_still_gets_the_text(checkout):
    result = gradblame("check", "--format", "sarif", "-o", "out.sarif", folder=checkout)
    assert result.returncode == 1 and f"--> train.py:{CAUSE}" in result.stdout
    assert len(json.loads((checkout / "out.sarif").read_text())["runs"][0]["results"]) == 3


def test_the_documented_workflow_is_the_samples():
    workflow = (ROOT / "samples/checked_project/.github/workflows/gradients.yml").read_text()
    assert workflow in (ROOT / "docs/ci.md").read_text()
