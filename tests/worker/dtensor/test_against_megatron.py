"""Whole runs on Llama, which both backends take."""

import shutil

import pytest
import torch

from nemo_rl_lite.driver.export import export
from nemo_rl_lite.errors import UserError
from tests.jobs import DTENSOR, EVERY_STEP, GRPO, Job, assert_same_run, plan_for, stop_after
from tests.ranks import policy_for
from tests.tiny import weights_in

RUN = GRPO | EVERY_STEP | {"kl": 0.1, "budget": 64, "policy.optimizer.weight_decay": 0.1, "policy.max_grad_norm": 0.05}
LORA = {"policy.lora.enabled": True}
TP = DTENSOR | {"dtensor_tp": 2, "dtensor_sp": True}


@pytest.fixture
def job(models, rows, tmp_path):
    return Job(models("llama"), rows, tmp_path / "run")


@pytest.fixture
def on_megatron(baseline):
    return baseline(RUN, family="llama")


@pytest.mark.parametrize("layout", [{"workers": 2}, {"dtensor_tp": 2}, {"dtensor_cp": 2}], ids=str)
def test_grpo_gives_the_same_run(job, on_megatron, layout):
    assert_same_run(job.run(RUN, DTENSOR, layout), on_megatron)


@pytest.mark.parametrize(("first", "second"), [({"tp": 2}, DTENSOR | {"workers": 3}), (TP, {"workers": 2})], ids=str)
def test_each_backend_resumes_the_other_s_checkpoint_in_another_layout(job, on_megatron, first, second):
    stop_after(job, 1, RUN, first)
    assert_same_run(job.run(RUN, second), on_megatron)


def test_a_checkpoint_exports_as_the_run_did_and_lora_gives_the_same_run(job, tmp_path):
    expected = job.named("megatron").run(RUN, LORA)
    stop_after(job, 1, RUN, LORA, TP)
    assert_same_run(job.run(RUN, LORA, DTENSOR, {"policy.dtensor_cfg.span_attention": False}), expected)
    export(job.folder / "checkpoints/step_2", tmp_path / "export")
    torch.testing.assert_close(weights_in(tmp_path / "export"), weights_in(job.folder / "hf"), atol=0, rtol=0)


def test_a_checkpoint_whose_experts_the_other_backend_names_differently_is_refused(models, tmp_path):
    plans = [plan_for(models("qwen3_moe")), plan_for(models("qwen3_moe"), DTENSOR)]
    with policy_for(plans[0]) as megatron, policy_for(plans[1]) as dtensor:
        for writer, reader in [(megatron, dtensor), (dtensor, megatron)]:
            writer.save(tmp_path / "checkpoint")
            with pytest.raises(UserError, match=r"differ in .*experts.* resume it on the one that wrote it"):
                reader.load(tmp_path / "checkpoint")
            shutil.rmtree(tmp_path / "checkpoint")
