"""Reward modelling against `AutoModelForSequenceClassification`, which must load each export."""

import json
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import logsigmoid

from nemo_rl_lite.driver.export import export
from nemo_rl_lite.errors import SettingsError
from nemo_rl_lite.models.families import all_families
from tests.algorithms.steps import LAYOUTS, algorithm_for, named, take_step, validate
from tests.any_model import save_any_model
from tests.data.fixtures import assistant, save_model, user
from tests.jobs import DTENSOR, EVERY_STEP, STEADY, assert_same_run, stop_after
from tests.tiny import load_classifier, save_classifier, weights_in
from tests.worker.probes import UNCLIPPED, assert_same_gradients, gradients, hf_gradients

RM = {"algorithm": "rm", "policy.train_global_batch_size": 8, **STEADY}
LORA = {"policy.lora.enabled": True}
RAW = {"policy.tokenizer.chat_template": "none"}
exhaustive = pytest.mark.exhaustive


@pytest.fixture
def job(job, pairs):
    return replace(job, rows=pairs)


def hf_metrics(model, folder, file):
    """Scores the pairs as a user would: in one padded batch, with the export's own tokenizer."""
    from transformers import PreTrainedTokenizerFast  # AutoTokenizer would put Qwen's rules into the tiny one

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    sides = [(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]
    options = {"padding": True, "return_tensors": "pt"}
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template([[user(prompt), assistant(reply)] for prompt, reply in sides], **options)
    else:
        inputs = tokenizer([prompt + reply + tokenizer.eos_token for prompt, reply in sides], **options)
    scores = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    chosen, rejected = scores.view(-1, 2).unbind(1)
    metrics = {"loss": -logsigmoid(chosen - rejected), "accuracy": (chosen > rejected).float()}
    metrics |= {"margin": chosen - rejected, "chosen_reward": chosen, "rejected_reward": rejected}
    return {name: values.mean() for name, values in metrics.items()}


def approximately(metrics):
    return pytest.approx({name: value.item() for name, value in metrics.items()}, abs=1e-5, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen2", RAW),
        ("llama", LAYOUTS["tp*cp*dp"]),
        ("qwen2", LAYOUTS["tp*pp"]),
        ("llama", LAYOUTS["dtensor tp*cp"]),
        *(pytest.param("qwen2", layout, marks=exhaustive) for layout in LAYOUTS.values()),
        *(pytest.param(name, {}, marks=exhaustive) for name in ("mistral", "qwen3", "qwen3_5")),
        *(pytest.param(name, {"ep": 2}, marks=exhaustive) for name in ("qwen3_moe", "deepseek_v3", "gpt_oss")),
        pytest.param("qwen3_next", {"ep": 2}, marks=exhaustive),
    ],
    ids=str,
)
def test_the_loss_its_gradient_and_the_validation_are_those_of_the_export(job, models, family, layout):
    validation = {"data.validation.data_path": str(job.rows)}
    with algorithm_for(replace(job, model=models(family)).plan(RM, layout, UNCLIPPED, validation, budget=96)) as rm:
        take_step(rm, learning_rate=1e-2)
        rm.policy.export_hf(job.folder)
        trained = named("train/", take_step(rm))
        ours = gradients(rm.policy)
        validated = named("val/", validate(rm))
    model = load_classifier(job.folder)
    expected = hf_metrics(model, job.folder, job.rows)
    expected["loss"].backward()
    assert {name: trained[name] for name in expected} == approximately(expected)
    assert validated == approximately(expected)
    assert_same_gradients(ours, hf_gradients(model))


