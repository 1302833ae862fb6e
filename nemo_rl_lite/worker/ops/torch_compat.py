"""Every private name of torch that we use.

`test_compat.py` and `test_attention_kernels.py` in `tests/worker` check them.
"""

import copyreg
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorProperties


@dataclass
class VarlenFlashAttention:
    """FlashAttention over packed sequences. The public `varlen_attn` cannot take a merged log-sum-exp in backward.

    Tensors are [tokens, heads, head size], and the log-sum-exp is [heads, tokens].
    """

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    causal: bool
    scale: float
    window: int | None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output and its log-sum-exp."""
        out, lse, self._rng_state, self._unused, _ = torch.ops.aten._flash_attention_forward(
            q, k, v, return_debug_mask=False, **self._options()
        )
        return out, lse

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        """Returns the gradients of `q`, `k` and `v`."""
        return torch.ops.aten._flash_attention_backward(
            dout, q, k, v, out, lse, rng_state=self._rng_state, unused=self._unused, **self._options()
        )

    def _options(self) -> dict[str, object]:
        options = {
            "cum_seq_q": self.cu_seqlens_q,
            "cum_seq_k": self.cu_seqlens_k,
            "max_q": self.max_seqlen_q,
            "max_k": self.max_seqlen_k,
            "dropout_p": 0.0,
            "is_causal": self.causal,
            "scale": self.scale,
        }
        if self.window:
            options |= {"window_size_left": self.window - 1, "window_size_right": 0}
        return options


def cpu_flash_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """Takes [batch, heads, tokens, head size]. Unlike the public function, it also returns the log-sum-exp."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask, scale=scale)


def cpu_flash_attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, ...]:
    """Returns the gradients of `q`, `k` and `v`."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        dout, q, k, v, out, lse, dropout_p=0.0, is_causal=False, attn_mask=mask, scale=scale
    )


def onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Returns `inputs @ weight.T`, by oneDNN. It has no backward."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")


def scale_all_(tensors: list[Tensor], factor: float) -> None:
    """Multiplies each tensor in place, in few kernels."""
    torch._foreach_mul_(tensors, factor)


def keep_checkpoint_metadata_portable() -> None:
    """A checkpoint's index pickles `TensorProperties`. torch 2.16 gives them a field that 2.11 then cannot read."""
    copyreg.pickle(TensorProperties, lambda properties: (TensorProperties, (properties.dtype,)))
