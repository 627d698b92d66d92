"""Rewrites a program without changing what is wrong with it. Each comment stays on its line, and so does each mark."""

import ast
import builtins
import re

from marks import PRELUDE

HEALTHY_STEPS = LATER_STEPS = 40
STAGED = ("forward", "loss_of")

# As an argument it runs after the forward, even where one expression holds both that and the backward.
UNRELATED_WRITE = """\
import torch
bystander = torch.zeros(3)
def write_to_bystander():
    bystander.add_(1)
    return ()
"""


def nodes(tree, *types):
    return [node for node in ast.walk(tree) if isinstance(node, types)]


def replaced(program, changes):
    """Each change is a line, a column, and the old text and the new. Columns count bytes, as in `ast`."""
    lines = program.encode().splitlines(keepends=True)
    for number, column, old, new in sorted(changes, reverse=True):
        line, end = lines[number - 1], column + len(old.encode())
        assert line[column:end] == old.encode(), f"line {number} has no {old!r} at column {column}"
        lines[number - 1] = line[:column] + new.encode() + line[end:]
    return b"".join(lines).decode()


def own_names(tree, functions):
    """Less those that also mean something else, or that a caller out of sight may spell."""
    variables = {node.id for node in nodes(tree, ast.Name) if isinstance(node.ctx, ast.Store)}
    names = variables | {each.name for each in functions} | {node.arg for node in nodes(tree, ast.arg)}
    imported = {(each.asname or each.name).partition(".")[0] for each in nodes(tree, ast.alias)}
    caught = {each.name for each in nodes(tree, ast.ExceptHandler)}
    members = [member for each in nodes(tree, ast.ClassDef) for member in each.body]
    attributes = {node.id for each in members if isinstance(each, ast.Assign) for node in nodes(each, ast.Name)}
    of_methods = {
        node.arg for each in members if isinstance(each, ast.FunctionDef) for node in nodes(each.args, ast.arg)
    }
    by_keyword = of_methods & {each.arg for each in nodes(tree, ast.keyword)}
    return names - imported - caught - attributes - by_keyword - set(vars(builtins)) - {"self"}


def places_of_names(program, tree, functions):
    lines = program.encode().splitlines()
    for node in nodes(tree, ast.Name, ast.arg):
        yield node.lineno, node.col_offset, node.id if isinstance(node, ast.Name) else node.arg
    for node in functions:
        yield node.lineno, node.col_offset + len("def "), node.name
    for node in nodes(tree, ast.Global, ast.Nonlocal):
        for word in re.compile(rb"\w+").finditer(lines[node.lineno - 1], node.col_offset, node.end_col_offset):
            yield node.lineno, word.start(), word[0].decode()
    taken = {(each.name, node.arg) for each in functions for node in each.args.args + each.args.kwonlyargs}
    for call in nodes(tree, ast.Call):
        for keyword in call.keywords:
            if (getattr(call.func, "id", None), keyword.arg) in taken:
                yield keyword.lineno, keyword.col_offset, keyword.arg


def renamed(program):
    """Functions and variables get names that mean nothing. Classes, methods and attributes keep theirs."""
    tree = ast.parse(program)
    methods = {member for each in nodes(tree, ast.ClassDef) for member in each.body}
    functions = [each for each in nodes(tree, ast.FunctionDef) if each not in methods]
    new = {name: f"name{number}" for number, name in enumerate(sorted(own_names(tree, functions)))}
    places = places_of_names(program, tree, functions)
    return replaced(program, [(line, column, name, new[name]) for line, column, name in places if name in new])


def with_constants(program):
    """A zero stays, because written out it shows that its author meant it."""
    lines, constants, changes = program.encode().splitlines(), {}, []
    for node in nodes(ast.parse(program), ast.Constant):
        if type(node.value) in (int, float) and node.value != 0:
            text = lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode()
            changes.append((node.lineno, node.col_offset, text, constants.setdefault(text, f"NUMBER{len(constants)}")))
    return "".join(f"{name} = {text}\n" for text, name in constants.items()) + replaced(program, changes)


def with_unrelated_writes(program):
    changes = []
    for call in nodes(ast.parse(program), ast.Call):
        if isinstance(call.func, ast.Attribute) and call.func.attr == "backward":
            comma = ", " if call.args or call.keywords else ""
            changes.append((call.func.end_lineno, call.func.end_col_offset, "(", f"(*write_to_bystander(){comma}"))
    return UNRELATED_WRITE + replaced(program, changes)


def reworded(program):
    return renamed(with_constants(with_unrelated_writes(program)))


def defined_by(statements):
    names = {each.name for each in statements if isinstance(each, (ast.FunctionDef, ast.ClassDef))}
    targets = [target for each in statements if isinstance(each, ast.Assign) for target in each.targets]
    return names | {node.id for target in targets for node in nodes(target, ast.Name)}


def can_begin_late(code):
    """Whether the prelude's own model can first train on the prelude's own code, which is healthy."""
    tree = ast.parse(code)
    *before, last = tree.body
    only_defines = all(
        isinstance(each, (ast.FunctionDef, ast.ClassDef, ast.Assign, ast.Import, ast.ImportFrom)) for each in before
    )
    overridden = defined_by(before) & defined_by(ast.parse(PRELUDE).body)
    has_own_timing = any(node.id == "step" for node in nodes(tree, ast.Name))
    trains_plainly = re.fullmatch(r"train\((steps=\d+)?\)", ast.unparse(last))
    return bool(only_defines and overridden and overridden <= set(STAGED) and trains_plainly and not has_own_timing)


def begun_late(code):
    """The whole program: one loop that runs the prelude's functions first, and then those of `code`."""
    *before, last = ast.parse(code).body
    program = PRELUDE + "".join(f"early_{name} = {name}\n" for name in STAGED)
    program += "".join(code.splitlines(keepends=True)[: last.lineno - 1])
    for name in sorted(defined_by(before) & set(STAGED)):
        # A table and no `if`, which would be a second thing to blame.
        program += f"stages_of_{name} = early_{name}, {name}\n"
        program += f"def {name}(model, x):\n    return stages_of_{name}[step >= {HEALTHY_STEPS}](model, x)\n"
    return program + f"train(steps={HEALTHY_STEPS + LATER_STEPS})\n"
