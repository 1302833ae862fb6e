"""Numerical probes of a model against its own forward pass. They run in float32, on stand-in weights."""

from bisect import bisect_left
from dataclasses import dataclass
from math import isfinite
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nemo_rl_lite.errors import UnsupportedModel
from nemo_rl_lite.models.hf_modules.language_model import AttentionCall, LanguageModel, MaskRule
from nemo_rl_lite.models.hf_modules.stand_ins import StandIns
from nemo_rl_lite.models.traced import TracedAttention

TOKENS = 23
PROMPT = 9
TOLERANCE = 1e-4
"""Of the distance between two hidden states, over their length."""
SHARE_OF_CONTEXT = 0.01
"""The tolerance is also at most this share of what other tokens do to one, so that a probe cannot pass blindly."""
CACHE_SLACK = {"float32": 1, "bfloat16": 30}
"""Sampling without a cache is so slow that one is kept if it errs by less than the run's own rounding."""
CACHE_ARGUMENTS = ("past_key_values", "cache_params")
HARMLESS_OPTIONS = ("position_ids", "sliding_window", "softcap", "s_aux", "is_causal", "return_dict")
"""Those that attention may get with a value. The window is read from the mask."""


class NeedsPlainWay(Exception):
    """The model cannot take span attention. The message says why, as a clause."""


@dataclass(frozen=True)
class SpanResult:
    """The calls of attention in a model that can take span attention, each with the module that makes it."""

    attention: list[TracedAttention]
    modules: list[nn.Module]


