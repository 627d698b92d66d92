"""`gradblame fix`: each edit leaves a healthy program, and no file is touched that should not be."""

import json
import os
import subprocess

import pytest
from distributed import record_ranks
from harness import GRADBLAME, execute, gradblame, launcher, record

PROGRAM = """import torch
from torch import nn
torch.manual_seed(0)
net = nn.ModuleDict({{"body": nn.Linear(4, 4), "head": nn.Linear(4, 1), "act": nn.ReLU({layer})}})
{top}
opt = {optimizer}
total = 0
for step in range({steps}):
    x = torch.randn(6, 4)
    {clear}
    hidden = net["body"](x).sigmoid()
    {middle}
    loss = net["head"]({forward}).square().mean()
    {end}
"""
USUAL = {
    "top": "",
    "optimizer": "torch.optim.SGD(net.parameters(), lr=0.01)",
    "layer": "",
    "steps": 4,
    "clear": "opt.zero_grad()",
    "middle": "",
    "forward": 'net["act"](hidden)',
    "end": "loss.backward()\n    opt.step()",
}
CLIP = "nn.utils.clip_grad_norm_(net.parameters(), 0.01)"
# What differs from the usual program, and a line that the edit must leave.
FAULTS = {
    "update": ({"middle": "hidden += 1 if step else 2  # why"}, "hidden = hidden + (1 if step else 2)  # why"),
    "method": ({"middle": "hidden.mul_(2)"}, "hidden = hidden.mul(2)"),
    "layer": ({"layer": "inplace=True"}, ".sigmoid().clone()"),
    "rebound-layer": (
        {"layer": "inplace=True", "middle": 'hidden = net["act"](hidden) * 1', "forward": "hidden"},
        "nn.ReLU(inplace=False)",
    ),
    "wider-type": (
        {"middle": "hidden += torch.ones(4, dtype=torch.float64)"},
        "hidden = hidden.clone()\n    hidden +=",
    ),
    "in-a-list": ({"middle": "held = [hidden]\n    held[0] *= 2"}, ".sigmoid().clone()"),
    "saved-operand": (
        {"middle": "gate = x + 1\n    held = [gate]\n    hidden = hidden * gate\n    gate += 1"},
        "hidden * gate.clone()",
    ),
    "slice-of-a-view": ({"middle": "flat = hidden.view(-1)\n    flat[0] = 1"}, ".sigmoid().clone()"),
    "read-after-step": (
        {"clear": "", "end": USUAL["end"] + '\n    total = net["head"].weight.grad.norm()'},
        "opt.zero_grad()\n    loss.backward()",
    ),
    "accumulated": (
        {
            "clear": "",
            "steps": 10,
            "end": 'loss.backward()\n    if step % 2:\n        opt.step()\n        total = net["head"].bias.grad.sum()',
        },
        "grad.sum()\n        opt.zero_grad()",
    ),
    "stepped-early": ({"end": f"opt.step()\n    loss.backward()\n    {CLIP}"}, f"{CLIP}\n    opt.step()"),
    "detach": ({"middle": "hidden = hidden.detach() * 2"}, "hidden = hidden * 2"),
    "lone-detach": ({"middle": "if step >= 0:\n        hidden = hidden.detach()"}, "        pass"),
    "data": ({"middle": "hidden = x.data + hidden.data"}, "hidden = x.data + hidden\n"),
    "never-cleared": ({"clear": ""}, "    opt.zero_grad()\n    loss.backward()\n"),
    "cleared-early": (
        {"end": "loss.backward()\n    opt.zero_grad()\n    opt.step()"},
        "opt.step()\n    opt.zero_grad()",
    ),
    "clipped-late": ({"end": f"loss.backward()\n    opt.step()\n    {CLIP}"}, f"{CLIP}\n    opt.step()"),
    "clipped-late-at-times": (
        {"end": f"loss.backward()\n    opt.step()\n    if step < 100000:  # why\n        {CLIP}"},
        f"    if step < 100000:  # why\n        {CLIP}\n    opt.step()\n",
    ),
    "slices": (
        {"middle": "hidden[:, 0] = 1\n    hidden[:, 1] += x[:, 0]"},
        "hidden = hidden.clone()\n    hidden[:, 0] = 1",
    ),
    "through-data": (
        {"middle": "shown = hidden.data\n    shown.mul_(9)\n    total = shown.max()"},
        ".sigmoid().clone()",
    ),
    "initialised": ({"top": 'net["head"].bias[0] = 2'}, 'with torch.no_grad():\n    net["head"].bias[0] = 2'),
    "inference": (
        {"top": "with torch.inference_mode():\n    gain = torch.ones(4)", "middle": "hidden = hidden * gain"},
        "with torch.no_grad():",
    ),
    "logarithm": (
        {"end": "loss = loss - torch.log(hidden * torch.eye(6, 4)).mean()\n    " + USUAL["end"]},
        "torch.eye(6, 4)).clamp_min(torch.finfo(torch.float32).tiny))",
    ),
    "softmax": (
        {
            "end": "loss = loss - torch.log(torch.softmax(hidden + 200 * torch.eye(6, 4), 1)).mean() / 100\n    "
            + USUAL["end"]
        },
        "loss - torch.log_softmax(hidden + 200 * torch.eye(6, 4), 1).mean()",
    ),
    "carried-pair": (
        {
            "top": "cell = net.cell = nn.LSTMCell(4, 4)\nh = c = torch.zeros(6, 4)",
            "middle": "h, c = cell(hidden, (h, c))\n    hidden = h * 1",
        },
        "loss.backward()\n    h = h.detach()\n    c = c.detach()\n",
    ),
    "handed-back": (
        {
            "top": "rnn = net.rnn = nn.LSTM(4, 4)\nstate = None",
            "middle": "outputs, last = rnn(hidden[None], state)\n    hidden = outputs * 1",
            "end": USUAL["end"] + "\n    state = last",
        },
        "loss.backward()\n    last = tuple(part.detach() for part in last)\n",
    ),
    "kept": ({"steps": 40, "end": USUAL["end"] + "\n    total += loss"}, "total += loss.detach()"),
    "root": (
        {"middle": "hidden = (hidden * torch.eye(6, 4)).sqrt()"},
        ".clamp_min(torch.finfo(torch.float32).tiny).sqrt()",
    ),
    "item": (
        {
            "middle": "hidden, size = x, hidden.norm()\n    size = size.item()",
            "end": "(loss + size).backward()\n    opt.step()",
        },
        "hidden.norm()\n    loss =",
    ),
    "carried": (
        {
            "middle": "total = cell(hidden, total if step else x)\n    hidden = total * 1",
            "top": "cell = net.cell = nn.GRUCell(4, 4)",
        },
        "loss.backward()\n    total = total.detach()",
    ),
    "by-hand": (
        {"end": "loss.backward()\n    for p in net.parameters():\n        p -= 0.1 * p.grad", "optimizer": "net"},
        "with torch.no_grad():\n            p -=",
    ),
    "function": (
        {"middle": "hidden = torch.ceil(hidden) * 2"},
        "hidden = (torch.ceil(hidden).detach() + (hidden - hidden.detach())) * 2",
    ),
    "round": ({"middle": "hidden = hidden.round()"}, "hidden = hidden.round().detach() + (hidden - hidden.detach())"),
}
# Their edits change what learns, or a value.
RISKY = {"detach", "lone-detach", "data", "item", "logarithm", "softmax", "root", "function", "round"}
RISKY |= {"cleared-early", "stepped-early", "clipped-late", "clipped-late-at-times"}


