"""Every causal language model of transformers, built tiny, and held to transformers on the DTensor backend.

    python -m tests.any_model [--tp] [MODEL_TYPE ...]

prints a line for each, and the counts. It fails if any model is neither equal nor refused.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.errors import SettingsError, UserError
from nemo_rl_lite.protocol.types import StopCriteria
from tests.any_model_shapes import tiny_config
from tests.jobs import DTENSOR, plan_for
from tests.ranks import Ranks
from tests.tiny import VOCAB, hf_logprobs, random_samples
from tests.worker.probes import NLL, UNCLIPPED, assert_hf_gives, hf_loss
from tests.worker.sampling import assert_trainer_agrees, make_requests, next_turn

SMALL_CACHE = {"policy.generation.kv_cache_tokens": 320, "length": 96, "budget": 80}


def model_types():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def auto_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    has_vision = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return AutoModelForImageTextToText if has_vision else AutoModelForCausalLM


def save_any_model(model_type, folder, **changes):
    """Saves a model whose weights are large enough for every part of it to show in the logits."""
    config = tiny_config(model_type, **changes)
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 0.8 * max(parameter.shape[-1], 16) ** -0.5)
        elif parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
        assert parameter.isfinite().all(), name
    for name, buffer in model.named_buffers():
        if "correction_bias" in name:
            buffer.normal_(0, 0.1)
    model.save_pretrained(folder)
    return folder


def load_any_model(folder):
    """Returns transformers' model in its plainest form. Its padding token gets a gradient, as ours does."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder)
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
    model, report = auto_class(config).from_pretrained(folder, dtype=torch.float32, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    model.config.get_text_config().use_cache = False
    model.register_forward_pre_hook(_with_mask, with_kwargs=True)
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None
    return model


def _with_mask(model, args, kwargs):
    """A tokenizer gives one, and some models are not causal without it."""
    return args, kwargs | {"attention_mask": torch.ones_like(args[0])}


def assert_same_gradients(policy, model):
    """`model` holds the expected ones. Ours may differ by 1e-4, of the largest if that is above 1."""
    ours = policy.workers.apply(lambda worker: worker.backend.whole_gradients())[0]
    parameters = dict(model.named_parameters(remove_duplicate=False))
    with_gradient = {id(parameter) for parameter in parameters.values() if parameter.grad is not None}
    missing = with_gradient - {id(parameters[name]) for name in ours}
    assert not [name for name, parameter in parameters.items() if id(parameter) in missing and parameter.grad.any()]
    for name, gradient in ours.items():
        expected = np.zeros_like(gradient) if parameters[name].grad is None else parameters[name].grad.numpy()
        np.testing.assert_allclose(gradient, expected, atol=1e-4 * max(1, np.abs(expected).max()), err_msg=name)


def assert_equals_transformers(folder, scratch, *settings):
    """Checks log-probs, gradients, two turns of sampling before and after an update, and the export."""
    plan = plan_for(folder, DTENSOR, UNCLIPPED, SMALL_CACHE, {"policy.optimizer.adam_eps": 1e-3}, *settings)
    samples = random_samples()
    model = load_any_model(folder)
    with Ranks(plan, folder) as ranks:
        policy = Policy(plan, ranks, SimpleNamespace(vocab_size=VOCAB))
        assert_hf_gives(model, samples, policy.logprobs(samples))
        requests = make_requests(new_tokens=8)
        first_turns = policy.sample(requests, StopCriteria())
        later_requests = next_turn(requests, first_turns, tool_output=(5, 6, 7))
        second_turns = policy.sample(later_requests, StopCriteria(), continues=True)
        assert_trainer_agrees(policy, requests, first_turns)
        assert_trainer_agrees(policy, later_requests, second_turns)

        policy.train_step(samples, NLL, 1e-3)
        hf_loss(model, samples).backward()
        assert_same_gradients(policy, model)
        assert_trainer_agrees(policy, requests[:3], policy.sample(requests[:3], StopCriteria()))

        (scratch / "export").mkdir()
        policy.training.export_weights(scratch / "export", str(folder))
        (scratch / "export/config.json").write_bytes((folder / "config.json").read_bytes())
        trained = policy.logprobs(samples)
    assert_hf_gives(load_any_model(scratch / "export"), samples, trained)
    before = hf_logprobs(model, samples[2]).detach().numpy()
    assert np.abs(trained[2][samples[2].mask] - before).max() > 1e-3
    return plan


def outcome_of(model_type, scratch, *settings):
    """Returns "packed", "plain" or "refused", with the reason for either of the last two."""
    folder = scratch / "model"
    try:
        save_any_model(model_type, folder)
    except Exception:  # the product must then refuse the config, or this is the test's own failure
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    try:
        plan = assert_equals_transformers(folder, scratch, *settings)
    except SettingsError as error:
        return "refused", error.mistakes[0].rule
    except UserError as error:
        return "refused", str(error)
    return ("packed", "") if plan.packs else ("plain", plan.model.why_plain)


def main():
    from transformers import logging

    parser = argparse.ArgumentParser()
    parser.add_argument("--tp", action="store_true", help="on two ranks with TP, and with recompute")
    parser.add_argument("types", nargs="*")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    settings = {"dtensor_tp": 2, "dtensor_recompute": True} if arguments.tp else {}
    counts = Counter()
    for model_type in arguments.types or model_types():
        with tempfile.TemporaryDirectory() as scratch:
            try:
                outcome, reason = outcome_of(model_type, Path(scratch), settings)
            except Exception as error:
                outcome, reason = "FAILED", " ".join(f"{error!r}".split())[-400:]
        counts[outcome] += 1
        print(f"{model_type:28} {outcome:8} {reason}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    sys.exit(bool(counts["FAILED"]))


if __name__ == "__main__":
    main()
