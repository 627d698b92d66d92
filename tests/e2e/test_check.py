"""`gradblame check`: its exit codes, allowances, rules for parameters, and baselines."""

import shutil

import pytest
from checking import ENCODER, MODEL, POOLER, TAGGER, allowance, failing, verdict
from harness import ROOT, blamed_line, gradblame, launcher, marked_lines, record

CUT = ("unused-parameter", "detach", ENCODER)
DROPPED = ("unused-parameter", "output-dropped", POOLER)
BOTH_ALLOWED = allowance("编码器.*", "pooler.*")


@pytest.fixture
def check(tmp_path, tagger):
    """Judges the tagger's run by a gradblame.toml with this text."""

    def judge(config, *options):
        (tmp_path / "gradblame.toml").write_text(config)
        return verdict(tmp_path, tagger, *options)

    return judge


def gaps(judged):
    return [gap["kind"] for gap in judged["not_judged"]]


def test_the_sample_goes_red_on_a_detach_and_green_with_an_allowance(tmp_path):
    project = shutil.copytree(ROOT / "samples/checked_project", tmp_path / "project")
    command = ["run", "--check", "--steps", "3", "--", *launcher(1)]
    healthy = gradblame(*command, folder=project)
    assert healthy.returncode == 0, healthy.stderr
    assert "check passed: nothing unexpected in 3 backward passes" in healthy.stderr

    model = (project / "model.py").read_text().replace("self.head(states)", "self.head(states.detach())  # CAUSE")
    (project / "model.py").write_text(model)
    broken = gradblame(*command, folder=project)
    assert broken.returncode == 1
    assert f"--> model.py:{marked_lines(model, 'CAUSE').pop()} " in broken.stderr

    with (project / "gradblame.toml").open("a") as config:
        config.write(allowance("encoder.context.*"))
    assert verdict(project)["outcome"] == "passed"


def test_warnings_fail_and_notes_do_not(check):
    judged = check("")
    assert failing(judged) == [CUT, DROPPED]
    assert [each["finding"]["kind"] for each in judged["findings"] if each["standing"] != "fails"] == ["idle-parameter"]


@pytest.mark.parametrize(
    ("config", "options", "kinds"),
    [
        ("", ["--fail-on", "error"], []),
        ('fail-on = "error"', [], []),
        ('fail-on = "error"', ["--fail-on", "warning"], ["unused-parameter"] * 2),
        (BOTH_ALLOWED, ["--fail-on", "note"], ["idle-parameter"]),
        (BOTH_ALLOWED, ["--strict"], ["idle-parameter"]),
        ("strict = true\n" + BOTH_ALLOWED, [], ["idle-parameter"]),
        (BOTH_ALLOWED + allowance("expert.*", kind="idle-parameter"), ["--strict"], []),
        (BOTH_ALLOWED, ["--no-config"], ["unused-parameter"] * 2),
        (allowance("pooler.*"), ["--expect", allowance("编码器.*")], []),
    ],
)
def test_levels_and_options(check, config, options, kinds):
    assert [kind for kind, _, _ in failing(check(config, *options))] == kinds


@pytest.mark.parametrize(
    ("config", "left"),
    [
        (BOTH_ALLOWED, []),
        (allowance("pooler.*"), [CUT]),
        (allowance("编码器.*", "pooler.weight"), [("unused-parameter", "output-dropped", ["pooler.bias"])]),
        (allowance("*.weight") + allowance("*.bias"), []),
        (allowance("pooler"), [CUT, DROPPED]),
        (allowance("*", kind="optimizer-mismatch"), [CUT, DROPPED]),
        (allowance(cause="detach"), [DROPPED]),
        (allowance(file="train.py", function="forward"), []),
        (allowance(file="rain.py"), [CUT, DROPPED]),
        (allowance(function="__init__"), [CUT, DROPPED]),
        (allowance("*", at_most=4), []),
        (allowance("*", at_most=3), [CUT, DROPPED]),
    ],
)
def test_an_allowance_covers_only_what_it_names(check, config, left):
    assert failing(check(config)) == left


def test_an_allowance_that_matches_nothing_is_reported(check):
    judged = check(BOTH_ALLOWED + allowance("poler.*") + allowance(kind="graph-freed"))
    assert judged["outcome"] == "passed"
    assert [(each["line"], each["message"]) for each in judged["unused_allowances"]] == [
        (6, '"poler.*" matches no unused-parameter finding. Did you mean "pooler.*"?'),
        (7, "it matches no graph-freed finding. Remove it."),
    ]


