"""Runs checks side by side, each model's plain run only once."""

import os
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from nemo_rl_lite.config.settings import nested
from nemo_rl_lite.data.tokenization.tokenizer import Tokenizer
from nemo_rl_lite.doctor import measurement
from nemo_rl_lite.doctor.checks import KERNELS, PLAIN, WITH_EXPERTS, Check
from nemo_rl_lite.doctor.models import MAX_LENGTH, VOCAB
from nemo_rl_lite.doctor.processes import LocalWorkers
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.launch.ray.launcher import on_ray
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight import make_plan

TOKENIZER = cast(Tokenizer, SimpleNamespace(vocab_size=VOCAB))
"""The checks give token ids, and ask nothing else of it."""
BYTES_FOR_A_RUN = 4 * 2**30
"""On a GPU: two ranks, most of it CUDA's own."""
LABELS = {"logprobs": "log-probs", "gradients": "gradients", "sampler": "sampler", "tokens": "tokens"}


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check: a summary for its line, and for a failure the error in full."""

    passed: bool
    summary: str
    details: str = ""


class CheckRunner:
    """Runs checks on threads, as many at once as the cores and the GPUs' memory allow."""

    def __init__(self, scratch: Path, gpus: Mapping[str, int]) -> None:
        """`scratch` holds the models, and `gpus` gives each one's memory."""
        self.scratch = scratch
        self.gpus = list(gpus)
        self.broken: set[str] = set()
        """Kernels that have failed, which later checks leave off."""
        at_once = min([len(os.sched_getaffinity(0)), *(memory // BYTES_FOR_A_RUN for memory in gpus.values())])
        self._slots = threading.Semaphore(max(1, at_once))
        self._planning = threading.Lock()  # building a model of transformers sets torch's global hooks
        self._plain: dict[tuple[str, str], Future[measurement.Measurement]] = {}

    def results(self, checks: Sequence[Check]) -> Iterator[CheckResult]:
        """Yields the results in order, each as soon as it is known."""
        with ThreadPoolExecutor(1 + 2 * sum(len(check.models) for check in checks)) as threads:
            running = []
            for check in checks:
                if check.kind in ("compare", "ray"):
                    self._start_plain_runs(check, threads)
                running.append({model: threads.submit(self._differences, check, model) for model in check.models})
            for check, by_model in zip(checks, running, strict=True):
                yield _judge(check, by_model)

    def _start_plain_runs(self, check: Check, threads: ThreadPoolExecutor) -> None:
        for model in check.models:
            key = (model, str(check.plain_settings))
            if key not in self._plain:
                self._plain[key] = threads.submit(self._measure, self._plan(model, PLAIN, check.plain_settings))

    def _differences(self, check: Check, model: str) -> dict[str, float]:
        kernels = {f"{KERNELS}.{name}": False for name in self.broken}
        if check.kernels is not None:
            kernels = PLAIN | {f"{KERNELS}.{name}": True for name in check.kernels}
        plan = self._plan(model, kernels, check.for_both, check.settings, {"cluster.gpus_per_node": check.ranks})
        if check.kind == "resume":
            with self._policy(plan) as (policy, _):
                return measurement.resume_differences(policy, Path(tempfile.mkdtemp(dir=self.scratch), "checkpoint"))
        if check.kind == "transfer":
            with self._policy(plan) as (policy, _):
                return measurement.transfer_differences(policy)
        plain = self._plain[model, str(check.plain_settings)]
        if check.kind == "ray":
            with (
                self._slots,
                on_ray(plan, self.scratch) as start_workers,
                start_workers(Path(plan.model_name)) as workers,
            ):
                logprobs = measurement.batch_logprobs(Policy(plan, workers, TOKENIZER))
            return {"logprobs": float(np.abs(logprobs - plain.result().logprobs).mean())}
        return self._measure(plan).differences(plain.result())

    def _measure(self, plan: Plan) -> measurement.Measurement:
        with self._policy(plan) as (policy, workers):
            return measurement.measure(policy, workers)

    @contextmanager
    def _policy(self, plan: Plan) -> Iterator[tuple[Policy, LocalWorkers]]:
        with (
            self._slots,
            LocalWorkers(plan, self.gpus, self.scratch) as workers,
            closing(Policy(plan, workers, TOKENIZER)) as policy,
        ):
            yield policy, workers

    def _plan(self, model: str, *settings: Mapping[str, Any]) -> Plan:
        dotted: dict[str, Any] = {
            "policy.model_name": str(self.scratch / model),
            "policy.max_total_sequence_length": MAX_LENGTH,
            "policy.max_grad_norm": None,
            "policy.sequence_packing.train_mb_tokens": MAX_LENGTH,
            "policy.generation.kv_cache_tokens": 4 * MAX_LENGTH,
            "policy.router_replay.enabled": model in WITH_EXPERTS,
            "cluster.device": "cuda" if self.gpus else "cpu",
            "cluster.gpus_per_node": 1,
            "output_dir": str(self.scratch),
            "dry_run": True,  # which lets the plan have more ranks than there are GPUs
        }
        for more in settings:
            dotted |= more
        with self._planning:
            return make_plan(nested(dotted), with_data=False)


def _judge(check: Check, results: Mapping[str, Future[dict[str, float]]]) -> CheckResult:
    limits = asdict(check.limits)
    worst: dict[str, float] = {}
    for model, result in results.items():
        if error := result.exception():
            last_line = next((line for line in reversed(str(error).splitlines()) if line.strip()), repr(error))
            return CheckResult(False, f"with {model}: {last_line[:200]}", str(error))
        for name, difference in result.result().items():
            if not difference <= limits[name]:  # a NaN too
                summary = f"with {model}: {LABELS[name]} off by {difference:.2g}, limit {limits[name]:g}"
                return CheckResult(False, summary)
            if name != "tokens" or limits[name] < 1:
                worst[name] = max(difference, worst.get(name, 0))
    return CheckResult(True, ", ".join(f"{LABELS[name]} {difference:.2g}" for name, difference in worst.items()))
