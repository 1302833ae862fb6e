"""Every key carries over, is translated, is listed as not needed, or is refused by name."""

import pytest

from nemo_rl_lite.config.nemo_rl_keys import Fate, entries, entry_by_key, expanded
from nemo_rl_lite.config.settings import is_under, leaves
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.preflight.schema import parse_settings
from tests.conversion.nemo import DPO, GRPO, MEGATRON, SFT, settings_of, write

M = "policy.megatron_cfg"
DIVISOR = "policy.make_sequence_length_divisible_by"


def test_the_table_gives_a_key_one_fate_and_names_only_real_settings():
    keys = [key for entry in entries() for pattern in entry.keys for key in expanded(pattern)]
    assert len(keys) == len(set(keys))
    for key, entry in entry_by_key().items():
        if entry.fate is Fate.CARRIES_OVER:
            assert key.removesuffix(".*") in leaves()
        elif entry.fate is not Fate.TRANSLATED:  # or typing a setting of ours would do nothing
            assert key not in leaves()
        if entry.to:
            assert set(expanded(entry.to)) <= leaves().keys()


def test_engine_keys_are_listed_and_change_nothing(converted, capsys):
    more = {"policy.generation.vllm_kwargs.some_new_knob": 1, "policy.logprob_batch_size": 3}
    assert converted(GRPO, more) == converted(GRPO)
    listed = capsys.readouterr().err.split("Not needed")[1]
    assert all(name in listed for name in ("some_new_knob", "gpu_memory_utilization", "logprob_batch_size"))


