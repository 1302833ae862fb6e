"""Distillation against the divergences' definitions, on Hugging Face's whole logits."""

import json
import shutil
from itertools import product

import pytest
import torch

from nemo_rl_lite.algorithms.kl_loss import KlConfig, SampledKlLoss
from nemo_rl_lite.driver.checked_data import checked_data
from nemo_rl_lite.errors import SettingsError, UserError
from tests.algorithms.steps import LAYOUTS, algorithm_for, named, take_step, validate
from tests.data.fixtures import save_model
from tests.jobs import EVERY_STEP, REWARDS, STEADY, apart, assert_same_run, stop_after
from tests.tiny import VOCAB, load_hf, save_tiny_model
from tests.worker.probes import UNCLIPPED, assert_same_gradients, gradients, hf_gradients

TEMPERATURE = 0.8
DISTILLATION = {
    "algorithm": "distillation",
    "distillation.num_prompts_per_step": 3,
    "distillation.num_generations_per_prompt": 2,
    "distillation.topk_logits_k": 12,
    "policy.generation.max_new_tokens": 5,
    "policy.generation.temperature": TEMPERATURE,
    **STEADY,
}
TOP_K = "distillation.topk_logits_k"
ZERO_OUTSIDE = {"loss_fn.zero_outside_topk": True}
TEACHER_TP = "teacher.megatron_cfg.tensor_model_parallel_size"
TEACHER_CP = "teacher.megatron_cfg.context_parallel_size"
TEACHER_PP = "teacher.megatron_cfg.pipeline_model_parallel_size"
TEACHER_ON_DTENSOR = {"teacher.dtensor_cfg.enabled": True}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It is wider and of another family than the student, and its vocabulary has more padding."""
    return save_tiny_model("llama", tmp_path_factory.mktemp("teacher"), hidden_size=64, vocab_size=VOCAB + 70)


def with_teacher(folder):
    return DISTILLATION | {"teacher.model_name": str(folder)}


def logprobs_in_trained_places(model, samples, vocab_size):
    rows = []
    for sample in samples:
        logits = model(torch.as_tensor(sample.tokens).long()[None]).logits[0, :-1, :vocab_size]
        rows.append((logits / TEMPERATURE).log_softmax(1)[torch.from_numpy(sample.mask[1:])])
    return torch.cat(rows)


def defined_metrics(student, teacher, batch, settings):
    """Takes both models' log-probs over the whole vocabulary."""
    config = settings.loss_fn
    top_k = settings.distillation.topk_logits_k
    if not top_k:
        sampled = torch.as_tensor(batch.tokens[batch.mask]).long()[:, None]
        student = student.gather(1, sampled)[:, 0]
        log_ratio = teacher.gather(1, sampled)[:, 0] - student
        score_function = (student - student.detach()).exp()
        reverse = -log_ratio.detach() * score_function
        forward = log_ratio.detach().exp() * (log_ratio - 1) + score_function
    elif config.zero_outside_topk:
        best = teacher.topk(top_k)
        teacher = torch.full_like(teacher, -100).scatter(1, best.indices, best.values.log_softmax(1))
    else:
        best = teacher.topk(top_k)
        teacher = best.values.log_softmax(1)
        student = student.gather(1, best.indices).log_softmax(1)
    if top_k:
        forward = (teacher.exp() * (teacher - student)).sum(1)
        reverse = (student.exp() * (student - teacher)).sum(1)
    weight = {"forward": 1, "reverse": 0, "mixed": config.mixed_kl_weight}[config.kl_type]
    metrics = {"loss": weight * forward + (1 - weight) * reverse, "forward_kl": forward, "reverse_kl": reverse}
    return {name: values.mean() for name, values in metrics.items()}


MIXED = {"loss_fn.mixed_kl_weight": 0.3}
FORWARD = {"loss_fn.kl_type": "forward"}
REVERSE = {"loss_fn.kl_type": "reverse"}
CASES = [
    (LAYOUTS["one"], MIXED | {TOP_K: 0}),
    ({"tp": 2, "sp": True, "cp": 2, TEACHER_PP: 2}, MIXED | ZERO_OUTSIDE),
    ({"workers": 4, TEACHER_TP: 2, TEACHER_CP: 2}, REVERSE | {TOP_K: 260}),
    (LAYOUTS["dtensor"] | TEACHER_ON_DTENSOR | {"teacher.dtensor_cfg.tensor_parallel_size": 2}, FORWARD),
]
MORE_CASES = product(LAYOUTS.values(), [REVERSE | {TOP_K: None}, MIXED, REVERSE | ZERO_OUTSIDE | {TOP_K: 1}])


@pytest.mark.parametrize(
    ("layout", "variant"),
    [*CASES, *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in MORE_CASES)],
    ids=str,
)
def test_the_loss_its_gradient_and_the_validation_are_the_definitions(job, teacher, layout, variant, monkeypatch):
    validation = {"data.validation.data_path": str(job.rows)}
    plan = job.plan(with_teacher(teacher), layout, variant, UNCLIPPED, validation, budget=64)
    batches = []
    with algorithm_for(plan) as distillation:
        run = distillation.rollouts._runner.run
        monkeypatch.setattr(distillation.rollouts._runner, "run", lambda *a, **k: noted(run(*a, **k), batches))
        trained = named("train/", take_step(distillation))
        ours = gradients(distillation.policy)
        validated = named("val/", validate(distillation))
    vocab_size = distillation.data.tokenizer.vocab_size
    student = load_hf(job.model)
    for metrics, batch in zip((trained, validated), batches, strict=True):
        of_student = logprobs_in_trained_places(student, batch.to_samples(), vocab_size)
        of_teacher = logprobs_in_trained_places(load_hf(teacher), batch.to_samples(), vocab_size).detach()
        expected = defined_metrics(of_student, of_teacher, batch, plan.settings)
        for name, value in expected.items():
            assert metrics[name] == pytest.approx(value.item(), abs=1e-5, rel=1e-5), name
        if metrics is trained:
            expected["loss"].backward()
    assert_same_gradients(ours, hf_gradients(student))
    assert not any("reward" in name for name in trained | validated)


