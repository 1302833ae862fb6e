"""What the build needs of this machine, and which packages it adds."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path

from nemo_rl_lite.add_transformer_engine.stamp import installed
from nemo_rl_lite.errors import UserError

LEAST_CUBLAS = (13, 2)


def check() -> None:
    """Names all that is missing, before anything changes."""
    missing = []
    if not shutil.which(shlex.split(compiler())[0]):
        missing.append(f"A C++ compiler: there is no `{compiler()}`. Install g++, or name another in CXX.")
    if not python_header().is_file():
        package = f"python{sysconfig.get_python_version()}-dev"
        missing.append(f"Python's headers: there is no {python_header()}. On Debian and Ubuntu, install {package}.")
    if _release("nvidia-cuda-runtime")[:1] != (13,):
        missing.append(f"A torch with CUDA 13 from pip, as `pip install torch` gives. This is {installed('torch')}.")
    if not installer():
        missing.append("pip in this environment, or uv on the PATH.")
    if not os.access(sys.prefix, os.W_OK):
        missing.append(f"The right to write to {sys.prefix}.")
    if missing:
        raise UserError("\n  ".join(["Transformer Engine cannot be built without:", *missing]))


def python_header() -> Path:
    """Returns where this Python's `Python.h` belongs. Triton needs it too, and looks in the same place."""
    return Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")


def compiler() -> str:
    return os.environ.get("CXX", "").strip() or "c++"


def installer() -> list[str]:
    """Returns the start of a command that installs into this environment, or nothing."""
    uv = os.environ.get("UV")  # set by `uv run`
    if not uv and find_spec("pip"):
        return [sys.executable, "-m", "pip", "install"]
    uv = uv or shutil.which("uv")
    return [uv, "pip", "install", "--python", sys.executable] if uv else []


def cuda_release() -> str:
    """Returns the release of torch's own CUDA, such as 13.0."""
    return ".".join(map(str, _release("nvidia-cuda-runtime")))


def packages() -> tuple[list[str], list[str]]:
    """Returns the packages to install with their dependencies, and those whose dependencies would move torch."""
    lines = [line.partition(";") for line in requires("nemo-rl-lite") or []]
    extra = [name.strip() for name, _, marker in lines if re.search(r"extra == .cuda.", marker)]
    without_deps = [name for name in extra if name.startswith("nvdlfw-inspect")]
    with_deps = [name for name in extra if name not in without_deps]
    # The headers that torch's CUDA lacks. Transformer Engine also needs them for the kernels it compiles in a run.
    with_deps += [f"nvidia-cuda-{part}=={cuda_release()}.*" for part in ("crt", "cccl")]
    if _release("nvidia-cublas") < LEAST_CUBLAS:
        without_deps.append("nvidia-cublas=={}.{}.*".format(*LEAST_CUBLAS))
    return with_deps, without_deps


def _release(package: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", installed(package) or "")[:2]))
