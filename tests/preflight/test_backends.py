"""The choice of a backend, the probe's verdicts, and the settings that belong to each backend."""

from dataclasses import replace

import pytest

from nemo_rl_lite.driver.tracking.summary import _backend_notes
from nemo_rl_lite.errors import SettingsError
from nemo_rl_lite.preflight import host_memory, memory
from tests.any_model_shapes import tiny_config
from tests.jobs import DTENSOR, MEGATRON, plan_for

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}


@pytest.fixture
def config_of(tmp_path):
    def save(model_type, **changes):
        tiny_config(model_type, **{"max_position_embeddings": 4096, **changes}).save_pretrained(tmp_path / model_type)
        return tmp_path / model_type

    return save


def refusal(*arguments, **short):
    with pytest.raises(SettingsError) as raised:
        plan_for(*arguments, **short)
    return str(raised.value)


def test_megatron_takes_its_families_and_the_plan_says_why_it_cannot_take_another(model, config_of):
    assert list(_backend_notes(plan_for(model))) == ["Megatron"]
    biased = config_of("llama", mlp_bias=True)
    notes = "\n".join(_backend_notes(plan_for(biased)))
    assert notes.startswith("DTensor") and "mlp_bias=True" in notes and "passed the probe" in notes
    assert "Fix: policy.dtensor_cfg.enabled=true" in refusal(biased, {"policy.dtensor_cfg.enabled": False})


@pytest.mark.parametrize(
    ("settings", "divisor"),
    [({"dtensor_cp": 3}, 6), ({"dtensor_tp": 2}, 1), ({"dtensor_tp": 2, "dtensor_sp": True, "dtensor_cp": 2}, 8)],
)
def test_the_divisor_follows_from_the_backend_in_use(model, settings, divisor):
    assert plan_for(model, DTENSOR, settings).padding.divisor == divisor


def test_the_other_backend_s_settings_are_refused_with_the_key_to_use(model, config_of):
    assert "takes policy.dtensor_cfg.tensor_parallel_size=2" in refusal(config_of("gemma2"), tp=2)
    assert f"takes {MEGATRON}.context_parallel_size=2" in refusal(model, dtensor_cp=2)
    message = refusal(model, DTENSOR, {f"{MEGATRON}.fp8_cfg.enabled": True}, pp=2, ep=2)
    assert message.count("no effect with the DTensor backend") == 3 and message.startswith("3 mistakes")
    assert "a multiple of 4 = 2 x CP 2" in refusal(model, DTENSOR, dtensor_cp=2, divisor=2)


def test_tp_needs_a_plan_and_must_divide_what_that_splits(model, config_of):
    assert "no tensor-parallel plan" in refusal(config_of("gpt2"), dtensor_tp=2)
    message = refusal(model, DTENSOR, dtensor_tp=4)
    assert "divide the model's 2 KV heads" in message and "tensor_parallel_size=2" in message


def test_a_window_that_only_the_mask_knows_and_that_is_longer_than_the_probe_is_found(config_of):
    folder = config_of("phimoe", sliding_window=200)
    assert plan_for(folder, length=256).model.sliding_window == 200
    assert plan_for(folder, length=200).model.sliding_window is None


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"attention_chunk_size": 100, "attn_temperature_tuning": False}, "neither causal nor a sliding window"),
        ({"attention_chunk_size": 8192, "attn_temperature_tuning": True}, "depends on its place in the row"),
    ],
)
def test_what_shows_only_in_long_rows_sends_a_model_the_plain_way_where_cp_is_refused(config_of, changes, reason):
    folder = config_of("llama4_text", **changes)
    assert reason in plan_for(folder).model.why_plain
    assert reason in refusal(folder, dtensor_cp=2)


def test_a_rope_that_changes_with_the_length_limits_the_length(config_of):
    folder = config_of("phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=100)
    assert "policy.max_total_sequence_length=100" in refusal(folder, length=101)
    assert plan_for(folder, length=None).max_length == 100
    assert plan_for(folder, length=100).packs


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("bert", {"is_decoder": False}, "is not causal"),
        ("gemma2", {"architectures": ["Gemma2ForSequenceClassification"]}, "not a causal language model"),
        ("gemma2", {"quantization_config": {"quant_method": "awq"}}, "quantised"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused(config_of, model_type, changes, reason):
    assert reason in refusal(config_of(model_type, **changes))


def test_offload_moves_the_state_to_the_host_s_estimate_and_must_fit_there(model, monkeypatch):
    plan = plan_for(model, DTENSOR, {"policy.dtensor_cfg.cpu_offload": True}, device="cuda", dry_run=True, workers=2)
    assert memory.training_bytes(plan)["optimizer"] == 0
    assert host_memory.node_bytes(plan)["offload"] == pytest.approx(16 * plan.model.parameters, rel=0.01)
    monkeypatch.setattr(host_memory, "host_memory", lambda: 8 * plan.model.parameters)
    with pytest.raises(SettingsError, match="cpu_offload=false"):
        host_memory.check_this_machine(replace(plan, settings=plan.settings.with_values({"dry_run": False})))


def test_a_run_that_does_not_fit_is_told_this_backend_s_keys(config_of):
    sizes = {"hidden_size": 2048, "intermediate_size": 2**16, "num_hidden_layers": 2, "max_position_embeddings": 2**16}
    on_gpus = {"device": "cuda", "dry_run": True, "workers": 1, "cluster.gpu_memory_gib": 16, "length": 2**15}
    fix = refusal(config_of("gemma3_text", **sizes), on_gpus).partition("Fix: ")[2]
    assert "policy.dtensor_cfg." in fix and "megatron" not in fix
