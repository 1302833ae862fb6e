"""Hugging Face's files in and out: quantised weights, exports, and models that are refused."""

import json
import shutil
import weakref

import pytest
import torch
from safetensors.torch import save_file

from nemo_rl_lite.errors import SettingsError, UserError
from nemo_rl_lite.models import hf_writer
from tests.jobs import plan_for
from tests.ranks import policy_for
from tests.tiny import load_hf, random_samples, weights_in

ON_MEGATRON = {"policy.dtensor_cfg.enabled": False}


def changed(model, folder, **config):
    """Returns a copy of a model in `folder`, with these entries in its config."""
    copy = shutil.copytree(model, folder / "model")
    file = copy / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return copy


def load_and_export(model, tmp_path, weights, quantization_config):
    folder = changed(model, tmp_path, quantization_config=quantization_config)
    save_file(weights, folder / "model.safetensors")
    with policy_for(plan_for(folder, tp=2, sp=True, ep=2)) as policy:
        policy.export_hf(tmp_path / "hf")
    assert "quantization_config" not in json.loads((tmp_path / "hf/config.json").read_text())
    return weights_in(tmp_path / "hf")


def test_block_fp8_is_imported_with_its_partial_blocks_and_without_its_extra_layer(models, tmp_path):
    expected = weights_in(models("deepseek_v3"))
    stored = expected | {"model.layers.5.eh_proj.weight": torch.zeros(2, 2)}
    for name, weight in expected.items():
        if "_proj" in name:
            outputs, inputs = weight.shape
            scales = torch.rand(-(-outputs // 12), -(-inputs // 12))
            stored[name] = (9 * weight).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scales
            expected[name] = stored[name].float() * scales.kron(torch.ones(12, 12))[:outputs, :inputs]
    quantization = {"quant_method": "fp8", "weight_block_size": [12, 12]}
    torch.testing.assert_close(load_and_export(models("deepseek_v3"), tmp_path, stored, quantization), expected)


def test_mxfp4_is_imported_as_transformers_reads_it(models, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    expected = weights_in(models("gpt_oss"))
    stored = dict(expected)
    for name in [name for name in expected if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 130, blocks.shape[:3], dtype=torch.uint8)
        stored[f"{name}_blocks"] = blocks
        stored[f"{name}_scales"] = scales
        expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    ours = load_and_export(models("gpt_oss"), tmp_path, stored, {"quant_method": "mxfp4"})
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


def test_an_export_holds_one_tensor_at_a_time_and_may_take_several_files(model, tmp_path, monkeypatch):
    def tensors():
        earlier = []
        for name, tensor in weights_in(model).items():
            assert len([reference for reference in earlier if reference() is not None]) <= 1
            copy = tensor.clone()
            earlier.append(weakref.ref(copy))
            yield name, copy

    monkeypatch.setattr(hf_writer, "FILE_TENSORS", 10)
    hf_writer.write_weights(plan_for(model).model, tensors(), tmp_path)
    shutil.copy(model / "config.json", tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 3
    torch.testing.assert_close(load_hf(tmp_path).state_dict(), load_hf(model).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"intermediate_size": 64}, "gate_proj.weight .* has shape"),
        ({"tie_word_embeddings": True}, "ties the output head, but the weights hold another"),
        ({"num_hidden_layers": 1}, "hold model.layers.1"),
    ],
    ids=["another shape", "an untied head", "a further layer"],
)
def test_weights_that_do_not_fit_their_config_are_refused(models, tmp_path, config, message):
    folder = changed(models("llama"), tmp_path, **config)
    with pytest.raises(UserError, match=message), policy_for(plan_for(folder)) as policy:
        policy.logprobs(random_samples())


def test_an_unknown_rope_type_is_refused(model, tmp_path):
    with pytest.raises(UserError, match="RoPE type 'longrope' is not supported"):
        plan_for(changed(model, tmp_path, rope_parameters={"rope_type": "longrope"}), ON_MEGATRON)


def test_an_unknown_architecture_is_refused_by_name(model, tmp_path):
    with pytest.raises(SettingsError, match=r"'jamba' is not supported; .*nemotron_h"):
        plan_for(changed(model, tmp_path, model_type="jamba"), ON_MEGATRON)