def program(fault):
    return PROGRAM.format(**USUAL | FAULTS[fault][0])


STEPPED_AT_TIMES = PROGRAM.format(
    **USUAL | {"clear": "", "steps": 10, "end": "loss.backward()\n    if step % 2:\n        opt.step()"}
)


def run_again(folder):
    return gradblame("run", "--check", "--", *launcher(1), folder=folder)


@pytest.mark.parametrize("fault", FAULTS)
def test_an_applied_edit_mends_the_program(tmp_path, fault):
    run = record(tmp_path, program(fault))
    options = ["--apply", "--unsafe"] if fault in RISKY else ["--apply"]
    assert f"`gradblame fix {' '.join(options)}` changes train.py" in " ".join(run.result.stderr.split()), (
        run.result.stderr
    )
    if fault in RISKY:
        assert gradblame("fix", "--apply", folder=tmp_path).returncode == 1
        assert (tmp_path / "train.py").read_text() == run.source
    assert gradblame("fix", *options, folder=tmp_path).returncode == 0
    assert FAULTS[fault][1] in (tmp_path / "train.py").read_text()
    assert (again := run_again(tmp_path)).returncode == 0, again.stderr


@pytest.mark.parametrize(
    ("head", "encoding", "ending"),
    [("", "utf-8-sig", "\r\n"), ("# coding: latin-1\n", "latin-1", "\n"), ("", "utf-8", "\n")],
)
def test_the_file_keeps_its_form(tmp_path, head, encoding, ending):
    def saved(text):
        return (head + text.replace("hidden", "größe")).rstrip().replace("\n", ending).encode(encoding)

    script, before = tmp_path / "train.py", saved(STEPPED_AT_TIMES)
    script.write_bytes(before)
    script.chmod(0o750)
    run_again(tmp_path)
    (tmp_path / "fix.patch").write_bytes(execute_for_bytes(tmp_path))
    assert script.read_bytes() == before
    assert execute(["git", "apply", "fix.patch"], tmp_path).returncode == 0
    patched = script.read_bytes()
    assert patched == before + f"{ending}        opt.zero_grad(){ending}".encode()
    script.write_bytes(before)
    script.chmod(0o750)
    assert gradblame("fix", "--apply", folder=tmp_path).returncode == 0
    assert (script.read_bytes(), script.stat().st_mode & 0o777) == (patched, 0o750)


