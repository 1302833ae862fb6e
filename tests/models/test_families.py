"""Models that a supported family's code runs, under another name or in another storage."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from nemo_rl_lite.data.prepare import prepare
from nemo_rl_lite.errors import UserError
from tests.jobs import SFT, plan_for
from tests.ranks import policy_for
from tests.tiny import hf_logprobs, load_hf, random_samples, save_tiny_model, weights_in
from tests.worker.test_weights import changed

KIMI_ROUTING = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 2.827}
KIMI_YARN = {"type": "yarn", "beta_fast": 1.0, "beta_slow": 1.0, "factor": 32.0, "mscale": 1.0, "mscale_all_dim": 1.0}
KIMI = {
    "model_type": "kimi_k2",
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "rope_theta": 50000.0,
    "rope_scaling": KIMI_YARN | {"original_max_position_embeddings": 128},
}


def test_a_dense_model_in_block_fp8_is_imported(models, tmp_path):
    expected = weights_in(models("qwen3"))
    stored = dict(expected)
    for name in [name for name in expected if "_proj" in name]:
        scales = torch.rand(*(side // 16 for side in expected[name].shape))
        stored[name] = (9 * expected[name]).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        expected[name] = stored[name].float() * scales.kron(torch.ones(16, 16))
    folder = changed(
        models("qwen3"), tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]}
    )
    save_file(stored, folder / "model.safetensors")
    with policy_for(plan_for(folder, tp=2)) as policy:
        policy.export_hf(tmp_path / "hf")
    torch.testing.assert_close(load_hf(tmp_path / "hf").state_dict(), expected)


def test_kimi_k2_runs_and_exports_as_deepseek_v3(tmp_path):
    from transformers import AutoTokenizer

    folder = save_tiny_model("deepseek_v3", tmp_path / "kimi", num_hidden_layers=2, **KIMI_ROUTING)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | KIMI | {"model_type": "deepseek_v3"}))
    oracle = load_hf(folder, trust_remote_code=False)  # transformers maps the experts' names by the model's type
    (folder / "config.json").write_text(json.dumps(config | KIMI))
    samples = random_samples(groups=())
    with policy_for(plan_for(folder)) as policy:
        logprobs = policy.logprobs(samples)
        policy.export_hf(tmp_path / "hf")
    AutoTokenizer.from_pretrained(tmp_path / "hf", trust_remote_code=False)
    for model in (oracle, load_hf(tmp_path / "hf", trust_remote_code=False)):
        for sample, actual in zip(samples, logprobs, strict=True):
            np.testing.assert_allclose(actual[sample.mask], hf_logprobs(model, sample).detach(), atol=1e-4)


def test_a_tokenizer_that_only_its_own_code_defines_is_refused(job, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "own", ignore=shutil.ignore_patterns("tokenizer.json"))
    own_code = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(own_code | {"tokenizer_class": "TikTokenTokenizer"}))
    (folder / "tiktoken.model").write_text("IQ== 0\n")
    with pytest.raises(UserError, match=r"defined by code in its repository.*policy.tokenizer.name"):
        prepare(job.plan(SFT, {"policy.model_name": str(folder)}))