def test_a_feature_that_is_off_is_no_obstacle(converted, capsys):
    off = {
        f"{M}.optimizer.optimizer": "sgd",
        f"{M}.unheard_of": "${oc.env:NO_SUCH_VARIABLE}",
        "policy.dtensor_cfg.lora_cfg": {"enabled": False, "dropout": 0.5},
        "policy.generation.sglang_cfg.anything": 1,
        "grpo.reward_scaling": {"enabled": False, "target_min": -1},
        "loss_fn.use_kl_in_reward": False,
        "policy.quant_cfg": None,
    }
    assert converted(GRPO, off, typed=[f"{M}.optimizer.lr=0"]) == converted(GRPO)
    assert f"Warning: {M}.optimizer.lr has no effect, as {M} is not in use" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("values", "why"),
    [
        ({"loss_fn.use_kl_in_reward": True}, "term of the loss"),
        ({"policy.hf_config_overrides.rope_scaling.factor": 2}, "config.json"),
        ({"policy.dtensor_cfg.lora_cfg.dropout": 0.1, "policy.dtensor_cfg.lora_cfg.enabled": True}, "dropout"),
        ({"policy.optimizer.name": "torch.optim.SGD"}, "AdamW"),
        ({"policy.scheduler": [{"name": "torch.optim.lr_scheduler.StepLR", "kwargs": {}}]}, "linear warm-up"),
        ({"policy.scheduler": [1]}, "linear warm-up"),
        ({"grpo.adv_estimator.name": "gdpo"}, "reinforce_plus_plus"),
        ({"data.train.dataset_name": "Mystery"}, "DeepScaler"),
        ({"data.default.env_name": "code"}, "no such environment"),
        ({"env.sliding_puzzle_game.cfg.max_moves": 3}, "no such environment"),
        ({"loss_fn.force_on_policy_ratio": True, "policy.train_global_batch_size": 4}, "one update"),
        ({f"{M}.moe_router_bias_update_rate": 0.1, f"{M}.expert_model_parallel_size": 2} | MEGATRON, "biases"),
        ({"grpo.overlong_filterng": True}, "Did you mean grpo.overlong_filtering"),
        ({"brand.new": 1}, "no such key"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name_in_a_few_lines(converted, values, why):
    with pytest.raises(UserError, match=why) as refusal:
        converted(GRPO, values)
    lines = str(refusal.value).splitlines()
    assert len(lines) == 3
    assert next(iter(values)) in lines[1]


@pytest.mark.parametrize(
    "values",
    [
        {"loss_fn.force_on_policy_ratio": True},
        {"loss_fn.disable_ppo_ratio": True},
        {"loss_fn.ratio_clip_min": 0.2, "loss_fn.use_cispo": True},
    ],
    ids=str,
)
def test_a_ratio_that_we_do_not_compute_is_refused_once_our_iterations_make_it_matter(converted, values):
    assert converted(GRPO, values, typed=["grpo.num_iterations=1"]).grpo.num_iterations == 1
    with pytest.raises(UserError, match=next(iter(values))):
        converted(GRPO, values, typed=["grpo.num_iterations=2"])
    with pytest.raises(UserError, match=next(iter(values))):
        converted(GRPO, values, {"grpo.num_iterations": 2})


def test_another_kind_of_run_gets_one_reason(converted):
    with pytest.raises(UserError, match="no NeMo Gym") as refusal:
        converted(GRPO, {"env.should_use_nemo_gym": True, "env.unknown": 1, "data.train.dataset_name": "Gym"})
    assert len(str(refusal.value).splitlines()) == 3


@pytest.mark.parametrize(("family", "is_refused"), [("qwen2", False), ("qwen3_moe", True)])
def test_a_balancing_loss_is_refused_only_if_the_model_has_experts(converted, models, family, is_refused):
    values = {"policy.model_name": str(models(family)), f"{M}.moe_router_load_balancing_type": "aux_loss"}
    if is_refused:
        with pytest.raises(UserError, match="moe_router_load_balancing_type"):
            converted(SFT, MEGATRON, values)
    else:
        assert converted(SFT, MEGATRON, values).policy.megatron_cfg.moe_aux_loss_coeff == 0


@pytest.mark.parametrize(("written", "divisor"), [(4, 64), (96, 128), (128, 128)])
def test_a_divisor_that_is_too_small_is_raised_with_the_rule(converted, capsys, written, divisor):
    layout = {f"{M}.tensor_model_parallel_size": 4, f"{M}.context_parallel_size": 8, f"{M}.sequence_parallel": True}
    assert converted(GRPO, MEGATRON, layout, {DIVISOR: written}).at(DIVISOR) == divisor
    assert ("2 x CP 8 x TP 4 (SP on) = 64" in capsys.readouterr().err) == (written != divisor)


def test_the_layout_of_the_backend_that_is_off_does_not_count(converted):
    settings = converted(GRPO, {f"{M}.context_parallel_size": 8, "policy.dtensor_cfg.context_parallel_size": 2})
    assert (settings.at(DIVISOR), settings.policy.megatron_cfg.context_parallel_size) == (4, 1)


def test_our_own_keys_and_groups_win_over_the_file(tmp_path):
    file = write(tmp_path / "a.yaml", GRPO, {"policy.tokenizer.name": "some/model"})
    typed = ["policy.scheduler.lr_warmup_iters=3", "output_dir=mine", "env.rewards=[format]", "data=gsm8k"]
    settings = settings_of(file, *typed, "model=smollm2-135m")
    assert (settings.policy.scheduler.lr_warmup_iters, settings.output_dir) == (3, "mine")
    assert (settings.env.rewards, settings.data.train.data_path) == (["format"], "openai/gsm8k")
    assert "SmolLM2" in settings.policy.model_name
    assert settings_of(file, "policy.model_name=another/model").policy.tokenizer.name is None


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("policy.train_micro_batch_size", "always packed"),
        ("checkpointing.checkpoint_dir", "output_dir"),
        ("sft.val_batches", "sft.max_val_samples"),
        ("loss_fn.use_kl_in_reward", "refused"),
    ],
)
def test_one_of_nemo_rls_keys_in_an_ordinary_command_gets_its_fate_as_a_hint(key, hint):
    section, name = key.split(".")
    [issue] = parse_settings({section: {name: 1}})[1]
    assert is_under(issue.key, key)
    assert hint in str(issue)


@pytest.mark.parametrize(
    ("train", "typed", "paths"),
    [
        (
            [{"dataset_name": "gsm8k"}, {"dataset_name": "squad"}],
            "data.train.1.data_path=a.jsonl",
            ["openai/gsm8k", "a.jsonl"],
        ),
        ([{"dataset_name": "gsm8k"}, {"dataset_name": "squad"}], "data.train.data_path=a.jsonl", "a.jsonl"),
        ({"dataset_name": "gsm8k"}, "data.train={data_path: a.jsonl}", "a.jsonl"),
        ({"dataset_name": "gsm8k"}, "data.train=[{data_path: a.jsonl},{data_path: b.jsonl}]", ["a.jsonl", "b.jsonl"]),
    ],
)
def test_a_typed_path_is_what_is_trained(converted, train, typed, paths):
    assert converted(GRPO, {"data.train": train}, typed=[typed]).data.train.data_path == paths


def test_a_typed_key_counts_where_nemo_rl_would_not_read_it(converted):
    assert converted(DPO, {"data.add_eos": False}).data.add_eos
    assert not converted(DPO, typed=["data.add_eos=false"]).data.add_eos