def execute_for_bytes(folder):
    return subprocess.run([GRADBLAME, "fix"], cwd=folder, capture_output=True, check=True).stdout


def test_a_line_in_another_encoding_is_rewritten_in_it(tmp_path):
    text = "# coding: latin-1\n" + program("update").replace("hidden", "größe")
    (tmp_path / "train.py").write_bytes(text.encode("latin-1"))
    run_again(tmp_path)
    assert gradblame("fix", "--apply", folder=tmp_path).returncode == 0
    assert "größe = größe + (1" in (tmp_path / "train.py").read_bytes().decode("latin-1")


def test_a_changed_file_and_one_elsewhere_are_refused(tmp_path):
    record(tmp_path, program("update"))
    (tmp_path / "elsewhere").mkdir()
    outside = gradblame("fix", "../gradblame-out", "--apply", folder=tmp_path / "elsewhere")
    assert outside.returncode == 2 and "not under the current folder" in outside.stderr
    changed = program("update").replace("lr=0.01", "lr=0.02")
    (tmp_path / "train.py").write_text(changed)
    refused = gradblame("fix", "--apply", folder=tmp_path)
    assert refused.returncode == 2 and "has changed since the run" in refused.stderr
    assert (tmp_path / "train.py").read_text() == changed


def test_an_edit_in_doubt_is_shown_and_not_applied(tmp_path):
    source = PROGRAM.format(**USUAL | {"middle": "hidden = hidden.detach()\n    hidden = hidden.detach() + 1"})
    record(tmp_path, source)
    assert gradblame("fix", folder=tmp_path).returncode == 0
    tried = gradblame("fix", "--apply", folder=tmp_path)
    assert tried.returncode == 1 and "-    hidden = hidden.detach()" in tried.stdout and "left to you" in tried.stderr
    assert (tmp_path / "train.py").read_text() == source


LAYERS = "layers = net.layers = nn.Sequential(nn.Tanh(), nn.ReLU(inplace=True))\nkept = []"


@pytest.mark.parametrize(
    ("middle", "is_flag_safe"),
    [
        ("hidden = layers(hidden - 0.5)", True),
        (
            "for layer in layers:\n        hidden = layer(hidden)\n        kept.append(hidden)",
            False,
        ),
    ],
)
def test_a_layer_stays_in_place_where_a_loop_keeps_what_it_overwrites(tmp_path, middle, is_flag_safe):
    edit = record(tmp_path, PROGRAM.format(**USUAL | {"top": LAYERS, "middle": middle})).problems()[0]["edit"]
    assert (edit["safe"] and "inplace=False" in edit["changes"][0]["after"]) == is_flag_safe


NEAR_MISSES = {
    "limit-set-between": {"end": USUAL["end"] + "\n    limit = (step + 1) / 100\n    " + CLIP.replace("0.01", "limit")},
    "clip-with-else": {"end": USUAL["end"] + f"\n    if step < 9:\n        {CLIP}\n    else:\n        total += 1"},
    "cut-exported": {"middle": "hidden = hidden.detach()\n    total = (hidden * 2).numpy()"},
    "cut-written": {"middle": "hidden = hidden.detach()\n    hidden += 1"},
    "item-stored": {
        "middle": "hidden, size = x, hidden.norm()\n    size = size.item()\n    total = dict(size=size)",
        "end": "(loss + size).backward()\n    opt.step()",
    },
    "read-in-a-rare-branch": {
        "clear": "",
        "steps": 10,
        "end": "loss.backward()\n    if step % 2:\n        opt.step()\n    if step > 99:\n        print(x.grad + 1)",
    },
    "slice-from-itself": {"middle": "hidden = hidden + 1\n    hidden[:, 0] = hidden[:, 1].square()"},
    "weight-written-in-forward": {
        "top": 'net["head"].register_forward_pre_hook(\n    lambda layer, x: layer.bias.mul_(2)\n)'
    },
    "negative-logarithm": {"middle": "hidden = torch.log(hidden - 2)"},
}


