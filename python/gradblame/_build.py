"""Compiles the recorder for the torch of this process, once, and caches it."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

SOURCES = Path(__file__).parent / "src"
OLDEST_TORCH = (2, 6)

# Each unit is compiled as one file, because torch's headers take most of the time.
UNITS = {
    "observers": ["runtime/observers/*.cpp"],
    "distributed": ["runtime/distributed/*.cpp"],
    "core": ["trace/codec.cpp", "trace/sink.cpp", "trace/writer.cpp", "runtime/core/*.cpp"],
    "python": ["runtime/python/*.cpp"],
}


class BuildError(Exception):
    """Says what is missing and what to do about it."""


def torch_folder() -> Path:
    return Path(torch.__file__).parent


def torch_release() -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def cache_folder() -> Path:
    if chosen := os.environ.get("GRADBLAME_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "gradblame"


def cache_key() -> str:
    """Leaves out paths and the compiler, so that a cache can be shipped to a machine that has none."""
    digest = hashlib.sha256()
    core_library = torch_folder() / "lib" / "libtorch_cpu.so"
    build = (torch.version.git_version, core_library.stat().st_size if core_library.exists() else 0)
    digest.update(repr((build, torch.compiled_with_cxx11_abi(), _flags())).encode())
    patterns = [pattern for unit in UNITS.values() for pattern in unit]
    patterns += ["runtime/recorder.h", *{f"{os.path.dirname(pattern)}/*.h" for pattern in patterns}]
    for path in sorted(path for pattern in patterns for path in SOURCES.glob(pattern)):
        digest.update(path.read_bytes())
    return f"torch-{torch.__version__}-{sysconfig.get_config_var('SOABI')}-{digest.hexdigest()[:16]}"


def recorder_library() -> Path:
    """The path of the compiled recorder. Builds it if the cache lacks it."""
    if torch_release() < OLDEST_TORCH:
        raise BuildError(f"torch {torch.__version__} is not supported: gradblame needs torch 2.6 or later")
    library = cache_folder() / f"{cache_key()}.so"
    if not library.exists():
        with _build_lock(library):
            if not library.exists():
                _build(library)
    return library


@contextlib.contextmanager
def _build_lock(library: Path) -> Iterator[None]:
    """The system releases this lock if its holder is killed."""
    with contextlib.ExitStack() as stack:
        try:
            library.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(library.with_suffix(".lock").open("a"))
        except OSError as error:
            raise BuildError(
                f"cannot write the cache folder {library.parent} ({error.strerror}): set GRADBLAME_CACHE to another"
            ) from None
        with contextlib.suppress(OSError):  # Without locks each process builds; the rename keeps that safe.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _flags() -> list[str]:
    distributed = ["-DUSE_DISTRIBUTED"] if torch.distributed.is_available() else []
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    common = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-fno-access-control", "-w"]
    return [*common, abi, *distributed]


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {chosen[0]}, which does not exist" if chosen else "there is no C++ compiler"
    raise BuildError(f"{missing}: install g++ 11 or later (Debian and Ubuntu: apt install g++), or set CXX to one")


def include_folders() -> list[Path]:
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise BuildError(
            f"Python's headers are not in {python_headers}: install them (Debian and Ubuntu: apt install python3-dev)"
        )
    # conda-forge keeps torch's headers in the environment's own include folder.
    candidates = [torch_folder() / "include", Path(sys.prefix) / "include", Path(sys.base_prefix) / "include"]
    folders = [folder for folder in candidates if (folder / "ATen" / "record_function.h").exists()]
    if not folders:
        raise BuildError(f"torch's C++ headers are not in {candidates[0]}: reinstall torch with them")
    return [SOURCES, folders[0], folders[0] / "torch/csrc/api/include", python_headers]


def _run_all(commands: list[list[str]], log: Path) -> None:
    with log.open("w") as output:
        compilers = [
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output) for command in commands
        ]
        statuses = [compiler.wait() for compiler in compilers]
    if any(statuses):
        lines = log.read_text(errors="replace").splitlines()
        first = next((line for line in lines if "error" in line), lines[0] if lines else "no message")
        raise BuildError(
            f"the recorder does not compile for torch {torch.__version__} ({first.strip()}). It needs a C++20 "
            f"compiler, g++ 11 or later; a newer torch may need a newer gradblame. The whole output is in {log}"
        )
    log.unlink()


def _build(library: Path) -> None:
    compiler = find_compiler()
    flags = [*_flags(), *(f"-I{folder}" for folder in include_folders())]
    print(f"gradblame: building the recorder for torch {torch.__version__} (once, about a minute)", file=sys.stderr)
    sys.stderr.flush()
    started = time.monotonic()
    log = library.with_suffix(f".{os.getpid()}.log")
    with tempfile.TemporaryDirectory(dir=library.parent, prefix="building-") as scratch:
        commands, objects = [], []
        for unit, patterns in UNITS.items():
            files = [path for pattern in patterns for path in sorted(SOURCES.glob(pattern))]
            objects.append(os.path.join(scratch, f"{unit}.o"))
            included = [word for path in files[:-1] for word in ("-include", str(path))]
            commands.append([*compiler, *flags, *included, "-c", str(files[-1]), "-o", objects[-1]])
        _run_all(commands, log)
        # No run path: torch's libraries are loaded before this one, wherever they are installed.
        draft = os.path.join(scratch, library.name)
        libraries = [f"-L{torch_folder() / 'lib'}", f"-L{Path(sys.prefix) / 'lib'}", "-ltorch_cpu", "-lc10", "-ldl"]
        _run_all([[*compiler, "-shared", *objects, *libraries, "-o", draft]], log)
        os.replace(draft, library)
    print(f"gradblame: built in {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