def test_must_train_catches_a_freeze(check):
    judged = check('must-train = ["*"]\n' + BOTH_ALLOWED)
    assert failing(judged) == [("must-train", "requires-grad-off", ["embedding.bias", "embedding.weight"])]
    assert blamed_line(judged["findings"][-1]["finding"]["cause"]) in marked_lines(TAGGER, "FREEZE")


def test_must_stay_frozen_is_an_exception_to_must_train(check):
    rules = 'must-train = ["*"]\nmust-stay-frozen = ["embedding.*", "head.bias"]\n'
    assert failing(check(rules + BOTH_ALLOWED)) == [("must-stay-frozen", "never-frozen", ["head.bias"])]


def test_a_rule_that_names_nothing_does_not_pass(check):
    judged = check('must-train = ["haed.*"]\n' + BOTH_ALLOWED)
    assert (judged["outcome"], gaps(judged)) == ("not-judged", ["unmatched"])
    assert 'Did you mean "head.*"?' in judged["not_judged"][0]["message"]


def test_rules_blame_the_optimizer_and_the_unfreeze(tmp_path):
    program = """
model = Net()
model.requires_grad_(False)
model.body.requires_grad_(True)  # THAW
model.head.requires_grad_(True)
train(model, optimizer=torch.optim.SGD([model.head.weight, *model.body.parameters()], lr=0.1))
"""
    run = record(tmp_path, MODEL + program)
    judged = verdict(tmp_path, "--fail-on=error", '--expect=must-train = ["*"]\nmust-stay-frozen = ["body.*"]')
    assert failing(judged) == [
        ("must-stay-frozen", "unfrozen", ["body.bias", "body.weight"]),
        ("must-train", "not-in-optimizer", ["head.bias"]),
    ]
    thawed = next(each["finding"] for each in judged["findings"] if each["finding"]["kind"] == "must-stay-frozen")
    assert blamed_line(thawed["cause"]) in marked_lines(run.source, "THAW")


def test_without_an_optimizer_must_train_asks_for_a_gradient(tmp_path):
    record(tmp_path, MODEL + "Net(cut=True)(torch.ones(4)).sum().backward()")
    rule = 'must-train = ["*"]\n'
    assert failing(verdict(tmp_path, "--expect", rule)) == [("must-train", "detach", ["body.bias", "body.weight"])]
    assert verdict(tmp_path, "--expect", rule + allowance("body.*"))["outcome"] == "passed"


def test_no_trace_does_not_pass(tmp_path):
    assert gaps(verdict(tmp_path)) == ["no-trace"]


def test_an_empty_run_does_not_pass_on_the_one_before(tmp_path, tagger):
    shutil.copytree(tagger, tmp_path / "gradblame-out")
    assert verdict(tmp_path, "--fail-on=error")["outcome"] == "passed"
    for command, status in (("true", 2), ("no-such-command", 127)):
        assert gradblame("run", "--check", "--", command, folder=tmp_path).returncode == status
        assert gaps(verdict(tmp_path, "--fail-on=error")) == ["no-trace"]


def test_a_missing_rank_or_backward_does_not_pass(tmp_path):
    program = """
import sys, time
torch.distributed.init_process_group("gloo")
train(Net(), steps=int(sys.argv[1]))
torch.distributed.barrier()
time.sleep(0.3)
"""
    record(tmp_path, MODEL + program, "0", ranks=2)
    assert gaps(verdict(tmp_path)) == ["no-backward"]
    record(tmp_path, MODEL + program, "2", ranks=2)
    assert verdict(tmp_path)["outcome"] == "passed"
    next(tmp_path.glob("gradblame-out/run-2/*.gbt")).unlink()
    assert gaps(verdict(tmp_path)) == ["missing-rank"]


def test_a_crash_before_the_step_blames_no_parameter(tmp_path):
    program = "model = Net()\nkept = torch.optim.SGD(model.parameters())\nmodel(torch.ones(4)).sum().backward()\n1 / 0"
    record(tmp_path, MODEL + program)
    judged = verdict(tmp_path, '--expect=must-train = ["*"]')
    assert (judged["findings"], gaps(judged)) == ([], ["unfinished"])
    assert verdict(tmp_path, '--expect=accept-not-judged = ["unfinished"]')["outcome"] == "passed"


def test_run_keeps_the_status_of_a_command_that_fails_after_healthy_training(tmp_path):
    result = record(tmp_path, MODEL + "train(Net())\nraise SystemExit(7)", options=["--check"]).result
    assert result.returncode == 7
    assert "check passed" not in result.stderr


