"""GRPO's variants against TRL's own loss, and in other layouts."""

from functools import cache
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from nemo_rl_lite.algorithms.advantages import group_advantages, overlong_penalty
from nemo_rl_lite.algorithms.ppo_loss import LossFnConfig, PpoLoss, loss_weights
from nemo_rl_lite.config.compose import Composer
from nemo_rl_lite.config.settings import Settings, leaves
from nemo_rl_lite.errors import RunError
from tests.jobs import GRPO, assert_same_run

LENGTHS = np.array([7, 1, 12, 4, 9, 12])
LONGEST = 12
IMPORTANCE_SAMPLING = "loss_fn.use_importance_sampling_correction=true"
TRL_OPTIONS = {
    "algorithm=grpo": {},
    "algorithm=grpo loss_fn.token_level_loss=false": {"loss_type": "grpo"},
    "algorithm=dapo": {"epsilon_high": 0.28},
    "algorithm=dr_grpo": {"loss_type": "dr_grpo"},
    "algorithm=gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon_low": 3e-4,
        "epsilon_high": 4e-4,
    },
    "algorithm=cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "loss_fn.reference_policy_kl_penalty=0.3": {"beta": 0.3},
    "loss_fn.reference_policy_kl_penalty=0.3 loss_fn.use_on_policy_kl_approximation=true": {
        "beta": 0.3,
        "unbiased": True,
    },
    IMPORTANCE_SAMPLING: {"use_vllm": True},
}
TRL_DEFAULTS = {
    "loss_type": "dapo",
    "importance_sampling_level": "token",
    "epsilon_low": 0.2,
    "epsilon_high": 0.2,
    "beta": 0.0,
    "max_completion_length": LONGEST,
    "vllm_importance_sampling_mode": "token_truncate",
    "vllm_importance_sampling_clip_min": None,
    "vllm_importance_sampling_clip_max": 2.0,
    # The rest turn TRL's other features off.
    "use_vllm": None,
    "aux_loss_enabled": None,
    "_entropy_bonus_enabled": None,
    "off_policy_mask_threshold": None,
    "args.delta": None,
    "top_entropy_quantile": 1,
    "current_gradient_accumulation_steps": 1,
    "args.steps_per_generation": 1,
    "accelerator.num_processes": 1,
}
LAYOUTS = {
    "dp2": {"workers": 2},
    "cp2": {"cp": 2},
    "tp*cp": {"tp": 2, "sp": True, "cp": 2},
    "dp*tp*cp": {"tp": 2, "sp": True, "cp": 2, "workers": 8},
}
imports_trl = pytest.mark.xdist_group("trl")


@cache
def settings_of(overrides):
    composer = Composer()
    return Settings.model_validate(composer.settings(composer.points(overrides.split(), False)[0]))


def trl_loss(logprobs, given, mask, **options):
    from trl import GRPOTrainer

    trainer = MagicMock()
    trainer.configure_mock(**(TRL_DEFAULTS | options))
    trainer.accelerator.device = "cpu"
    trainer.args.use_bias_correction_kl = options.get("unbiased", False)
    trainer.accelerator.gather = trainer.accelerator.gather_for_metrics = trainer.accelerator.reduce = lambda x, **_: x
    trainer._get_per_token_logps_and_entropies.return_value = logprobs, torch.zeros_like(logprobs), None
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask.long())
    names = {"old": "old_logprobs", "ref": "reference_logprobs", "sampling": "sampler_logprobs"}
    inputs |= {f"{theirs}_per_token_logps": given[ours] for theirs, ours in names.items()}
    return GRPOTrainer._compute_loss(
        trainer, None, inputs | {"advantages": given["advantages"][:, 0], "num_items_in_batch": mask.sum()}
    )


