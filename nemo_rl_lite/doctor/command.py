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
from nemo_rl_lite.doctor.checks import ALONE, TOGETHER, Check
from nemo_rl_lite.doctor.examiner import Examiner, Verdict
from nemo_rl_lite.doctor.models import SHAPES, save_models
from nemo_rl_lite.doctor.processes import FORKS, Processes
from nemo_rl_lite.errors import RunError, WorkerError
from nemo_rl_lite.preflight.hardware import local_gpus, missing_for_triton

PACKAGES = ("torch", "triton", "transformers", "megatron-core", "ray")
FP8_CAPABILITY = (8, 9)


def doctor() -> None:
    started, report = time.monotonic(), _Report()
    os.environ.pop("RAY_ADDRESS", None)  # it is this machine that is checked
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or else an import starts CUDA, which no fork survives
    with tempfile.TemporaryDirectory() as folder:
        scratch, gpus = Path(folder), local_gpus()
        FORKS.set_forkserver_preload(["nemo_rl_lite.doctor.warm"])
        lacking = _check_machine(report, scratch, list(gpus))
        examiner = Examiner(scratch, {} if "a GPU" in lacking else gpus)
        for checks in (ALONE, TOGETHER):
            _run(checks, examiner, lacking, report)
    report.close(time.monotonic() - started)


class _Report:
    def __init__(self) -> None:
        self.passed = self.skipped = 0
        self.failures: dict[str, Verdict] = {}

    def add(self, name: str, verdict: Verdict, off: str = "") -> None:
        if verdict.passed:
            self.passed += 1
        else:
            self.failures[name] = verdict
        self._line("ok" if verdict.passed else "FAILED", name, verdict.summary)
        if off and not verdict.passed:
            self._line("", "", f"To do without it: {off}")

    def skip(self, name: str, reason: str) -> None:
        self.skipped += 1
        self._line("not checked", name, reason)

    def close(self, seconds: float) -> None:
        for name, verdict in self.failures.items():
            if verdict.details:
                print(f"\n{name}:\n{verdict.details.strip()}", file=sys.stderr)
        tally = f"\n{self.passed} passed, {len(self.failures)} failed, {self.skipped} not checked, in {seconds:.0f} s."
        if self.failures:
            raise RunError(tally)
        print(tally)

    def _line(self, state: str, name: str, text: str) -> None:
        print(f"{state:13}{name:40}{text}", flush=True)


def _check_machine(report: _Report, scratch: Path, gpus: list[str]) -> dict[str, str]:
    """Makes the models too. Returns each need of a check that is not met, with the reason."""
    has_engine = find_spec("transformer_engine") is not None
    packages = (*PACKAGES, "transformer-engine") if has_engine else PACKAGES
    lacking = {}
    if not has_engine:
        lacking = dict.fromkeys(("Transformer Engine", "FP8"), "Transformer Engine is not installed.")
    with Processes([{}], scratch / "log") as process:
        try:
            [cuda] = process.run(probes.import_libraries, [()])
            process.run(save_models, [(list(SHAPES) if gpus else ["qwen3"], scratch)])
        except WorkerError as error:
            advice = "Transformer Engine does not load: see docs/install.md." if has_engine else "It does not import."
            report.add("The install", Verdict(False, advice, str(error)))
            raise RunError(f"{error}\nNothing else can be checked until the libraries import.") from None
        report.add("The install", Verdict(True, ", ".join(f"{name} {version(name)}" for name in packages)))
        no_gpu = dict.fromkeys(("a GPU", "Transformer Engine", "FP8"), "There is no usable NVIDIA GPU.")
        if not gpus:
            report.skip("The GPUs", "This machine shows none, so training here runs on the CPU.")
            return no_gpu
        try:
            [(name, capability)] = process.run(probes.first_gpu, [()])
        except WorkerError as error:
            summary = f"torch cannot use them. It is built for CUDA {cuda}, and needs a driver for that."
            report.add("The GPUs", Verdict(False, summary, str(error)), "cluster.device=cpu")
            return no_gpu
    shared = ", which two ranks share for NCCL's checks" if len(gpus) == 1 else ""
    report.add("The GPUs", Verdict(True, f"{len(gpus)} x {name}{shared}"))
    if capability < FP8_CAPABILITY:
        lacking["FP8"] = f"The {name} has no FP8."
    if missing := missing_for_triton():
        allowed = KernelsConfig().without_triton()
        lacking |= {kernel: f"Triton needs {missing}." for kernel, is_on in allowed if not is_on}
    return lacking


def _run(checks: Sequence[Check], examiner: Examiner, lacking: dict[str, str], report: _Report) -> None:
    reasons = {check.name: _why_not(check, examiner.broken, lacking) for check in checks}
    verdicts = examiner.verdicts([check for check in checks if not reasons[check.name]])
    failed = set()
    for check in checks:
        if reason := reasons[check.name]:
            report.skip(check.name, reason)
            continue
        report.add(check.name, verdict := next(verdicts), check.off)
        if check.kernels and not verdict.passed:
            failed.add(check.kernels[0])
    examiner.broken |= failed


def _why_not(check: Check, broken: set[str], lacking: dict[str, str]) -> str | None:
    if reason := next((lacking[need] for need in (check.needs, *check.relies_on) if need in lacking), None):
        return reason
    if culprit := next((kernel for kernel in check.relies_on if kernel in broken), None):
        return f"It needs {culprit}, which has failed."
    return None
