"""Adding Transformer Engine, with programs that record their arguments in place of uv and the compiler."""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import requires, version

import pytest
from packaging.requirements import Requirement

from nemo_rl_lite.add_transformer_engine import needs, one_unit, stamp, steps
from nemo_rl_lite.errors import RunError, UserError
from tests.jobs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
RECORDER = """#!/bin/sh
echo "$* ${NVTE_BUILD_USE_NVIDIA_WHEELS:+| $("$CUDA_HOME/bin/nvcc" -V)}" >> "$0.log"
case "$*" in *"${FAIL_AT:-never}"*) exit 1 ;; esac
"""


@pytest.fixture
def uv(tmp_path, monkeypatch):
    """A stand-in for uv. Returns a function that lists its calls so far."""
    program = tmp_path / "bin/uv"
    program.parent.mkdir()
    program.write_text(RECORDER)
    program.chmod(0o755)
    log = tmp_path / "bin/uv.log"
    log.touch()
    monkeypatch.setenv("UV", str(program))
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    monkeypatch.delenv("UV_PROJECT_ENVIRONMENT", raising=False)
    return lambda: log.read_text().splitlines()


@pytest.fixture
def versions(uv, tmp_path, monkeypatch):
    """What is installed, in an environment that has all that the build needs."""
    versions = {"torch": "2.11.0", "nvidia-cuda-runtime": "13.0.96", "nvidia-cublas": "13.1.0.3"}
    extra = [f"{name}; extra == 'cuda'" for name in PROJECT["project"]["optional-dependencies"]["cuda"]]
    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("CXX", "true")
    monkeypatch.setattr(needs.sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setattr(needs, "requires", lambda name: ["torch>=2.11", "wandb; extra == 'wandb'", *extra])
    monkeypatch.setattr(needs, "installed", versions.get)
    monkeypatch.setattr(stamp, "installed", versions.get)
    monkeypatch.setattr(stamp, "FILE", tmp_path / stamp.FILE.name)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(steps, "LOAD", "pass")
    return versions


def test_one_message_names_all_that_is_missing_before_anything_changes(versions, uv, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (tmp_path / "Python.h").unlink()
    del versions["nvidia-cuda-runtime"]
    with pytest.raises(UserError, match=r"(?s)no-such-compiler.*Python\.h.*CUDA 13"):
        steps.add()
    assert uv() == []


def test_it_builds_for_the_torch_that_is_there_and_never_moves_it(versions, uv):
    steps.add()
    with_deps, without_deps, build = (call.split() for call in uv())
    assert {"onnx", "nvidia-cuda-crt==13.0.*"} <= set(with_deps)
    assert not [word for word in with_deps if word.startswith(("torch", "nvdlfw", "nvidia-cublas", "wandb"))]
    assert {"--no-deps", "nvdlfw-inspect", "nvidia-cublas==13.2.*"} <= set(without_deps)
    assert {"--no-deps", "--no-build-isolation", "--no-cache-dir", "--force-reinstall"} <= set(build)
    assert build[-2:] == ["release", "13.0"]


def test_a_cublas_that_is_new_enough_stays(versions, uv):
    versions["nvidia-cublas"] = "13.10.0.1"
    steps.add()
    assert "cublas" not in " ".join(word for call in uv() for word in call.split() if "/" not in word)


def test_a_build_is_stale_once_torch_changes_or_it_is_uninstalled(versions):
    steps.add()
    assert not stamp.is_current()
    versions[stamp.BINDING] = stamp.RELEASE
    assert stamp.is_current()
    versions["torch"] = "2.16.0"
    assert not stamp.is_current()


def test_a_failed_build_leaves_no_stamp(versions, monkeypatch):
    monkeypatch.setenv("FAIL_AT", stamp.BINDING)
    with pytest.raises(RunError, match="Could not install Transformer Engine"):
        steps.add()
    assert not stamp.FILE.exists()


def test_a_build_that_does_not_load_is_an_error(versions, monkeypatch):
    monkeypatch.setattr(steps, "LOAD", "raise OSError('undefined symbol')")
    with pytest.raises(RunError, match=r"(?s)undefined symbol.*does not load"):
        steps.add()


def test_setuptools_calls_the_plug_in_that_joins_the_sources(tmp_path):
    one_unit.register(tmp_path)
    script = """from setuptools import Distribution, Extension
extension = Extension("binding", ["b.cpp", "a.cpp"], extra_compile_args={"cxx": []})
print(*Distribution({"ext_modules": [extension]}).ext_modules[0].sources)"""
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    unit = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert (tmp_path / unit.strip()).read_text() == '#include "a.cpp"\n#include "b.cpp"\n'


@pytest.mark.parametrize(
    ("words", "stamped", "wanted"),
    [
        ("python train.py", False, False),
        ("python train.py", True, True),
        ("--no-group pinned --extra cuda python train.py", False, True),
        ("--no-dev --extra wandb --extra=cuda python", False, True),
        ("python script.py --extra cuda", False, False),
        ("--extra", False, False),
    ],
)
def test_run_keeps_transformer_engine_once_it_is_built_or_asked_for(uv, tmp_path, words, stamped, wanted):
    shutil.copy(ROOT / "run", tmp_path)
    if stamped:
        (tmp_path / ".venv").mkdir()
        (tmp_path / ".venv" / stamp.FILE.name).touch()
    subprocess.run([tmp_path / "run", *words.split()], check=True)
    *before, last = uv()
    flags = "--no-group torch-cublas --group engine-cublas --extra cuda " if wanted else ""
    assert last.strip() == f"run --project {tmp_path} {flags}{words}"
    assert ["add_transformer_engine --if-stale" in call for call in before] == ([True] if wanted else [])


def test_the_copy_of_torchs_cuda_versions_differs_only_in_cublas():
    [copy] = PROJECT["tool"]["uv"]["dependency-metadata"]
    if f"torch=={version('torch')}" not in PROJECT["dependency-groups"]["pinned"]:
        pytest.skip("This is not the pinned torch.")
    [toolkit] = [Requirement(line) for line in requires("torch") if line.startswith(copy["name"])]
    assert copy["version"] in toolkit.specifier
    real = {
        requirement.name: requirement.specifier
        for requirement in map(Requirement, requires(copy["name"]))
        if any(requirement.marker.evaluate({"extra": extra}) for extra in toolkit.extras)
    }
    copied = dict(line.split("==") for line in copy["requires-dist"] if "cublas" not in line)
    copied["nvidia-cublas"] = PROJECT["dependency-groups"]["torch-cublas"][0].split(";")[0].split("==")[1]
    assert copied.keys() == real.keys()
    assert all(copied[name] in real[name] for name in real)
