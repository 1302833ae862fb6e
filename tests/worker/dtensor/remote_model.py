"""A model that transformers does not have. It has more experts than a row has tokens, each a module of its own."""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

WIDTH = 16
EXPERTS = 40


class ToyConfig(PreTrainedConfig):
    model_type = "toy_with_own_code"
    vocab_size: int = 100
    infers_without_gradient: bool = False


class ToyLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.gate = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS))

    def forward(self, hidden):
        hidden = hidden + hidden.cumsum(1).tanh()
        weights, chosen = self.gate(hidden).softmax(-1).max(-1)
        change = torch.zeros_like(hidden)
        with torch.set_grad_enabled(
            torch.is_grad_enabled() and (self.training or not self.config.infers_without_gradient)
        ):
            for index in chosen.unique():
                change[chosen == index] = self.experts[index](hidden[chosen == index])
        return hidden + weights[..., None] * change


class ToyForCausalLM(PreTrainedModel):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, WIDTH)
        self.layers = nn.ModuleList(ToyLayer(config) for _ in range(2))
        self.lm_head = nn.Linear(WIDTH, config.vocab_size)
        self.post_init()

    def _init_weights(self, module):
        """PyTorch's own first values are large enough for every part to show."""

    def forward(self, input_ids, **_):
        hidden = self.embed_tokens(input_ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return CausalLMOutput(logits=self.lm_head(hidden))
