"""Looks inside the workers."""

import torch

from nemo_rl_lite.doctor import probes
from nemo_rl_lite.models import stacked_experts
from nemo_rl_lite.protocol.losses import NegativeLogLikelihood
from tests.tiny import hf_logprobs, load_hf

NLL = NegativeLogLikelihood()


def gradients(policy):
    """Of the last update, under Hugging Face's names."""
    return policy.workers.apply(_gradients)[0]


def _gradients(worker):
    tensors = [(name, torch.from_numpy(array)) for name, array in probes.gradients(worker).items()]
    return dict(stacked_experts.as_stored(worker.plan.model, tensors))


def hf_step(folder, samples):
    """The model, with the gradient of its mean loss, and that loss."""
    model = load_hf(folder)
    loss = -torch.cat([hf_logprobs(model, sample) for sample in samples]).mean()
    loss.backward()
    return model, loss.item()


def hf_gradients(model):
    """Under the names in its files."""
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    for name in [name for name in gradients if ".experts." in name and model.config.model_type != "gpt_oss"]:
        prefix, _, stacked = name.rpartition(".")
        parts = stacked.split("_")[:-1]
        for expert, gradient in enumerate(gradients.pop(name)):
            names = [f"{prefix}.{expert}.{part}_proj.weight" for part in parts]
            gradients |= zip(names, gradient.chunk(len(parts)), strict=True)
    return gradients
