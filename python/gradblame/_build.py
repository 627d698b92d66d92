"""Compiles the recorder for the torch of this process, once."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shlex
import shutil
import struct
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import torch

from . import _cache
from ._cache import BuildError as BuildError

SOURCES = Path(__file__).parent / "src"
OLDEST_TORCH = (2, 6)
NEWEST_TESTED_TORCH = (2, 16)

# Each unit is compiled as one file, because torch's headers take most of the time.
UNITS = {
    "observers": ["runtime/observers/*.cpp", "runtime/values/*.cpp"],
    "distributed": [f"runtime/{name}/*.cpp" for name in ("distributed", "ledger", "metrics", "snapshots")],
    "core": [
        f"trace/{name}.cpp"
        for name in (
            "audit",
            "codec",
            "encoding",
            "life",
            "own_file",
            "run_folder",
            "segments",
            "sink",
            "snapshot",
            "source_file",
            "step_numbers",
            "torch_errors",
            "writer",
        )
    ]
    + ["runtime/core/*.cpp"],
    "python": ["runtime/python/*.cpp"],
}

# Clusters often keep a newer compiler beside an old default.
_COMPILERS = ["g++", "c++", "clang++", *(f"g++-{version}" for version in range(16, 10, -1))]
_CXX20_PROBE = b"#include <version>\n#if !__cpp_lib_ranges || (!__clang__ && __GNUC__ < 11)\n#error\n#endif\n"


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"gradblame: {message}", file=sys.stderr, flush=True)


def torch_folder() -> Path:
    return Path(torch.__file__).parent


def torch_release() -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def require_supported_torch() -> None:
    if torch_release() < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise BuildError(f"torch {torch.__version__} is not supported: gradblame needs torch {oldest} or later")


def cache_key() -> str:
    """Leaves out paths and the compiler, so that a cache can be shipped to a machine that has none."""
    digest = hashlib.sha256()
    core_library = torch_folder() / "lib" / "libtorch_cpu.so"
    build = (torch.version.git_version, core_library.stat().st_size if core_library.exists() else 0)
    digest.update(repr((build, torch.compiled_with_cxx11_abi(), _flags())).encode())
    patterns = [pattern for unit in UNITS.values() for pattern in unit]
    patterns += ["runtime/*.h", *{f"{os.path.dirname(pattern)}/*.h" for pattern in patterns}]
    for path in sorted(path for pattern in patterns for path in SOURCES.glob(pattern)):
        digest.update(path.read_bytes())
    return f"torch-{torch.__version__}-{sysconfig.get_config_var('SOABI')}-{digest.hexdigest()[:16]}"


def library_name() -> str:
    return f"{cache_key()}.so"


def recorder_library() -> Path:
    """The path of the compiled recorder. Builds it if the cache lacks it."""
    require_supported_torch()
    library = _cache.produce(library_name(), _build)
    if not _is_whole(library):
        raise BuildError(f"{library} is damaged: copy it again, or run `gradblame build --force`")
    return library


def _is_whole(library: Path) -> bool:
    """Loading half a library kills the process. An ELF file ends with its table of sections."""
    header = struct.Struct("=4s36xQ10xHH")
    content = library.read_bytes()
    magic, table, entry_size, entries = header.unpack_from(content.ljust(header.size))
    return bool(magic == b"\x7fELF" and table + entry_size * entries <= len(content))


def _flags() -> list[str]:
    distributed = ["-DUSE_DISTRIBUTED"] if torch.distributed.is_available() else []
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    common = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-fno-access-control", "-w"]
    return [*common, abi, *distributed]


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    present = [each for each in ([chosen] if chosen else [[name] for name in _COMPILERS]) if shutil.which(each[0])]
    for program, *words in present:
        command = [os.path.abspath(program) if os.sep in program else program, *words]
        probe = [*command, "-std=c++20", "-E", "-x", "c++", "-"]
        if subprocess.run(probe, input=_CXX20_PROBE, capture_output=True).returncode == 0:
            return command
    if present:
        problem = f"{shlex.join(present[0])} cannot compile C++20"
    else:
        problem = f"CXX names {chosen[0]}, which does not exist" if chosen else "there is no C++ compiler"
    raise BuildError(
        f"{problem}: install g++ 11 or later (Debian and Ubuntu: apt install g++), set CXX to one, "
        "or bring a cache from `gradblame build`"
    )


def include_folders() -> list[Path]:
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        raise BuildError(
            f"Python's headers are not in {python_headers}: install them (Debian and Ubuntu: apt install {package})"
        )
    # conda-forge keeps torch's headers in the environment's own include folder.
    candidates = [torch_folder() / "include", Path(sys.prefix) / "include", Path(sys.base_prefix) / "include"]
    folders = [folder for folder in candidates if (folder / "ATen" / "record_function.h").exists()]
    if not folders:
        raise BuildError(f"torch's C++ headers are not in {candidates[0]}: reinstall torch with them")
    return [folders[0], folders[0] / "torch/csrc/api/include", python_headers]


def _run_all(commands: list[list[str]], scratch: Path, kept_log: Path) -> None:
    log = scratch / "log"
    options = {**os.environ, "TMPDIR": str(scratch)}  # Whatever a killed compiler leaves is swept with the rest.
    with log.open("w") as output, contextlib.ExitStack() as running:
        compilers = []
        for command in commands:
            compiler = subprocess.Popen(
                command, cwd=SOURCES, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=options
            )
            compilers.append(running.enter_context(compiler))
            running.callback(compiler.terminate)
        statuses = [compiler.wait() for compiler in compilers]
    if any(statuses):
        lines = log.read_text(errors="replace").splitlines()
        first = next((line for line in lines if "error" in line), lines[0] if lines else "no message")
        log.replace(kept_log)
        advice = "This torch is newer than any tested: look for a newer gradblame. " if is_untested_torch() else ""
        raise BuildError(
            f"the recorder does not compile for torch {torch.__version__} ({first.strip()}). "
            f"{advice}The compiler's whole output is in {kept_log}"
        )


def is_untested_torch() -> bool:
    return torch_release() > NEWEST_TESTED_TORCH


def _build(draft: Path) -> None:
    scratch, cache = draft.parent, draft.parent.parent
    compiler = find_compiler()
    # The sources go by relative paths, so that CXX="ccache g++" knows them again in another environment.
    flags = [*_flags(), "-I.", *(f"-I{folder.absolute()}" for folder in include_folders())]
    spare = f" in {cache}, as {_cache.usual_folder()} cannot be written" if cache != _cache.usual_folder() else ""
    say(f"building the recorder for torch {torch.__version__}{spare} (once, about a minute)")
    started = time.monotonic()
    log = cache / f"{draft.name}.log"
    commands, objects = [], []
    for unit, patterns in UNITS.items():
        files = [path.relative_to(SOURCES) for pattern in patterns for path in sorted(SOURCES.glob(pattern))]
        objects.append(str(scratch / f"{unit}.o"))
        included = [word for path in files[:-1] for word in ("-include", str(path))]
        commands.append([*compiler, *flags, *included, "-c", str(files[-1]), "-o", objects[-1]])
    _run_all(commands, scratch, log)
    # No run path: torch's libraries are loaded before this one, wherever they are installed.
    libraries = [
        f"-L{torch_folder().absolute() / 'lib'}",
        f"-L{Path(sys.prefix) / 'lib'}",
        "-ltorch_cpu",
        "-lc10",
        "-ldl",
    ]
    _run_all([[*compiler, "-shared", *objects, *libraries, "-o", str(draft)]], scratch, log)
    log.unlink(missing_ok=True)
    say(f"built in {time.monotonic() - started:.0f} s")
