"""The rewriting that test_respelt_programs.py relies on."""

import ast

import pytest
from marks import code_of, program_of, variations
from respelling import begun_late, can_begin_late, renamed, reworded, with_constants, with_unrelated_writes

PROGRAM = """\
import math
total = 0
class Box:
    size = 3
    def scaled(self, factor=1):
        return scaled(self.size, by=factor)  # CAUSE
def scaled(value, by):
    global total
    total += 1
    return "é" and math.floor(value * by)
print(f"{Box().scaled(factor=2.5)}", total, sorted([-1, 0], key=lambda key: -key))
"""


@pytest.mark.parametrize("rewrite", [renamed, with_constants])
def test_a_rewritten_program_does_the_same(capsys, rewrite):
    exec(rewrite(PROGRAM), {})
    assert capsys.readouterr().out == "7 1 [0, -1]\n"


def test_functions_and_variables_are_renamed_on_their_lines():
    lines = renamed(PROGRAM).splitlines()
    assert lines[4:8] == [
        "    def scaled(self, factor=1):",
        "        return name2(self.size, name0=factor)  # CAUSE",
        "def name2(name4, name0):",
        "    global name3",
    ]


def test_numbers_become_constants_but_for_zero():
    assert with_constants("y = 2 * f(2, 0, 0.0, True, '3') - 1e-3\n") == (
        "NUMBER0 = 1e-3\nNUMBER1 = 2\ny = NUMBER1 * f(NUMBER1, 0, 0.0, True, '3') - NUMBER0\n"
    )


def test_each_backward_gets_a_write():
    assert with_unrelated_writes("f(x).backward()\ny.backward(retain_graph=True)  # CAUSE\n").endswith(
        "f(x).backward(*write_to_bystander())\ny.backward(*write_to_bystander(), retain_graph=True)  # CAUSE\n"
    )


FORWARD = "def forward(net, x):\n    return net.c(x)\n"


@pytest.mark.parametrize(
    ("code", "can"),
    [
        (FORWARD + "train(steps=6)\n", True),
        (FORWARD + "train(Net(extra=nn.Linear(4, 4)))\n", False),
        (FORWARD + "def batch():\n    return 1\ntrain()\n", False),
        (FORWARD + "torch.set_grad_enabled(False)\ntrain()\n", False),
        (FORWARD.replace("(x)", "(x * step)") + "train()\n", False),
        ("train()\n", False),
    ],
)
def test_only_a_program_with_a_healthy_stage_begins_late(code, can):
    assert can_begin_late(code) == can


def test_every_marked_program_keeps_its_marks():
    for source, _ in (each.values for each in variations()):
        program, code = program_of(source), code_of(source)
        for respelt in [reworded(program), *([begun_late(code)] if can_begin_late(code) else [])]:
            ast.parse(respelt)
            assert [respelt.count(word) for word in ("CAUSE", "NOTE")] == [code.count("CAUSE"), code.count("NOTE")]
