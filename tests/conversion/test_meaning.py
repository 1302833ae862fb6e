"""Converted settings compute what NeMo-RL's do."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_rl_lite.algorithms.grpo import Grpo
from nemo_rl_lite.data.prepare import prepare
from nemo_rl_lite.data.sources import sources_of
from nemo_rl_lite.driver.dataloader import DataLoader
from nemo_rl_lite.driver.run import run
from nemo_rl_lite.preflight import make_plan
from tests.conversion.nemo import DPO, GRPO, MEGATRON, SFT, given_by, write
from tests.data.fixtures import assistant, prompt_of, save_model, text_of, trained, user, write_jsonl
from tests.jobs import REWARDS
from tests.ranks import forked

M = "policy.megatron_cfg"
WARM_UP = ("LinearLR", {"start_factor": 0.1, "end_factor": 1.0, "total_iters": 4})


def loader_of(settings, rows):
    return DataLoader(SimpleNamespace(settings=settings, batch_size=8), rows)


def rates_of(settings, steps=12):
    loader = loader_of(settings, rows=2 * steps)
    rates = []
    for step in range(1, steps + 1):
        rates.append(loader.learning_rate(step))
        loader.next_batch()
    return rates


@pytest.mark.parametrize(
    "phases",
    [
        [WARM_UP],
        [WARM_UP, ("ConstantLR", {"factor": 1.0, "total_iters": 10**10})],
        [WARM_UP, ("LinearLR", {"start_factor": 1.0, "end_factor": 0.2, "total_iters": 5})],
        [WARM_UP, ("CosineAnnealingLR", {"T_max": 8, "eta_min": 0.001})],
        [("CosineAnnealingLR", {"T_max": 20})],
    ],
    ids=lambda phases: "+".join(name for name, _ in phases),
)
def test_the_rates_are_those_of_pytorchs_schedulers(converted, phases):
    milestones = [4] * (len(phases) - 1)
    listed = [{"name": f"torch.optim.lr_scheduler.{name}", "kwargs": kwargs} for name, kwargs in phases]
    optimizer = torch.optim.AdamW([torch.zeros(1)], lr=0.01)
    schedulers = [getattr(torch.optim.lr_scheduler, name)(optimizer, **kwargs) for name, kwargs in phases]
    scheduler = torch.optim.lr_scheduler.SequentialLR(optimizer, schedulers, milestones)
    expected = []
    for _ in range(12):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates_of(converted(GRPO, {"policy.scheduler": [*listed, {"milestones": milestones}]})) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("style", ["constant", "linear", "cosine"])
def test_the_rates_are_those_of_megatrons_scheduler(converted, style):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    optimizer = torch.optim.AdamW([torch.zeros(1)])
    scheduler = OptimizerParamScheduler(optimizer, 0.001, 0.01, 0.002, 3, 9, style, 0.2, 0.2, 12, "constant")
    expected = []
    for _ in range(12):
        expected.append(float(optimizer.param_groups[0]["lr"]))
        scheduler.step(1)
    schedule = {"lr_decay_style": style, "lr_decay_iters": 9, "lr_warmup_iters": 3, "lr_warmup_init": 0.001}
    values = {
        f"{M}.optimizer": {"lr": 0.01, "min_lr": 0.002, "weight_decay": 0.1, "clip_grad": 0.0},
        f"{M}.scheduler": schedule | {"start_weight_decay": 0.2, "end_weight_decay": 0.2},
    }
    settings = converted(GRPO, MEGATRON, values)
    assert rates_of(settings) == pytest.approx(expected)
    assert settings.policy.optimizer.weight_decay == optimizer.param_groups[0]["weight_decay"]
    assert settings.policy.max_grad_norm is None
    assert not settings.policy.optimizer.decay_norms_and_biases


@pytest.mark.parametrize(("typed", "expected"), [([], 2.0), (["policy.max_grad_norm=0.5"], 0.5)])
def test_megatrons_clip_grad_wins_over_max_grad_norm_unless_that_is_typed(converted, typed, expected):
    settings = converted(GRPO, MEGATRON, {f"{M}.optimizer.clip_grad": 2.0}, typed=typed)
    assert settings.policy.max_grad_norm == expected


@pytest.mark.parametrize(("steps", "epochs", "expected"), [(1000, 2, 8), (5, 2, 5)])
def test_a_run_ends_at_the_lesser_of_steps_and_epochs_of_whole_batches(converted, steps, epochs, expected):
    loader = loader_of(converted(GRPO, {"grpo.max_num_steps": steps, "grpo.max_num_epochs": epochs}), rows=9)
    assert loader.steps == expected
    assert {len(loader.next_batch()) for _ in range(expected)} == {2}


def test_one_success_in_sixteen_gets_nemo_rls_advantage_and_our_default_stays(converted):
    rewards = np.eye(1, 16)
    config = converted(GRPO).grpo
    advantages = Grpo._advantages(SimpleNamespace(config=config), rewards, np.ones((1, 16)))[0]
    assert advantages[0] == pytest.approx(1)
    assert advantages[1] == pytest.approx(-1 / 15 / (np.eye(1, 15).std(ddof=1) + 1e-6), rel=1e-9)
    ours = type(config)(use_leave_one_out_baseline=True)
    assert Grpo._advantages(SimpleNamespace(config=ours), rewards, np.ones((1, 16)))[0, 0] == pytest.approx(4, abs=0.01)


@pytest.mark.parametrize(
    ("values", "cap"), [({}, None), ({"ratio": 3, "type": None}, None), ({"ratio": 3, "type": "tis"}, 3)]
)
def test_importance_weights_are_capped_only_if_the_file_says_how(converted, values, cap):
    values = {f"loss_fn.truncated_importance_sampling_{name}": value for name, value in values.items()}
    loss = converted(GRPO, values, {"loss_fn.use_importance_sampling_correction": True}).loss_fn
    assert loss.truncated_importance_sampling_ratio == cap


def test_named_datasets_become_hub_ids_with_columns_and_rewards(converted, tmp_path):
    prompt = tmp_path / "examples/prompts/think.txt"
    prompt.parent.mkdir(parents=True)
    prompt.write_text("Think: {}")
    data = {
        "train": [{"dataset_name": "OpenMathInstruct-2"}, {"dataset_name": "DAPOMath17K", "prompt_file": None}],
        "validation": {"dataset_name": "AIME2025", "repeat": 4},
        "default": {"prompt_file": "examples/prompts/think.txt", "env_name": "math"},
    }
    settings = converted(GRPO, {"data": data, "env.math.math_verify_impl": "dapo_math_verify"})
    first, second = sources_of(settings, "train")
    assert (first.path, first.split, first.output_key) == ("nvidia/OpenMathInstruct-2", "train_1M", "expected_answer")
    assert (first.prompt, second.prompt, second.input_key) == ("Think: {}", None, "prompt.0.content")
    assert settings.data.train.split_validation_size == [0.05, None]
    assert [(one.subset[-2:], one.repeat) for one in sources_of(settings, "validation")] == [("-I", 4), ("II", 4)]
    assert settings.data.validate_on_both
    assert settings.env.rewards == ["dapo_math"]


def test_samplers_apart_take_the_engines_layout(converted):
    values = {
        f"{M}.expert_model_parallel_size": 8,
        "cluster": {"num_nodes": 4, "gpus_per_node": 8},
        "policy.generation.colocated": {"enabled": False, "resources": {"num_nodes": 2, "gpus_per_node": 8}},
        "policy.generation.vllm_cfg.tensor_parallel_size": 4,
        "async_rl.sampler": {"name": "in_order", "max_lookahead_versions": 2},
    }
    settings = converted(GRPO, MEGATRON, values)
    generation = settings.policy.generation
    assert (generation.tensor_parallel_size, generation.expert_parallel_size) == (4, 4)
    assert (generation.colocated.resources.num_nodes, settings.rollout.lag.steps) == (2, 2)
    assert settings.loss_fn.use_importance_sampling_correction is False


@pytest.fixture
def tokenised(converted, tmp_path):
    save_model(tmp_path / "model")

    def tokenise(base, row, values=()):
        file = write_jsonl(tmp_path / "rows.jsonl", [row])
        settings = converted(base, dict(values), typed=[f"data.train.data_path={file}"])
        model = SimpleNamespace(vocab_size=5000, score_head=None)
        return prepare(
            SimpleNamespace(settings=settings, model_name=str(tmp_path / "model"), max_length=128, model=model)
        )

    return tokenise


@pytest.mark.parametrize(
    ("template", "text"), [(None, "a"), ("default", "<s><|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n")]
)
def test_a_null_template_is_raw_text_and_default_is_the_tokenizers(tokenised, template, text):
    prepared = tokenised(GRPO, {"input": "a", "output": "1"}, {"policy.tokenizer.chat_template": template})
    assert prompt_of(prepared) == text


def test_sft_trains_nemo_rls_tokens(tokenised):
    row = {"messages": [user("a"), assistant("b"), user("c"), assistant("d")]}
    prepared = tokenised(SFT, row, {"data.add_generation_prompt": False})
    assert trained(prepared) == ["<|im_start|>assistant\nb<|im_end|>\n", "<|im_start|>assistant\nd<|im_end|>\n</s>"]
    without_ends = "{% for m in messages %}{{ (' Q: ' if m.role == 'user' else ' ') + m.content }}{% endfor %}"
    prepared = tokenised(SFT, row, {"policy.tokenizer.chat_template": without_ends, "sft.only_unmask_final": True})
    assert text_of(prepared) == "<s> Q: a b Q: c d</s>"
    assert trained(prepared) == [" d</s>"]


@pytest.mark.parametrize("base", [GRPO, SFT, DPO], ids=["grpo", "sft", "dpo"])
def test_a_config_trains_with_only_the_model_and_the_data_typed(job, pairs, tmp_path, base):
    file = write(tmp_path / "a.yaml", base, {"checkpointing.checkpoint_dir": str(job.folder), "cluster.device": "cpu"})
    typed = [f"policy.model_name={job.model}", f"data.train.data_path={pairs if base is DPO else job.rows}"]
    if base is GRPO:
        typed += [f"env.rewards=[{REWARDS}:even_share]", "grpo.max_num_steps=2"]
    run(make_plan(given_by(file, *typed)), forked)
    assert len(job.lines()) == (2 if base is GRPO else 1)
    assert all(line["train/grad_norm"] > 0 for line in job.lines())


def test_newer_names_and_missing_keys_mean_what_they_do_there(converted, capsys):
    older = {key: value for key, value in GRPO.items() if "dtensor_cfg" not in key and "loss_fn" not in key}
    newer = {"policy.automodel_cfg": {"enabled": True, "cpu_offload": True}, "loss_fn.normalization": "sequence_mean"}
    settings = converted(older, newer)
    assert settings.policy.dtensor_cfg.cpu_offload
    assert (settings.loss_fn.token_level_loss, settings.loss_fn.reference_policy_kl_penalty) == (False, 0.01)
    assert "loss_fn.reference_policy_kl_penalty=0.01" in capsys.readouterr().err