@exhaustive
def test_the_loss_and_its_gradient_are_trls(job, models, tmp_path):
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    with algorithm_for(replace(job, model=models("llama")).plan(RM, UNCLIPPED)) as rm:
        loss = take_step(rm)["train/loss"]
        ours = gradients(rm.policy)
        rm.policy.export_hf(job.folder)
    rows = [json.loads(line) for line in job.rows.read_text().splitlines()]
    rows = [{"prompt": [user(row.pop("prompt"))]} | {key: [assistant(row[key])] for key in row} for row in rows]
    model = load_classifier(job.folder)
    config = RewardConfig(tmp_path / "trl", use_cpu=True, bf16=False, gradient_checkpointing=False)
    trainer = RewardTrainer(model, config, train_dataset=Dataset.from_list(rows))
    expected = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_same_gradients(ours, hf_gradients(model))


@pytest.mark.parametrize(
    "settings",
    [LORA | {"tp": 2}, LORA | DTENSOR, *(pytest.param(one, marks=exhaustive) for one in ({}, DTENSOR))],
    ids=str,
)
def test_a_run_resumes_exactly_and_its_checkpoint_exports_the_same_model(job, settings, tmp_path):
    settings = RM | settings | EVERY_STEP | {"rm.max_num_steps": 2, "data.validation.data_path": str(job.rows)}
    unbroken = job.named("unbroken").run(settings)
    stop_after(job, 1, settings)
    assert_same_run(job.run(settings), unbroken, tolerance=0)
    export(job.folder / "checkpoints/step_2", tmp_path / "exported")
    torch.testing.assert_close(weights_in(tmp_path / "exported"), weights_in(job.folder / "hf"))

    validated = named("val/", job.lines()[-1])
    assert validated == approximately(hf_metrics(load_classifier(job.folder / "hf"), job.folder / "hf", job.rows))
    if LORA.items() <= settings.items():
        from peft import PeftModel
        from transformers import AutoModelForSequenceClassification

        base = AutoModelForSequenceClassification.from_pretrained(job.model, num_labels=1, pad_token_id=1)
        adapted = PeftModel.from_pretrained(base, job.folder / "hf/adapter")
        assert validated == approximately(hf_metrics(adapted, job.folder / "hf", job.rows))


@pytest.mark.parametrize("backend", [{}, pytest.param(DTENSOR, marks=exhaustive)], ids=str)
def test_training_goes_on_from_a_stored_head(job, backend, tmp_path):
    folder = save_classifier("llama", tmp_path / "start")
    with algorithm_for(replace(job, model=folder).plan(RM, backend)) as rm:
        loss = take_step(rm)["train/loss"]
    assert loss == pytest.approx(hf_metrics(load_classifier(folder), folder, job.rows)["loss"].item(), abs=1e-5)


@pytest.mark.parametrize("model_type", ["gpt2", *(pytest.param(one, marks=exhaustive) for one in ("gemma2", "phi3"))])
def test_a_model_of_no_family_becomes_a_reward_model_even_without_a_pad_token(job, model_type, tmp_path):
    folder = tmp_path / "start"
    save_any_model(model_type, folder)
    tokenizer = save_model(folder)
    tokenizer.pad_token = None
    tokenizer.save_pretrained(folder)
    replace(job, model=folder).run(RM, {"data.validation.data_path": str(job.rows)}, length=64)
    model = load_classifier(job.folder / "hf", attn_implementation="eager")
    assert named("val/", job.lines()[-1]) == approximately(hf_metrics(model, job.folder / "hf", job.rows))


def test_each_family_names_the_class_that_transformers_has_for_it():
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSES

    assert all(family.classifier == CLASSES.get(family.model_type) for family in all_families())


def test_a_model_whose_export_nothing_could_load_and_a_classifier_of_two_labels_are_refused(job, models, tmp_path):
    with pytest.raises(SettingsError, match="no class for sequence classification with a nemotron_h"):
        replace(job, model=models("nemotron_h")).plan(RM)
    with pytest.raises(SettingsError, match="classifier with 2 labels"):
        replace(job, model=save_classifier("llama", tmp_path / "two", num_labels=2)).plan(RM)
    with pytest.raises(SettingsError, match="not a causal language model"):
        replace(job, model=save_classifier("llama", tmp_path / "one")).plan(algorithm="dpo")
