"""Prints a line for the install, for the devices and for each check."""

import os
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from nemo_rl_lite.config.policy import KernelsConfig
from nemo_rl_lite.doctor import probes
from nemo_rl_lite.doctor.checks import INTEGRATION_CHECKS, KERNEL_CHECKS, Check
from nemo_rl_lite.doctor.models import SHAPES, save_models
from nemo_rl_lite.doctor.processes import FORKS, Processes
from nemo_rl_lite.doctor.runner import CheckResult, CheckRunner
from nemo_rl_lite.errors import RunError, WorkerError
from nemo_rl_lite.preflight.hardware import local_gpus, missing_for_triton

PACKAGES = ("torch", "triton", "transformers", "megatron-core", "ray")
FP8_CAPABILITY = (8, 9)


def doctor() -> None:
    started = time.monotonic()
    report = _Report()
    os.environ.pop("RAY_ADDRESS", None)  # it is this machine that is checked
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or else an import starts CUDA, which no fork survives
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # checks share the cores, so idle threads must not spin
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        gpus = local_gpus()
        FORKS.set_forkserver_preload(["nemo_rl_lite.doctor.preload"])
        unmet_needs = _check_machine(report, scratch, list(gpus))
        runner = CheckRunner(scratch, {} if "a GPU" in unmet_needs else gpus)
        for checks in (KERNEL_CHECKS, INTEGRATION_CHECKS):
            _run(checks, runner, unmet_needs, report)
    report.close(time.monotonic() - started)


class _Report:
    """Prints each result as it comes, and the totals at the end."""

    def __init__(self) -> None:
        self.passed = 0
        self.skipped = 0
        self.failures: dict[str, CheckResult] = {}

    def add(self, name: str, result: CheckResult, off: str = "") -> None:
        if result.passed:
            self.passed += 1
        else:
            self.failures[name] = result
        self._line("ok" if result.passed else "FAILED", name, result.summary)
        if off and not result.passed:
            self._line("", "", f"To do without it: {off}")

    def skip(self, name: str, reason: str) -> None:
        self.skipped += 1
        self._line("not checked", name, reason)

    def close(self, seconds: float) -> None:
        for name, result in self.failures.items():
            if result.details:
                print(f"\n{name}:\n{result.details.strip()}", file=sys.stderr)
        tally = f"\n{self.passed} passed, {len(self.failures)} failed, {self.skipped} not checked, in {seconds:.0f} s."
        if self.failures:
            raise RunError(tally)
        print(tally)

    def _line(self, state: str, name: str, text: str) -> None:
        print(f"{state:13}{name:40}{text}", flush=True)


def _check_machine(report: _Report, scratch: Path, gpus: list[str]) -> dict[str, str]:
    """Makes the models too. Returns each need of a check that is not met, with the reason."""
    has_engine = find_spec("transformer_engine") is not None
    packages = [*PACKAGES, "transformer-engine"] if has_engine else [*PACKAGES]
    unmet_needs = {}
    if not has_engine:
        unmet_needs = dict.fromkeys(("Transformer Engine", "FP8"), "Transformer Engine is not installed.")
    if find_spec("fla"):
        packages.append("fla-core")
    else:
        unmet_needs["flash-linear-attention"] = "The extra `hybrid` is not installed."
    with Processes([{}], scratch / "log") as process:
        try:
            [cuda] = process.run(probes.import_libraries, [()])
            process.run(save_models, [(list(SHAPES) if gpus else ["qwen3"], scratch)])
        except WorkerError as error:
            advice = "Transformer Engine does not load: see docs/install.md." if has_engine else "It does not import."
            report.add("The install", CheckResult(False, advice, str(error)))
            raise RunError(f"{error}\nNothing else can be checked until the libraries import.") from None
        report.add("The install", CheckResult(True, ", ".join(f"{name} {version(name)}" for name in packages)))
        gpu_needs = ("a GPU", "Transformer Engine", "FP8", "flash-linear-attention")
        no_gpu = dict.fromkeys(gpu_needs, "There is no usable NVIDIA GPU.")
        if not gpus:
            report.skip("The GPUs", "This machine shows none, so training here runs on the CPU.")
            return no_gpu
        try:
            [(name, capability)] = process.run(probes.first_gpu, [()])
        except WorkerError as error:
            summary = f"torch cannot use them. It is built for CUDA {cuda}, and needs a driver for that."
            report.add("The GPUs", CheckResult(False, summary, str(error)), "cluster.device=cpu")
            return no_gpu
    shared = ", which the ranks share for NCCL's checks" if len(gpus) == 1 else ""
    report.add("The GPUs", CheckResult(True, f"{len(gpus)} x {name}{shared}"))
    if capability < FP8_CAPABILITY:
        unmet_needs["FP8"] = f"The {name} has no FP8."
    if missing := missing_for_triton():
        allowed = KernelsConfig().without_triton()
        unmet_needs |= {kernel: f"Triton needs {missing}." for kernel, is_on in allowed if not is_on}
    return unmet_needs


def _run(checks: Sequence[Check], runner: CheckRunner, unmet_needs: dict[str, str], report: _Report) -> None:
    reasons = {check.name: _reason_to_skip(check, runner.broken, unmet_needs) for check in checks}
    results = runner.results([check for check in checks if not reasons[check.name]])
    failed = set()
    for check in checks:
        if reason := reasons[check.name]:
            report.skip(check.name, reason)
            continue
        result = next(results)
        report.add(check.name, result, check.off)
        if check.kernels and not result.passed:
            failed.add(check.kernels[0])
    runner.broken |= failed


def _reason_to_skip(check: Check, broken: set[str], unmet_needs: dict[str, str]) -> str | None:
    for need in (check.needs, *check.relies_on):
        if need in unmet_needs:
            return unmet_needs[need]
    for kernel in check.relies_on:
        if kernel in broken:
            return f"It needs {kernel}, which has failed."
    return None
