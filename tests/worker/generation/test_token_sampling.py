"""From logits to a token."""

import pytest
import torch

from nemo_rl_lite.planning.layout import VOCAB_BLOCK
from nemo_rl_lite.protocol.types import SamplingParams
from nemo_rl_lite.worker.generation.token_sampling import sample_tokens

DRAWS = 40_000


def hf_probabilities(logits, sampling):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    scores = TemperatureLogitsWarper(sampling.temperature)(None, logits[:, : sampling.vocab_size])
    scores = TopKLogitsWarper(sampling.top_k or sampling.vocab_size)(None, scores)
    return TopPLogitsWarper(sampling.top_p)(None, scores)[0].softmax(0)


@pytest.mark.parametrize(
    "setting", [{}, {"temperature": 0.5}, {"top_k": 7}, {"top_p": 0.8}, {"top_k": 9, "top_p": 0.6}], ids=str
)
def test_tokens_come_as_often_as_hugging_face_would_draw_them(setting):
    logits = 2 * torch.randn(1, 384, generator=torch.Generator().manual_seed(0))
    sampling = SamplingParams(300, **setting)
    probabilities = hf_probabilities(logits, sampling)
    counts = torch.zeros(300)
    for draws in torch.arange(DRAWS).split(1000):  # so that the tensors stay in the processor's cache
        tokens, logprobs = sample_tokens(logits.repeat(len(draws), 1), sampling, draws // 200, draws % 200)
        torch.testing.assert_close(logprobs, probabilities[tokens].log())
        counts += tokens.bincount(minlength=300)
    expected = DRAWS * probabilities
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


def test_top_k_1_is_greedy_where_logits_are_tied():
    logits = torch.zeros(64, 2 * VOCAB_BLOCK, dtype=torch.bfloat16)
    logits[:, [5, 9, VOCAB_BLOCK + 1]] = 3
    logits[:, -1] = 9  # beyond the vocabulary
    tokens, _ = sample_tokens(logits, SamplingParams(2 * VOCAB_BLOCK - 1, top_k=1), torch.arange(64), torch.zeros(64))
    assert tokens.tolist() == [5] * 64
