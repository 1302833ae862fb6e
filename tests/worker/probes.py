"""The workers' gradients, and Hugging Face's to compare them with."""

import numpy as np
import torch

from nemo_rl_lite.models import stacked_experts
from nemo_rl_lite.protocol.losses import NegativeLogLikelihood
from tests.tiny import hf_logprobs, load_hf

NLL = NegativeLogLikelihood()
UNCLIPPED = {"policy.max_grad_norm": None}


def gradients(policy):
    """Returns the last update's gradients, under the names in Hugging Face's files."""
    arrays = policy.workers.apply(lambda worker: worker.backend.whole_gradients())[0]
    tensors = [(name, torch.from_numpy(array)) for name, array in arrays.items()]
    return dict(stacked_experts.as_stored(policy.plan.model, tensors))


def hf_loss(model, samples):
    return -torch.cat([hf_logprobs(model, sample) for sample in samples]).mean()


def hf_step(folder, samples):
    """Returns the model, with the gradient of its mean loss, and that loss."""
    model = load_hf(folder)
    loss = hf_loss(model, samples)
    loss.backward()
    return model, loss.item()


def hf_gradients(model):
    """Returns the model's gradients under the names in its files, where most families store each expert apart."""
    gradients = {}
    for name, parameter in model.named_parameters():
        if name.startswith("model.visual."):
            continue
        if model.config.model_type == "nemotron_h":
            name = name.replace("model.", "backbone.")
        if ".experts." not in name or model.config.model_type in ("gpt_oss", "qwen3_5_moe"):
            gradients[name] = parameter.grad
            continue
        prefix, _, stacked_name = name.rpartition(".")
        projections = stacked_name.split("_")[:-1]
        for expert, gradient in enumerate(parameter.grad):
            for projection, part in zip(projections, gradient.chunk(len(projections)), strict=True):
                gradients[f"{prefix}.{expert}.{projection}_proj.weight"] = part
    return gradients


def assert_same_gradients(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)


@torch.no_grad()
def assert_hf_gives(model, samples, logprobs):
    """`logprobs` are what `Policy.logprobs` returned for the samples."""
    for sample, ours in zip(samples, logprobs, strict=True):
        np.testing.assert_allclose(ours[sample.mask], hf_logprobs(model, sample), atol=1e-4)
