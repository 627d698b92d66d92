"""Builds the stand-in for a Python's torch. See docs/contributing.md.

building.py PYTHON FOLDER COMMAND...    builds it into FOLDER, and runs the command on it
"""

import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
RUNTIME, DRIVER, NCCL, BLAS = "libcudart.so.13", "libcuda.so.1", "libnccl.so.2", "libblas_stand_in.so"
CUDA_NOT_SUPPORTED, NCCL_INTERNAL_ERROR = 801, 3
FIND_TORCH = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"


class DoesNotFit(Exception):
    pass


def _symbols(library, option, pattern):
    listed = subprocess.check_output(["nm", "-D", option, library], text=True)
    return re.findall(rf"^\w*\s+[TWU] ({pattern}\w*)", listed, re.MULTILINE)


def _failing(names, error):
    """Each call that the sources leave out fails."""
    return "".join(f'extern "C" [[gnu::weak]] int {name}() {{ return {error}; }}\n' for name in names)


def _counting(names):
    """A matrix product counts as one kernel."""
    launch = "cudaLaunchKernel(0, 0, 0, 0, 0, 0, 0, 0)"
    calls = (f"int {name}() {{ return {launch if re.search('[Gg]em[mv]', name) else 0}; }}\n" for name in names)
    return (
        f'extern "C" {{\nint cudaLaunchKernel(void*, long, int, long, int, void*, long, void*);\n{"".join(calls)}}}\n'
    )


def _build(torch, folder):
    cuda, nccl = torch.parent / "nvidia/cu13", torch.parent / "nvidia/nccl"
    runtime_calls = _symbols(cuda / "lib" / RUNTIME, "--defined-only", "_*cuda")
    driver_calls = _symbols(torch / "lib/libcaffe2_nvrtc.so", "--undefined-only", "cu[A-Z]")
    nccl_calls = _symbols(nccl / "lib" / NCCL, "--defined-only", "nccl")
    (folder / "other_cuda.cpp").write_text(_failing(runtime_calls + driver_calls, CUDA_NOT_SUPPORTED))
    (folder / "other_nccl.cpp").write_text(_failing(nccl_calls, NCCL_INTERNAL_ERROR))
    (folder / "blas.cpp").write_text(_counting(_symbols(torch / "lib/libtorch_cuda.so", "--undefined-only", "cublas")))
    (folder / "versions").write_text(f"{RUNTIME} {{ global: *; }};")

    def link(name, *words):
        includes = [f"-I{each}" for each in (HERE / "include", cuda / "include", nccl / "include", torch / "include")]
        options = ["-std=c++20", "-O1", "-DNDEBUG", "-w", "-fPIC", "-shared", f"-Wl,-soname,{name}"]
        subprocess.check_call(["c++", *options, *includes, *words, "-o", name], cwd=folder)

    parts = [HERE / f"{name}.cpp" for name in ("devices", "memory", "streams")]
    link(RUNTIME, *parts, "other_cuda.cpp", "-Wl,--version-script=versions")
    link(DRIVER, "-Wl,--no-as-needed", RUNTIME)
    link(BLAS, "blas.cpp")
    link(NCCL, HERE / "nccl.cpp", "other_nccl.cpp")
    link("libkernels.so", HERE / "kernels.cpp", f"-L{torch}/lib", "-ltorch_cpu", "-lc10")
    about = folder / "cuda_stand_in-0.dist-info"
    about.mkdir(exist_ok=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: cuda_stand_in\nVersion: 0\n")
    (about / "entry_points.txt").write_text("[torch.backends]\ncuda_stand_in = stand_in_kernels:install\n")
    for name in ("stand_in_kernels.py", "cuda_stand_in.py"):
        shutil.copy(HERE / name, folder)


def environment_for(python, folder):
    """The variables under which a process has stand-in devices."""
    torch, folder = Path(subprocess.check_output([python, "-c", FIND_TORCH], text=True).strip()), Path(folder).resolve()
    if platform.machine() != "x86_64" or not (torch.parent / "nvidia/cu13/lib" / RUNTIME).exists():
        raise DoesNotFit("the stand-in needs x86-64 and a wheel of torch for CUDA 13")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        newest = max(each.stat().st_mtime for each in [torch / "version.py", *HERE.glob("*.*")])
        if not (last := folder / "cuda_stand_in.py").exists() or last.stat().st_mtime < newest:
            _build(torch, folder)
    preloaded = " ".join(str(folder / name) for name in (RUNTIME, DRIVER, NCCL, BLAS))
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"LD_PRELOAD": preloaded, "PYTHONPATH": search_path, "DISABLE_ADDMM_CUDA_LT": "1"}


if __name__ == "__main__":
    os.execvpe(sys.argv[3], sys.argv[3:], os.environ | environment_for(sys.argv[1], sys.argv[2]))
