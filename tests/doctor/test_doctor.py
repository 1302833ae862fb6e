"""`train.py doctor`: what it prints here, and what it makes of a path that is wrong, raises or dies."""

import os
import re
import sys
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

from nemo_rl_lite.config.policy import KernelsConfig
from nemo_rl_lite.config.settings import leaves
from nemo_rl_lite.doctor import command, runner
from nemo_rl_lite.doctor.checks import INTEGRATION_CHECKS, KERNEL_CHECKS
from nemo_rl_lite.doctor.measurement import Measurement
from nemo_rl_lite.doctor.processes import Processes
from nemo_rl_lite.driver.tracking.summary import _kernels
from nemo_rl_lite.errors import RunError, WorkerError
from nemo_rl_lite.preflight import hardware
from tests.jobs import ROOT, finished, plan_for

PLAIN = Measurement(np.zeros(4), [{"a": np.ones(3), "norm": np.ones(2)}], np.arange(4), 0.0)


def states(output):
    return {line[13:53].strip(): line[:13].strip() for line in output.splitlines() if line[:13].strip()}


def test_it_has_a_line_for_each_check_and_says_which_it_could_not_make():
    found = states(finished([sys.executable, ROOT / "train.py", "doctor"]).stdout)
    for check in KERNEL_CHECKS + INTEGRATION_CHECKS:
        can_run = check.needs == "nothing" or (hardware.local_gpus() and check.needs == "a GPU")
        assert found[check.name] == "ok" or (found[check.name] == "not checked" and not can_run), check.name
    assert found["The install"] == "ok"


def test_every_kernel_has_a_check_and_every_check_names_a_real_setting():
    keys = {check.off.partition("=")[0] for check in KERNEL_CHECKS + INTEGRATION_CHECKS if check.off}
    assert {f"policy.kernels.{name}" for name in KernelsConfig.model_fields} <= keys <= leaves().keys()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"logprobs": np.full(4, 0.1)}, "log-probs off by 0.1"),
        ({"gradients": [{"a": np.ones(3), "norm": np.zeros(2)}]}, "gradients off by 1"),
        ({"gradients": [{"a": np.ones(3), "norm": np.full(2, np.nan)}]}, "gradients off by nan"),
        ({"sampler_error": 0.3}, "sampler off by 0.3"),
    ],
)
def test_a_wrong_result_fails_and_names_its_setting_and_later_checks_go_on_without_it(
    tmp_path, monkeypatch, capsys, wrong, message
):
    def measure(_, plan):
        return replace(PLAIN, **wrong) if plan["policy.kernels.paged_attention"] else PLAIN

    def plan(_, model, *settings):
        return {"policy.kernels.paged_attention": True} | {key: one[key] for one in settings for key in one}

    monkeypatch.setattr(runner.CheckRunner, "_plan", plan)
    monkeypatch.setattr(runner.CheckRunner, "_measure", measure)
    checker = runner.CheckRunner(tmp_path, {})
    report = command._Report()
    for checks in (KERNEL_CHECKS, [check for check in INTEGRATION_CHECKS if check.kind == "compare"]):
        command._run(checks, checker, {}, report)
    with pytest.raises(RunError, match="1 failed, 1 not checked"):
        report.close(1)
    output = capsys.readouterr().out
    assert re.search(rf"FAILED +Paged attention .*{message}.*\n.*policy.kernels.paged_attention=false", output)
    assert states(output)["NCCL, tensor parallel"] == "ok"


def test_a_process_that_dies_is_a_failure_of_its_check_alone(tmp_path):
    result = Future()
    with Processes([{}], tmp_path / "log") as processes, pytest.raises(WorkerError) as raised:
        processes.run(os._exit, [(1,)])
    result.set_exception(raised.value)
    assert runner._judge(KERNEL_CHECKS[0], {"qwen3": result}).summary == "with qwen3: Its process died."


def test_without_a_c_compiler_a_gpu_s_plan_does_without_triton_and_says_so(model, monkeypatch):
    monkeypatch.setattr(hardware, "local_gpus", lambda: {"0": 2**36})
    monkeypatch.setattr(hardware, "outdated_driver", lambda: None)
    monkeypatch.setenv("CC", sys.executable)
    assert plan_for(model, device="cuda").uses_graphs
    monkeypatch.setenv("CC", "no-such-compiler")
    plan = plan_for(model, device="cuda")
    assert not plan.uses_graphs
    assert plan.kernels.flash_attention
    assert "without fused_layers, fused_head, paged_attention" in _kernels(plan)