@pytest.mark.parametrize("fault", NEAR_MISSES)
def test_an_edit_that_would_not_mend_is_not_offered(tmp_path, fault):
    assert record(tmp_path, PROGRAM.format(**USUAL | NEAR_MISSES[fault])).problems()
    source = (tmp_path / "train.py").read_text()
    assert gradblame("fix", "--apply", "--unsafe", folder=tmp_path).returncode == 1
    assert (tmp_path / "train.py").read_text() == source


@pytest.mark.parametrize(("wrapped", "is_moved"), [("ddp", True), ("model", False)])
def test_a_freeze_is_moved_above_the_wrapper_that_it_does_not_read(tmp_path, wrapped, is_moved):
    freeze = f"for p in {'model' if is_moved else 'model.module'}[0].parameters():\n    p.requires_grad = False\n"
    wrap = f"{wrapped} = DDP(model)\n"
    loop = f"for step in range(3):\n    {wrapped}(batch()).sum().backward()\n"
    assert record_ranks(tmp_path, f"model = mlp()\n{wrap}{freeze}{loop}").problems()
    assert gradblame("fix", "--apply", folder=tmp_path).returncode == (0 if is_moved else 1)
    assert (freeze + wrap if is_moved else wrap + freeze) + loop in (tmp_path / "train.py").read_text()


def test_every_format_shows_the_same_edit(tmp_path):
    [finding] = record(tmp_path, program("method")).problems()
    mended = "    hidden = hidden.mul(2)"
    assert finding["edit"]["changes"] == [{"line": 12, "before": "    hidden.mul_(2)", "after": mended}]
    shown = {name: gradblame("report", "--format", name, folder=tmp_path).stdout for name in ("text", "html", "sarif")}
    assert f"12 + {mended}" in shown["text"] and f"12 + {mended}" in shown["html"]
    [change] = json.loads(shown["sarif"])["runs"][0]["results"][0]["fixes"][0]["artifactChanges"]
    assert change["replacements"][0]["insertedContent"]["text"] == mended


LISTS = {
    "layers": ("[nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh())]", 0),
    "function": ("[nn.Linear(4, 4), torch.tanh]", 1),
    "made-function": ("[nn.Linear(4, 4), functools.partial(torch.tanh)]", 1),
}
LISTED = """import functools
class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.layers = {}
    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return x
net["body"] = Body()"""


@pytest.mark.parametrize("shape", LISTS)
def test_only_a_list_of_modules_becomes_a_module_list(tmp_path, shape):
    layers, status = LISTS[shape]
    assert record(tmp_path, PROGRAM.format(**USUAL | {"top": LISTED.format(layers)})).problems()
    assert gradblame("fix", "--apply", folder=tmp_path).returncode == 1
    assert gradblame("fix", "--apply", "--unsafe", folder=tmp_path).returncode == status
    assert run_again(tmp_path).returncode == status


def test_a_leak_is_cleared_above_all_of_the_critics_own_backwards(tmp_path):
    turn = "    critic(x).sum().backward()\n    critic(fake.detach()).sum().backward()\n    opt_d.step()\n"
    source = (
        "import torch\nmaker, critic = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)\n"
        "opt_g, opt_d = (torch.optim.SGD(net.parameters(), lr=0.01) for net in (maker, critic))\n"
        f"for step in range(8):\n    x = torch.randn(4, 2)\n    fake = maker(x)\n{turn}    opt_d.zero_grad()\n"
        "    critic(fake).sum().backward()\n    opt_g.step()\n    opt_g.zero_grad()\n"
    )
    record(tmp_path, source)
    assert gradblame("fix", "--apply", folder=tmp_path).returncode == 0
    assert (tmp_path / "train.py").read_text() == source.replace(turn, "    opt_d.zero_grad()\n" + turn)


def test_clearing_what_two_optimizers_share_is_not_safe_and_starves_neither(tmp_path):
    top = 'second = torch.optim.Adam(net["head"].parameters())'
    end = USUAL["end"] + "\n    second.step()"
    record(tmp_path, PROGRAM.format(**USUAL | {"top": top, "clear": "", "steps": 8, "end": end}))
    assert gradblame("fix", "--apply", folder=tmp_path).returncode == 1
    assert gradblame("fix", "--apply", "--unsafe", folder=tmp_path).returncode == 0
    assert f"zero_grad()\n    {end}" in (tmp_path / "train.py").read_text()


