"""DPO against its paper's formula and against TRL, on Hugging Face's model."""

import json
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import logsigmoid

from nemo_rl_lite.data.prepare import prepare
from nemo_rl_lite.driver.microbatching import assign_for
from nemo_rl_lite.errors import SettingsError
from nemo_rl_lite.planning.packing import to_segments
from tests.algorithms.steps import LAYOUTS, algorithm_for, named, take_step, validate
from tests.data.fixtures import assistant, user, write_jsonl
from tests.jobs import EVERY_STEP, STEADY, assert_same_run, stop_after
from tests.tiny import hf_logprobs, load_hf
from tests.worker.probes import UNCLIPPED, assert_same_gradients, gradients, hf_gradients

DPO = {"algorithm": "dpo", "policy.train_global_batch_size": 8, "dpo.reference_policy_kl_penalty": 0.3, **STEADY}
WITH_SFT = {"dpo.sft_loss_weight": 0.05, "dpo.preference_loss_weight": 2.0}
AVERAGED = {"dpo.sft_loss_weight": 0.5, "dpo.preference_average_log_probs": True}


@pytest.fixture
def job(job, pairs):
    return replace(job, rows=pairs)


def paper_metrics(model, reference, pairs, config):
    """Equation 7 of Rafailov et al., with each sequence on its own."""
    results = []
    for pair in pairs:
        logprobs = [hf_logprobs(model, sample) for sample in pair]
        ratios = [ours - hf_logprobs(reference, sample).detach() for ours, sample in zip(logprobs, pair, strict=True)]
        reduce = torch.mean if config.preference_average_log_probs else torch.sum
        chosen, rejected = (config.reference_policy_kl_penalty * reduce(ratio) for ratio in ratios)
        preference = -logsigmoid(chosen - rejected)
        sft = -reduce(logprobs[0])
        results.append(
            {
                "loss": config.preference_loss_weight * preference + config.sft_loss_weight * sft,
                "accuracy": (chosen > rejected).float(),
                "margin": chosen - rejected,
                "chosen_reward": chosen,
                "rejected_reward": rejected,
                "preference_loss": preference,
                "sft_loss": sft,
            }
        )
    return {name: torch.stack([result[name] for result in results]).mean() for name in results[0]}


@pytest.mark.parametrize(
    ("layout", "variant"),
    [
        ("one", AVERAGED),
        ("tp*cp*dp", WITH_SFT),
        ("dtensor plain dp", {}),
        *(pytest.param(name, {}, marks=pytest.mark.exhaustive) for name in ("tp*pp", "dtensor", "dtensor tp*cp")),
    ],
    ids=str,
)
def test_the_loss_its_gradient_and_the_validation_are_the_papers(job, layout, variant):
    validation = {"data.validation.data_path": str(job.rows)}
    with algorithm_for(job.plan(DPO, variant, LAYOUTS[layout], UNCLIPPED, validation, budget=96)) as dpo:
        take_step(dpo, learning_rate=1e-2)  # away from the reference model
        dpo.policy.export_hf(job.folder)
        trained = named("train/", take_step(dpo))
        ours = gradients(dpo.policy)
        validated = named("val/", validate(dpo))
    model = load_hf(job.folder)
    expected = paper_metrics(model, load_hf(job.model), [dpo.data.train.pair(row, 0) for row in range(8)], dpo.config)
    expected["loss"].backward()
    expected = {name: value.item() for name, value in expected.items()}
    assert expected["margin"] > 0.1
    assert {name: trained[name] for name in expected} == pytest.approx(expected, abs=1e-5, rel=1e-5)
    assert validated == pytest.approx(expected, abs=1e-5, rel=1e-5)
    assert_same_gradients(ours, hf_gradients(model))


@pytest.mark.exhaustive
def test_the_loss_and_its_gradient_are_trls(job, models, tmp_path):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    job = replace(job, model=models("llama"))
    # TRL would also train the line break that the template writes after a turn's end.
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    tokenizer.chat_template = tokenizer.chat_template.replace("{{- '\n' }}\n{%- endfor %}", "{%- endfor %}")
    rows = [json.loads(line) for line in job.rows.read_text().splitlines()]
    rows = [{"prompt": [user(row.pop("prompt"))]} | {key: [assistant(row[key])] for key in row} for row in rows]
    job = replace(job, rows=write_jsonl(tmp_path / "rows.jsonl", rows))
    with algorithm_for(job.plan(DPO, UNCLIPPED, {"policy.tokenizer.chat_template": tokenizer.chat_template})) as dpo:
        take_step(dpo, learning_rate=1e-2)
        dpo.policy.export_hf(job.folder)
        loss = take_step(dpo)["train/loss"]
        ours = gradients(dpo.policy)
    model = load_hf(job.folder)
    config = DPOConfig(tmp_path / "trl", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False)
    trainer = DPOTrainer(model, load_hf(job.model), config, None, Dataset.from_list(rows), processing_class=tokenizer)
    expected = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_same_gradients(ours, hf_gradients(model))


def test_a_pairs_prompt_is_computed_once_and_a_pair_is_never_split(job, tmp_path):
    rows = [{"prompt": f"{number} {'x' * 60}", "chosen": "a", "rejected": "b"} for number in range(5)]
    plan = replace(job, rows=write_jsonl(tmp_path / "long.jsonl", rows)).plan(DPO, workers=4, budget=16)
    train = prepare(plan).train
    samples = [sample for row in range(5) for sample in train.pair(row, row)]
    microbatches = [indices for rank in assign_for(plan, samples, whole_groups=True) for indices in rank if indices]
    assert sorted(microbatches) == [[index, index + 1] for index in range(0, 10, 2)]
    computed = sum(len(segment.tokens) for segment in to_segments(samples[:2]))
    prompt = samples[0].prompt_length
    assert prompt > 60 and computed == samples[0].length + samples[1].length - prompt - 1


def test_a_run_with_lora_resumes_exactly_and_its_report_leads_with_accuracy(job):
    settings = DPO | {"policy.train_global_batch_size": 3, "policy.lora.enabled": True, **EVERY_STEP}
    settings |= {"data.train.split_validation_size": 0.25, "dpo.max_num_steps": 3}
    unbroken = job.named("unbroken").run(settings)
    stop_after(job, 1, settings)
    assert_same_run(job.run(settings), unbroken, tolerance=0)
    first, *_, last = job.lines()
    assert first["train/loss"] == pytest.approx(0.6931, abs=1e-4) and last["val/margin"] != 0
    page = (job.folder / "report.html").read_text()
    assert page.index("val/accuracy") < page.index("train/margin") < page.index("train/grad_norm")
    assert job.lines("preview.jsonl")[0].keys() == {"token_ids", "loss_mask", "rejected"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dpo.preference_loss_weight": 0}, "nothing is learnt"),
        ({"dpo.reference_policy_kl_penalty": 0}, "greater than 0"),
        ({"loss_fn.reference_policy_kl_penalty": 0.1}, "no effect with algorithm=dpo"),
        ({"data.train.output_key": "chosen"}, "no effect with algorithm=dpo"),
        ({"data.overlong_rows": "cut"}, "only SFT cuts rows"),
    ],
    ids=str,
)
def test_settings_that_cannot_work_are_refused(job, settings, message):
    with pytest.raises(SettingsError, match=message):
        job.plan(DPO, settings)
