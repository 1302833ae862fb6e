"""Installs what Transformer Engine needs, compiles its PyTorch binding, and sees that it loads."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from nemo_rl_lite.add_transformer_engine import needs, one_unit, stamp
from nemo_rl_lite.errors import RunError

PARTS = ("transformer-engine", "transformer-engine-cu13", stamp.BINDING)
# With the torch that is here, and never from a wheel that was built for another.
FROM_SOURCE = ("--no-build-isolation", "--no-cache-dir", "--force-reinstall", f"--no-binary={stamp.BINDING}")
SWITCHES = {
    "NVTE_PYTORCH_FORCE_BUILD": "TRUE",  # or it tries to download a wheel first
    "NVTE_BUILD_USE_NVIDIA_WHEELS": "1",  # torch's own CUDA headers, whether or not there is a toolkit
    "NVTE_WITH_NCCL_EP": "0",  # unused here, and it needs a newer NCCL than torch 2.11 has
    "NVTE_NO_LOCAL_VERSION": "1",  # or its version takes the hash of any repository around the build
}
LOAD = "import torch, transformer_engine.pytorch"  # torch first, so that its CUDA libraries are the ones found


def add() -> None:
    needs.check()
    with_deps, without_deps = needs.packages()
    _install("what Transformer Engine needs", with_deps)
    _install("what Transformer Engine needs", ["--no-deps", *without_deps])
    torch = f"torch {stamp.installed('torch')}"
    _say(f"Compiling Transformer Engine {stamp.RELEASE} for {torch}. This takes a few minutes.")
    # Not in /tmp, where some clusters let no program run.
    with tempfile.TemporaryDirectory(dir=sys.prefix) as folder:
        # In one command, which installs none of them if the build fails: Megatron does not load beside a part.
        parts = [f"{part}=={stamp.RELEASE}" for part in PARTS]
        _install("Transformer Engine", ["--no-deps", *FROM_SOURCE, *parts], _build_environment(Path(folder)))
    stamp.write()
    _check_that_it_loads()
    _say(f"Transformer Engine {stamp.RELEASE} is installed, for {torch} and cuBLAS {stamp.installed('nvidia-cublas')}.")


def _build_environment(folder: Path) -> dict[str, str]:
    one_unit.register(folder)
    # The build only asks nvcc for its version, and would stop at that of an old toolkit, whose files it does not use.
    nvcc = folder / "bin/nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(f"#!/bin/sh\necho release {needs.cuda_release()}\n")
    nvcc.chmod(0o755)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {**os.environ, **SWITCHES, "CUDA_HOME": str(folder), "CXX": needs.compiler(), "PYTHONPATH": path}


def _install(what: str, arguments: list[str], environment: Mapping[str, str] | None = None) -> None:
    if subprocess.run([*needs.installer(), *arguments], env=environment, stdout=sys.stderr).returncode:
        raise RunError(f"Could not install {what}. The cause is above.")


def _check_that_it_loads() -> None:
    loading = subprocess.run([sys.executable, "-c", LOAD], capture_output=True, text=True)
    if loading.returncode:
        raise RunError(f"{loading.stderr}\nTransformer Engine is installed but does not load. See docs/install.md.")


def _say(text: str) -> None:
    print(text, file=sys.stderr)  # `./run` may build before a command whose output is piped