def test_the_file_keeps_its_owner_and_its_links(tmp_path):
    record(tmp_path, program("update"))
    script = tmp_path / "train.py"
    os.link(script, tmp_path / "twin.py")
    if os.geteuid() == 0:
        os.chown(script, 1000, 1000)
    before = script.stat()
    assert gradblame("fix", "--apply", folder=tmp_path).returncode == 0
    after = script.stat()
    assert (after.st_ino, after.st_uid, after.st_gid) == (before.st_ino, before.st_uid, before.st_gid)
    assert FAULTS["update"][1] in (tmp_path / "twin.py").read_text()


@pytest.mark.parametrize(
    ("name", "mode", "reason"),
    [("train.py", 0o444, "it is read-only"), (".cache/torch/hub/net/train.py", 0o644, "downloaded files")],
)
def test_a_read_only_or_downloaded_file_is_left_alone(tmp_path, name, mode, reason):
    script = tmp_path / name
    script.parent.mkdir(parents=True, exist_ok=True)
    script.write_text(program("update"))
    script.chmod(mode)
    told = " ".join(gradblame("run", "--", *launcher(1, name), folder=tmp_path).stderr.split())
    assert reason in told and "gradblame fix" not in told
    tried = gradblame("fix", "--apply", "--unsafe", folder=tmp_path)
    assert tried.returncode == 1 and reason in tried.stderr and script.read_text() == program("update")


def test_code_that_is_in_no_file_is_not_offered_to_fix(tmp_path):
    source = program("update")
    cell = (
        f"import linecache\ntext = {source!r}\nlinecache.cache['<cell>'] = (0, None, text.splitlines(True), '<cell>')\n"
    )
    told = " ".join(record(tmp_path, cell + "exec(compile(text, '<cell>', 'exec'))").result.stderr.split())
    assert "Change <cell> by hand" in told and "gradblame fix" not in told
    assert gradblame("fix", "--apply", folder=tmp_path).returncode == 1


@pytest.mark.parametrize("name", ["part", "two words", "a\ttab"])
def test_a_patch_from_a_subfolder_reaches_its_own_file(tmp_path, name):
    assert execute(["git", "init", "-q"], tmp_path).returncode == 0
    part = tmp_path / name
    (part / name).mkdir(parents=True)
    others = [tmp_path / "train.py", part / "train.py"]
    for script in (*others, part / name / "train.py"):
        script.write_text(program("update"))
    gradblame("run", "--", *launcher(1, f"{name}/train.py"), folder=part)
    subprocess.run(["git", "apply"], input=execute_for_bytes(part), cwd=part, check=True)
    assert FAULTS["update"][1] in (part / name / "train.py").read_text()
    assert all(script.read_text() == program("update") for script in others)


def with_sarif_fix(text, replacements):
    lines = text.splitlines(keepends=True)

    def offset(line, column):
        assert column - 1 <= len(lines[line - 1].rstrip("\r\n"))
        return sum(map(len, lines[: line - 1])) + column - 1

    for each in reversed(replacements):
        region = each["deletedRegion"]
        first, end = offset(region["startLine"], region["startColumn"]), offset(region["endLine"], region["endColumn"])
        text = text[:first] + each["insertedContent"]["text"] + text[end:]
    return text


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("source", [program("update"), program("clipped-late"), STEPPED_AT_TIMES], ids=range(3))
def test_sarif_makes_the_same_change_as_fix(tmp_path, source, ending):
    text = source.replace("hidden", "größe").rstrip().replace("\n", ending)
    (tmp_path / "train.py").write_bytes(text.encode())
    run_again(tmp_path)
    result = json.loads(gradblame("report", "--format", "sarif", folder=tmp_path).stdout)["runs"][0]["results"][0]
    assert gradblame("fix", "--apply", "--unsafe", folder=tmp_path).returncode == 0
    fixed = (tmp_path / "train.py").read_bytes().decode()
    assert with_sarif_fix(text, result["fixes"][0]["artifactChanges"][0]["replacements"]).rstrip() == fixed.rstrip()
    assert fixed != text and not fixed.replace(ending, "").count("\n")


def test_a_healthy_run_has_no_edit(tmp_path):
    record(tmp_path, PROGRAM.format(**USUAL))
    assert gradblame("fix", folder=tmp_path).returncode == 1
    assert gradblame("fix", "absent", folder=tmp_path).returncode == 2