class Probe:
    """`model` has transformers' eager attention. Call each method within its stand-ins' mode, with gradients off."""

    def __init__(self, model: LanguageModel, stand_ins: StandIns, vocab_size: int, max_length: int) -> None:
        self.model = model
        self.stand_ins = stand_ins
        self.max_length = max_length
        self.has_soft_cap = False
        generator = torch.Generator().manual_seed(0)
        self.rows = torch.randint(vocab_size // 4, vocab_size // 2, (2, TOKENS), generator=generator)
        padding = getattr(model.model.config.get_text_config(), "pad_token_id", None)
        if padding is not None and 0 <= padding < vocab_size - 1:  # a sampler may draw it, and RoBERTa then skips it
            self.rows[0, PROMPT // 2] = padding
        self.rows[1, :PROMPT] = self.rows[0, :PROMPT]
        self._generator = generator
        other_start = torch.cat([self.rows[0, :PROMPT] + 1, self.rows[0, PROMPT:]])
        results = model(torch.cat([self.rows, other_start[None]]))
        self._own = results[:2]
        context = _distances(results[2, PROMPT:], results[0, PROMPT:]).max()
        self._tolerance = min(TOLERANCE, SHARE_OF_CONTEXT * float(context))

    def check_causality(self) -> None:
        """Refuses a model in which a token's result depends on later tokens, or on the other rows of a batch."""
        if not self._own.isfinite().all():
            raise UnsupportedModel("With random weights, the model's forward pass gives numbers that are not finite.")
        if not self._agree(self.model(self.rows[:1, : PROMPT + 2]), self._own[:1, : PROMPT + 2]):
            raise UnsupportedModel("The model is not causal: a token's result changes with the tokens after it.")

    def is_like(self, other: LanguageModel) -> bool:
        """Whether another build of the model, with the same weights, gives the same results."""
        # transformers leaves the mask out of a row that is shorter than its window.
        return all(self._agree(other(self.rows[:, :length]), self._own[:, :length]) for length in (2, TOKENS))

    def longest_steady_length(self) -> int:
        """Returns the length up to which a later token changes nothing. Dynamic RoPE and LongRoPE have such a limit."""

        def start_of(length: int) -> Tensor:
            return self.model(self.rows[:1], torch.tensor([[*range(TOKENS - 1), length - 1]]))[:, :-1]

        def has_changed(length: int) -> bool:
            return not self._agree(start_of(length), short)

        if self.max_length <= TOKENS:
            return self.max_length
        short = start_of(TOKENS)
        if not has_changed(self.max_length):
            return self.max_length
        return TOKENS - 1 + bisect_left(range(TOKENS, self.max_length), True, key=has_changed)

    def head_function(self) -> tuple[float, float | None]:
        """Returns the scale and the soft cap, which make the head's output `x` into `cap * tanh(scale * x / cap)`."""
        outputs = torch.linspace(-60, 60, self.model.head.out_features)
        outputs[:2] = torch.tensor([2.0**-12, 2.0**30])
        logits = self.model.logits_from(outputs.clone())
        if logits.shape == outputs.shape:
            scale = float(f"{float(logits[0] / outputs[0]):.7g}")
            cap = float(logits[1]) if logits[1] < 0.5 * scale * outputs[1] else None
            expected = cap * (scale * outputs / cap).tanh() if cap else scale * outputs
            if isfinite(scale) and torch.allclose(logits, expected, rtol=1e-5, atol=1e-6):
                return scale, cap
        raise UnsupportedModel("The model does more to its head's output than scale it and cap it.")

    def own_cache(self, precision: str) -> str | None:
        """Returns the argument that takes the model's own cache, if decoding with it gives what the whole row does."""
        for name in CACHE_ARGUMENTS:
            try:
                _, cache = self.model.continued(self.rows[:, :PROMPT], name, None)
                decoded = []
                for position in range(PROMPT, PROMPT + 2):
                    hidden, cache = self.model.continued(self.rows[:, : position + 1], name, cache)
                    decoded.append(hidden)
            except Exception:  # the model's code may fail in any way on a cache that it does not take
                continue
            if self._agree(torch.cat(decoded, 1), self._own[:, PROMPT : PROMPT + 2], CACHE_SLACK[precision]):
                return name
        return None

    def span_attention(self) -> SpanResult:
        """Runs two samples that share a prompt as one row, with its tokens shuffled.

        That gives the model's own results only if attention alone mixes tokens, and positions come from their ids.
        """
        tokens = torch.cat([self.rows[0], self.rows[1, PROMPT:]])
        positions = torch.cat([torch.arange(TOKENS), torch.arange(PROMPT, TOKENS)])
        samples = (torch.arange(len(tokens)) >= TOKENS).long()
        order = torch.randperm(len(tokens), generator=self._generator)
        attention = _DenseAttention(positions[order], samples[order], max(self.max_length, TOKENS))

        def run() -> Tensor:
            try:
                return self.model(tokens[order][None], positions[order][None], attention)[0, order.argsort()]
            except NeedsPlainWay:
                raise
            except Exception as error:
                if MaskRule.__name__ in str(error):
                    raise NeedsPlainWay("it applies its attention mask itself") from None
                raise NeedsPlainWay(f"it fails with another attention ({describe(error)})") from None
            finally:
                self.has_soft_cap = any(call.soft_cap for call in attention.calls)

        ours = run()
        result = SpanResult(list(attention.calls), list(attention.modules))
        if not result.attention:
            raise NeedsPlainWay("no layer of it uses transformers' attention interface")
        if not self._agree(ours, torch.cat([self._own[0], self._own[1, PROMPT:]])):
            raise NeedsPlainWay("packed samples do not give the results of its own forward pass")
        self.stand_ins.shifted_range = len(tokens)  # as if they stood at the end of a long microbatch
        try:
            if not self._agree(run(), ours):
                raise NeedsPlainWay("a token's result depends on its place in the row, and not only on its position")
        finally:
            self.stand_ins.shifted_range = None
        if len({call.window for call in result.attention} - {None}) > 1:
            raise NeedsPlainWay("its layers have sliding windows of several lengths")
        if len({call.soft_cap for call in result.attention}) > 1:
            raise NeedsPlainWay("its layers cap their attention scores differently")
        return result

    def _agree(self, ours: Tensor, expected: Tensor, slack: float = 1) -> bool:
        return bool(_distances(ours, expected).max() <= slack * self._tolerance)


class _DenseAttention:
    """What span attention computes, with one mask over all tokens. It notes each call."""

    def __init__(self, positions: Tensor, samples: Tensor, max_length: int) -> None:
        self.calls: list[TracedAttention] = []
        self.modules: list[nn.Module] = []
        self._max_length = max_length
        self._distances = positions[:, None] - positions
        self._visible = (self._distances >= 0) & ((samples[:, None] == samples) | (positions < PROMPT))

    def __call__(self, call: AttentionCall) -> Tensor:
        for name, value in call.options.items():
            if name not in HARMLESS_OPTIONS and (torch.is_tensor(value) or value):
                raise NeedsPlainWay(f"its attention takes {name}")
        _, heads, size = call.query.shape
        kv_heads = call.key.shape[1]
        window = _window_of(call.mask, self._max_length)
        cap = call.options.get("softcap")
        self.calls.append(TracedAttention(heads, kv_heads, size, float(call.scale), window, cap))
        self.modules.append(call.module)

        keys = call.key.repeat_interleave(heads // kv_heads, 1)
        values = call.value.repeat_interleave(heads // kv_heads, 1)
        scores = torch.einsum("qhd,khd->hqk", call.query, keys) * call.scale
        if cap:
            scores = cap * (scores / cap).tanh()
        scores = scores.masked_fill(~self._visible | (self._distances >= (window or self._max_length)), -torch.inf)
        logsumexp = scores.logsumexp(2, keepdim=True)
        sinks = call.options.get("s_aux")
        if sinks is not None:
            logsumexp = logsumexp.logaddexp(sinks[:, None, None])
        return torch.einsum("hqk,khd->qhd", (scores - logsumexp).exp(), values)


def _window_of(mask: object, max_length: int) -> int | None:
    """Returns the sliding window that a mask has within the run's longest sequence, which the probe's may not reach."""
    if not isinstance(mask, MaskRule):
        raise NeedsPlainWay("it makes its attention mask itself")
    keys = torch.arange(max_length)
    first = torch.zeros((), dtype=torch.int64)
    last = max_length - 1
    with _ClampedIndices():
        window = int(mask.sees(first, first, keys[last], keys).sum())
        queries = torch.tensor([0, 1, window - 1, window, window + 1, last // 2, last - 1, last]).clamp(0, last)
        visible = mask.sees(first, first, queries[:, None], keys)
    distances = queries[:, None] - keys
    if not torch.equal(visible, (distances >= 0) & (distances < window)):
        raise NeedsPlainWay("its attention mask is neither causal nor a sliding window")
    return window if window < max_length else None


class _ClampedIndices(TorchFunctionMode):
    """A mask may look up whether a token is part of an image. Those beyond the probe's count as its last."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple) and all(map(torch.is_tensor, args[1])):
            tensor, indices = args
            return tensor[tuple(index.clamp(max=side - 1) for index, side in zip(indices, tensor.shape, strict=False))]
        return func(*args, **kwargs or {})


def describe(error: Any) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.200}"


def _distances(ours: Tensor, expected: Tensor) -> Tensor:
    return (ours - expected).norm(dim=-1) / expected.norm(dim=-1)
