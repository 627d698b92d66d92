"""The tables of analyzer/lore/ name what the installed packages have, and no other folder tests such names."""

import functools
import importlib.metadata
import importlib.util
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import ROOT

pytestmark = pytest.mark.core
LORE = ROOT / "analyzer" / "lore"
TEXT = r'(?:"[^"]*"\s*)+|k\w+'


def value(source):
    """Of adjacent literals; a constant stands for itself."""
    return "".join(re.findall(r'"([^"]*)"', source)) if source.startswith('"') else source


def rows(file, columns):
    """Each row's leading texts and its note."""
    table = re.search(r"_rows\(\) \{.*?(?:rows =|return) \{(.*?)\n  \};", (LORE / file).read_text(), re.S)[1]
    row = re.compile(r"\{" + rf"({TEXT}),\s*" * columns + rf"\{{[\w,\s]+\}}(?:,\s*({TEXT}))?\}},")
    assert not row.sub("", table).strip(), "these rows are not regular"
    return [tuple(map(value, each)) for each in row.findall(table)]


FRAMES = rows("frames.cpp", 2)
OPS = [(name, note) for names, note in rows("ops.cpp", 1) for name in names.split()]


def folder_of(package):
    spec = importlib.util.find_spec(package)
    return spec and Path(spec.origin).parent


@functools.cache
def text_of(path, *suffixes):
    files = [path] if path.is_file() else [each for each in path.rglob("*") if each.suffix in suffixes]
    return "\n".join(each.read_text(errors="replace") for each in files)


def applies(note):
    if since := re.fullmatch(r"since (\w+) ([\d.]+)", note):
        installed = re.findall(r"\d+", importlib.metadata.version(since[1]))
        return list(map(int, installed)) >= list(map(int, since[2].split(".")))
    if only := re.fullmatch(r"only in (\w+)", note):
        return folder_of(only[1]) is not None
    assert note in ("", "kFunction", "kRecorders")
    return True


def is_op(name):
    import torch
    import torch.distributed

    return any(hasattr(getattr(torch.ops, space), name) for space in ("aten", "c10d", "_c10d_functional"))


def package_of(path):
    return path.split("/")[0] if "/" in path else "the standard library"


@pytest.mark.parametrize("package", sorted({package_of(row[0]) for row in FRAMES if row[0][0] != "k"}))
def test_each_path_exists_and_defines_its_functions(package):
    if package == "the standard library":
        root = Path(sysconfig.get_path("stdlib"))
    else:
        root = (folder_of(package) or pytest.skip(f"{package} is not installed")).parent
    missing = []
    for path, functions, note in FRAMES:
        if path[0] == "k" or package_of(path) != package or not applies(note):
            continue
        if not (root / path).exists():
            missing.append(path)
            continue
        missing += [
            f"{path}: {name}" for name in functions.split() if f"def {name}(" not in text_of(root / path, ".py")
        ]
    assert not missing


def test_libtorch_declares_each_counterpart():
    include = folder_of("torch") / "include"
    folders = ("torch/csrc/api", "torch/csrc/distributed/c10d", "c10/core")
    headers = "\n".join(text_of(include / each, ".h", ".hpp") for each in folders)
    missing = []
    for path, functions, note in FRAMES:
        for name in functions.split() if (path == "kCpp" or functions.startswith("~")) and applies(note) else []:
            *scopes, function = map(re.escape, name.split("::"))
            patterns = [rf"(namespace|class|struct) [\w: ]*\b{scope}\b" for scope in scopes]
            patterns += [rf"\s{function}\w*\("] if function else []
            missing += [name for pattern in patterns if not re.search(pattern, headers)]
    assert not missing


def test_each_op_exists():
    def exists(name, note):
        if name == "kSetData":  # The graph's own word.
            return True
        if note == "kRecorders":
            return f'"{name}"' in text_of(ROOT / "runtime", ".cpp") + text_of(ROOT / "python", ".py")
        if note == "kFunction" or note.startswith("only in"):
            package = "torch" if note == "kFunction" else note.split()[-1]
            return re.search(rf"class {name}\([\w.]*Function\)", text_of(folder_of(package), ".py"))
        return is_op(name)

    assert not [name for name, note in OPS if applies(note) and not exists(name, note)]


def test_each_op_has_one_row():
    assert len({name for name, _ in OPS}) == len(OPS)


def test_each_op_with_a_known_algebra_exists():
    lists = re.findall(r'\n      \{((?:"[^"]*"\s*)+)', (LORE / "algebra.cpp").read_text())
    names = [name for each in lists for name in value(each).split()]
    assert {"add", "lerp", "cosine_similarity"} <= set(names) and len(set(names)) == len(names)
    assert not [name for name in names if not is_op(name)]


def test_each_op_with_a_hazard_exists():
    source = (LORE / "numerics.cpp").read_text()
    lists = re.findall(r'(?:\n      \{|string_view k\w+ =\s*|(?:kInf|kEither),\s*)((?:"[^"]*"\s*)+)', source)
    names = {name for each in lists for name in value(each).split()}
    assert {"log1p", "ctc_loss", "count_nonzero"} <= names
    assert not [name for name in names if not is_op(name)]


@pytest.mark.parametrize(
    ("line", "is_refused"),
    [
        ('if (node.name == "detach") return;', True),
        ('if (node.name == "an_op_that_no_table_has") return;', True),
        ('return call.function.ends_with("predict");', True),
        ('return is_one_of(word, {"other", "softmax"});', True),
        ('return contains(where, "/some/library/");', True),
        ('constexpr auto kScaler = "/amp/grad_scaler.py";', True),
        ('return line.call({"anything"}) != nullptr;', True),
        ('return fmt::format("{} at {}", "backward", place);  // op == "detach"', False),
        ('return format == "json";', False),
    ],
)
def test_the_lint_refuses_tests_of_names(tmp_path, line, is_refused):
    source = tmp_path / "rule.cpp"
    source.write_text("void rule() {\n  " + line + "\n}\n")
    result = subprocess.run([sys.executable, ROOT / "scripts" / "names", source], capture_output=True, text=True)
    assert (result.returncode, "rule.cpp:2" in result.stderr) == (is_refused, is_refused)