def noted(rollouts, batches):
    batches.append(rollouts.batch)
    return rollouts


@pytest.mark.parametrize("kl_type", ["forward", "reverse"])
def test_the_estimate_from_the_sampled_token_has_the_true_kl_and_its_gradient_as_its_mean(kl_type):
    torch.manual_seed(0)
    logits = torch.randn(7, requires_grad=True)
    student = logits.log_softmax(0)
    teacher, sampler = torch.randn(2, 7).log_softmax(1)
    values = {"teacher_logprobs": teacher, "sampler_logprobs": sampler}
    mean = (sampler.exp() * SampledKlLoss(KlConfig(kl_type=kl_type))(student, values)[0]).sum()
    first, second = (teacher, student) if kl_type == "forward" else (student, teacher)
    true = (first.exp() * (first - second)).sum()
    torch.testing.assert_close(mean, true)
    torch.testing.assert_close(*(torch.autograd.grad(one, logits, retain_graph=True) for one in (mean, true)))


def test_a_run_resumes_exactly_with_the_teacher_in_another_layout_and_refuses_another_teacher(job, teacher, models):
    settings = with_teacher(teacher) | EVERY_STEP | {"distillation.max_num_steps": 2, "policy.lora.enabled": True}
    settings |= {"env.rewards": [f"{REWARDS}:even_share"], "policy.train_global_batch_size": 3}
    unbroken = job.named("unbroken").run(settings)
    stop_after(job, 1, settings)
    with pytest.raises(UserError, match=r"What changed:\s+the teacher"):
        job.run(settings, with_teacher(models("qwen3")))
    assert_same_run(job.run(settings, {TEACHER_TP: 2}), unbroken)
    assert {"train/reward", "time/teacher"} <= job.lines()[-1].keys()
    page = (job.folder / "report.html").read_text()
    assert page.index("train/loss") < page.index("train/reward") and "teacher" in page
    assert json.loads((job.folder / "plan.json").read_text())["scorers"]["teacher"]["layout"]["tp"] == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "nemotron_h"])
def test_samplers_apart_and_a_teacher_of_any_family_in_any_layout_give_the_same_run(job, models, family):
    settings = with_teacher(models(family)) | {"distillation.max_num_steps": 2}
    experts = {} if family == "nemotron_h" else {"teacher.megatron_cfg.expert_model_parallel_size": 2}
    assert_same_run(job.run(settings, apart(), experts, {TEACHER_TP: 2}), job.named("one").run(settings))


def test_a_vocabulary_that_differs_in_meaning_is_refused_and_further_tokens_are_named(job, teacher, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "other")
    save_model(other, text="Quite other words make other merges, and so other tokens. " * 2)
    with pytest.raises(SettingsError, match=r"id \d+ is '.+' to the student, and '.+' to the teacher"):
        checked_data(job.plan(with_teacher(other)))
    tokenizer = save_model(other)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(other)
    [warning] = checked_data(job.plan(with_teacher(other))).warnings
    assert "1 tokens that the student lacks, such as '<think>'" in warning
    assert not checked_data(job.plan(with_teacher(teacher))).warnings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher.model_name": None}, "teacher.model_name.*A model is required"),
        ({TEACHER_TP: 3}, f"{TEACHER_TP}.*4 attention heads.*{TEACHER_TP}=2"),
        ({TEACHER_TP: 2, "workers": 3}, "the 2 that the layout under teacher takes"),
        ({"teacher.dtensor_cfg.tensor_parallel_size": 2}, f"unless teacher.dtensor_cfg.enabled=true.*{TEACHER_TP}=2"),
        ({TOP_K: 1}, "always 0"),
        ({TOP_K: 0, "policy.generation.top_p": 0.9}, "samples of the whole distribution"),
        ({TOP_K: 0} | ZERO_OUTSIDE, "no effect with topk_logits_k=0"),
        (REVERSE | MIXED, "no effect with kl_type=reverse"),
        ({"loss_fn.ratio_clip_max": 0.3}, "no effect with algorithm=distillation"),
    ],
    ids=str,
)
def test_settings_that_cannot_work_are_refused(job, teacher, settings, message):
    with pytest.raises(SettingsError, match=f"(?s){message}"):
        job.plan(with_teacher(teacher), settings)


def test_a_teacher_with_a_shorter_context_more_candidates_than_tokens_and_grpo_with_a_teacher_are_refused(
    job, tmp_path
):
    short = save_tiny_model("qwen2", tmp_path / "short", max_position_embeddings=64)
    with pytest.raises(SettingsError, match="The teacher takes at most 64 tokens"):
        job.plan(with_teacher(short))
    with pytest.raises(SettingsError, match=r"The student samples from only \d+ tokens"):
        checked_data(job.plan(with_teacher(job.model), {TOP_K: VOCAB}))
    for key, value in {"teacher.model_name": str(short), "loss_fn.kl_type": "reverse"}.items():
        with pytest.raises(SettingsError, match="no effect with algorithm=grpo"):
            job.plan({key: value})