@imports_trl
@pytest.mark.parametrize("drift", [1e-3, 1.0])
@pytest.mark.parametrize("overrides", TRL_OPTIONS)
def test_loss_and_gradient_match_trl(overrides, drift):
    torch.manual_seed(0)
    mask = torch.arange(LONGEST) < torch.from_numpy(LENGTHS)[:, None]
    settings = settings_of(overrides).loss_fn
    logprobs = (-3 * torch.rand(mask.shape)).requires_grad_()
    given = {
        f"{name}_logprobs": logprobs.detach() + drift * torch.randn(mask.shape)
        for name in ("old", "reference", "sampler")
    }
    weights, denominator = loss_weights(settings, LENGTHS, LONGEST)
    by_sample = {
        "advantages": torch.randn(len(mask)),
        "weights": torch.tensor(weights).float(),
        "sample": torch.arange(len(mask)),
    }
    given |= {name: value[:, None].expand(mask.shape) for name, value in by_sample.items()}
    token_losses, _ = PpoLoss(settings)(logprobs[mask], {name: value[mask] for name, value in given.items()})
    ours = token_losses.sum() / denominator
    theirs = trl_loss(logprobs, given, mask, **TRL_OPTIONS[overrides])
    gradients = [torch.autograd.grad(loss, logprobs)[0] for loss in (ours, theirs)]
    torch.testing.assert_close((ours, gradients[0]), (theirs, gradients[1]), atol=1e-5, rtol=1e-5)
    assert gradients[0].any()


def test_rloo_is_each_reward_less_the_mean_of_the_others():
    """The estimator of Ahmadian et al. (2024), section 2.3, for k = 4."""
    grpo = settings_of("algorithm=rloo").grpo
    options = {"normalize": grpo.normalize_rewards, "leave_one_out": grpo.use_leave_one_out_baseline}
    np.testing.assert_allclose(group_advantages(np.array([[1.0, 0, 2, 6]]), **options), [[1 - 8 / 3, -3, 2 - 7 / 3, 5]])


@imports_trl
def test_the_overlong_penalty_is_trl_s():
    from trl.rewards import get_soft_overlong_punishment

    theirs = get_soft_overlong_punishment(100, 20)(completion_ids=[[0] * length for length in range(101)])
    np.testing.assert_allclose(-overlong_penalty(np.arange(101), 100, 20), theirs)


@pytest.mark.parametrize(("on_policy", "gradient"), [(False, 0.3), (True, 0.222)])
def test_the_kl_gradient_is_the_one_that_the_docs_name(on_policy, gradient):
    logits = torch.tensor([0.8, 0.2]).log().requires_grad_()
    reference = torch.tensor([0.5, 0.5]).log()
    loss = PpoLoss(LossFnConfig(reference_policy_kl_penalty=1, use_on_policy_kl_approximation=on_policy))
    values = {"advantages": torch.zeros(2), "weights": logits.detach().exp(), "reference_logprobs": reference}
    loss(logits.log_softmax(0), values | {"sampler_logprobs": reference})[0].sum().backward()
    assert logits.grad[0].item() == pytest.approx(gradient, abs=1e-3)


@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ("gspo", "dp*tp*cp"),  # its ratio is a whole sample's, so it has the most to lose
        ("dapo", "cp2"),
        ("dr_grpo", "dp2"),
        ("cispo", "cp2"),
        ("rloo", "dp2"),
        *(pytest.param(name, "tp*cp", marks=pytest.mark.exhaustive) for name in ("dapo", "dr_grpo", "cispo", "rloo")),
    ],
)
def test_a_variant_with_several_updates_is_the_same_run_in_another_layout(job, variant, layout):
    chosen = settings_of(f"algorithm={variant} {IMPORTANCE_SAMPLING}")
    settings = GRPO | {key: chosen.at(key) for key, field in leaves().items() if chosen.at(key) != field.default}
    settings |= {"grpo.num_iterations": 2, "policy.train_global_batch_size": 6, "grpo.max_num_steps": 1}
    settings |= {"checkpointing.enabled": False}
    job.run(settings, LAYOUTS[layout], budget=64)
    assert_same_run(job, job.named("one").run(settings))
    logged = (
        "entropy",
        "clip_fraction",
        "completion_length",
        "truncated_share",
        "no_signal_share",
        "rewards/even_share",
    )
    assert {f"train/{name}" for name in logged} <= job.lines()[0].keys()


def test_dynamic_sampling_gives_up_and_says_why(job):
    settings = {
        "grpo.use_dynamic_sampling": True,
        "grpo.dynamic_sampling_max_gen_batches": 2,
        "env.rewards": ["format"],
    }
    with pytest.raises(RunError, match="gave up after 2 batches: only 0 of 6 groups"):
        job.run(GRPO, settings)
