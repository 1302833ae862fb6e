"""The ranks write an export together, and no process group times out while one of them writes."""

import pytest
import torch
from safetensors.torch import load_file

from nemo_rl_lite.models import hub
from tests.jobs import MEGATRON, STEADY, plan_for
from tests.ranks import policy_for
from tests.tiny import load_hf, random_samples, weights_in
from tests.worker.probes import NLL

LORA = {f"{MEGATRON}.peft.enabled": True, f"{MEGATRON}.peft.dim": 4}


def treat_as_large(worker):
    from nemo_rl_lite.models import hf_writer

    def counted(*arguments, write=hf_writer.write_part):
        part = write(*arguments)
        worker.written = sum(sum(sizes.values()) for sizes in part.values())
        return part

    hf_writer.FILE_BYTES = 2**14
    hf_writer.write_part = counted


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"pp": 2, "tp": 2}),
        ("llama", {"tp": 2, "workers": 4, **LORA}),
        ("qwen3_moe", {"ep": 2, "workers": 4}),
        ("deepseek_v3", {"pp": 2, "tp": 2, "sp": True, "ep": 2}),
        ("gpt_oss", {"tp": 2, "sp": True, "ep": 4}),
    ],
    ids=["qwen2", "lora", "qwen3_moe", "deepseek_v3", "gpt_oss"],
)
def test_every_rank_writes_a_share_of_a_large_export(models, family, settings, tmp_path):
    with policy_for(plan_for(models(family), STEADY, settings)) as policy:
        policy.train_step(random_samples(), NLL, 1e-2)
        policy.export_hf(tmp_path / "small")
        policy.workers.apply(treat_as_large)
        policy.export_hf(tmp_path / "large")
        written = policy.workers.apply(lambda worker: worker.written)
    expected = weights_in(tmp_path / "small")
    found = {}
    for file in hub.weight_files(tmp_path / "large"):
        found |= load_file(file)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert sum(written) == sum(tensor.nbytes for tensor in expected.values())
    assert min(written) > 0 and max(written) < sum(written) / 2
    assert not list((tmp_path / "large").glob("part-*"))
    torch.testing.assert_close(load_hf(tmp_path / "large").state_dict(), load_hf(tmp_path / "small").state_dict())


def timeouts(_):
    groups = torch.distributed.distributed_c10d._world.pg_map
    return {group._get_backend(torch.device("cpu")).options._timeout for group in groups}


def test_all_process_groups_have_one_long_time_out(models):
    with policy_for(plan_for(models("qwen3_moe"), ep=2)) as policy:
        [timeout] = set.union(*policy.workers.apply(timeouts))
    assert timeout.days >= 1