def test_a_baseline_keeps_the_file_and_survives_shifted_lines_but_not_a_new_bug(tmp_path):
    # Twin models are named by the line that builds them, and the in-place finding has no parameter to go by.
    program = """
first = Net(cut=True)
second = Net()
train(first), train(second)
try:
    torch.ones(2, requires_grad=True).exp().add_(1).sum().backward()
except RuntimeError:
    pass
"""
    before = b'\xef\xbb\xbf# Ours.\r\n[project]\r\nname = "tagger"\r\n\r\n[tool.gradblame]\r\nstrict = true'
    (tmp_path / "pyproject.toml").write_bytes(before)
    record(tmp_path, MODEL + program)
    assert [kind for kind, _, _ in failing(verdict(tmp_path))] == ["inplace-modification", "unused-parameter"]
    assert verdict(tmp_path, "--write-baseline")["outcome"] == "passed"
    after = (tmp_path / "pyproject.toml").read_bytes()
    assert after.startswith(before) and after.count(b"\n") == after.count(b"\r\n")

    record(tmp_path, "\n" * 100 + MODEL + program)
    assert verdict(tmp_path, "--write-baseline")["unused_allowances"] == []
    assert (tmp_path / "pyproject.toml").read_bytes() == after

    record(tmp_path, MODEL + program.replace("Net()", "Net(cut=True)"))
    assert {kind for kind, _, _ in failing(verdict(tmp_path))} == {"unused-parameter"}


def test_a_baseline_adds_only_what_is_not_allowed_yet(tmp_path, check):
    assert check(allowance("pooler.*", "*.weight"), "--write-baseline")["outcome"] == "passed"
    added = (tmp_path / "gradblame.toml").read_text().partition("\n\n")[2]
    assert (
        added
        == '[[allow]]\nkind = "unused-parameter"\ncause = "detach"\nparameters = ["编码器.bias"]\nreason = "baseline"\n'
    )


def test_a_baseline_starts_a_file_and_never_spoils_one(tmp_path, tagger):
    assert verdict(tmp_path, tagger, "--write-baseline")["config"] == "gradblame.toml"
    inline = 'allow = [{kind = "graph-freed"}]\n'
    (tmp_path / "gradblame.toml").write_text(inline)
    refused = gradblame("check", tagger, "--write-baseline", folder=tmp_path)
    assert refused.returncode == 2 and "gradblame.toml is unchanged" in refused.stderr
    assert (tmp_path / "gradblame.toml").read_text() == inline


def test_a_baseline_offers_to_pin_what_trains_so_that_a_later_freeze_fails(tmp_path):
    program = MODEL + "first, second = Net(), Net()\nfirst.body.requires_grad_(False)\ntrain(first), train(second)\n"
    record(tmp_path, program)
    assert "--pin-trained" in gradblame("check", "--write-baseline", folder=tmp_path).stderr
    assert not (tmp_path / "gradblame.toml").exists()
    assert verdict(tmp_path, "--pin-trained")["outcome"] == "passed"
    assert "--pin-trained" not in gradblame("check", "--write-baseline", folder=tmp_path).stderr

    record(tmp_path, "\n" * 100 + program)
    assert verdict(tmp_path)["outcome"] == "passed"
    record(tmp_path, program.replace("first.body.", "first.body.requires_grad_(False), second.head."))
    assert verdict(tmp_path, "--no-config")["outcome"] == "passed"
    assert [(kind, cause) for kind, cause, _ in failing(verdict(tmp_path))] == [("must-train", "requires-grad-off")]


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("gradblame.toml", b""),
        ("gradblame.toml", b'\xef\xbb\xbf# Ours.\r\n[[allow]]\r\nkind = "graph-freed"'),
        ("pyproject.toml", b'[project]\nname = "tagger"'),
        ("pyproject.toml", b"[ tool.gradblame ]  # Ours.\nstrict = false\n[tool.other]\nkey = 1\n"),
        ("pyproject.toml", b"[tool.gradblame]"),
        ("pyproject.toml", b'[[tool.gradblame.allow]]\nkind = "graph-freed"\n'),
    ],
)
def test_pinning_names_only_what_learns_and_keeps_every_line(tmp_path, tagger, name, before):
    (tmp_path / name).write_bytes(before)
    assert verdict(tmp_path, tagger, "--config", name, "--write-baseline", "--pin-trained")["outcome"] == "passed"
    after = (tmp_path / name).read_bytes()
    settings = pytest.importorskip("tomllib").loads(after.decode("utf-8-sig"))
    assert settings.get("tool", {}).get("gradblame", settings)["must-train"] == ["expert.*", "head.*"]
    assert set(before.decode("utf-8-sig").splitlines()) <= set(after.decode("utf-8-sig").splitlines())
    assert "left as it is" in gradblame("check", tagger, "--pin-trained", folder=tmp_path).stderr
    assert (tmp_path / name).read_bytes() == after
