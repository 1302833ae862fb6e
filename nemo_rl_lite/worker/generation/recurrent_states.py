"""Recurrent layers in the sampler: each reads its sequences' states from the cache, and writes the new ones back."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.planning.packing import Microbatch
from nemo_rl_lite.worker.generation.decode_state import LIVE, STATE_SLOT
from nemo_rl_lite.worker.generation.kv_cache import StateCache
from nemo_rl_lite.worker.ops.attention_context import RecurrentInputs
from nemo_rl_lite.worker.ops.device import to_device
from nemo_rl_lite.worker.ops.recurrence import Recurrence, State
from nemo_rl_lite.worker.ops.scan import normalized, split_qkv


class PrefillRecurrence:
    """Scans a batch of prompts from no state, or of chunks from their sequences' states if it `continues`."""

    def __init__(self, batch: Microbatch, states: StateCache, slots: np.ndarray, continues: bool) -> None:
        """`slots` has one for each segment. A batch that only serves other ranks' experts has none."""
        self.states = states
        self.slots = to_device(slots, states.plan.device)
        self.continues = continues
        self.recurrence = Recurrence(batch.scans, states.recurrent, states.plan, trains=False)

    def outputs(self, inputs: RecurrentInputs) -> Tensor:
        if not len(self.slots):
            return self.recurrence.outputs(inputs)
        initial = self.states.read(inputs.index, self.slots) if self.continues else None
        out, last = self.recurrence.continued(inputs, initial)
        self.states.write(inputs.index, self.slots, last)
        return out


class DecodeRecurrence:
    """One decode step in plain PyTorch. A sequence that is not live keeps its state, and reads zeros."""

    def __init__(self, decode_state: np.ndarray, states: StateCache) -> None:
        self.states = states
        live = np.flatnonzero(decode_state[LIVE])
        self.live = to_device(live, states.plan.device)
        self.slots = to_device(decode_state[STATE_SLOT, live], states.plan.device)

    def outputs(self, inputs: RecurrentInputs) -> Tensor:
        shape = self.states.recurrent
        state, history = self.states.read(inputs.index, self.slots)
        window = torch.cat([history, inputs.qkv[self.live, None]], 1)
        qkv = (window * inputs.conv_weight.T.contiguous()).sum(1)
        if inputs.conv_bias is not None:
            qkv += inputs.conv_bias
        query, key, value = split_qkv(F.silu(qkv).to(inputs.qkv.dtype).float(), shape)  # rounded as in the trainer
        if shape.kind == "delta":
            query, key = normalized(query, key)
        query_and_key = torch.stack([query, key], 2).repeat_interleave(shape.heads // shape.key_heads, 1)
        query, key = query_and_key.unbind(2)

        # One pass over the old state serves both reads.
        decay = inputs.log_decay[self.live, :, None].exp()
        read, known = ((query_and_key @ state) * decay[..., None]).unbind(2)
        written = inputs.beta[self.live, :, None] * (value - known if shape.kind == "delta" else value)
        state.mul_(decay[..., None]).addcmul_(key[..., None], written[:, :, None])
        self.states.write(inputs.index, self.slots, State(state, window[:, 1:]))
        read = read + (query * key).sum(2, keepdim=True) * written
        if inputs.skip is not None:
            read += inputs.skip[:, None] * value
        out = inputs.qkv.new_zeros(len(inputs.qkv), shape.heads, shape.value_size)
        return out.index_copy_(0, self.live, read.to(out.dtype))
