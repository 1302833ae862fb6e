"""Recurrent layers over packed segments: a short causal convolution, and then a scan.

Segments without a parent run first. Completions then start from their prompt's last state and its last inputs to the
convolution, and the gradient flows back through both. Padding is left out, so it moves no state.
"""

from dataclasses import replace
from math import gcd
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_rl_lite.models.architecture import Recurrent
from nemo_rl_lite.planning.packing import Scans, runs
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.batch import starts_of
from nemo_rl_lite.worker.ops.attention_context import RecurrentInputs
from nemo_rl_lite.worker.ops.collectives import all_to_all, local_shard
from nemo_rl_lite.worker.ops.device import to_device
from nemo_rl_lite.worker.ops.scan import ChunkedScan, Scan, split_qkv


class State(NamedTuple):
    """What some sequences keep for one layer."""

    heads: Tensor
    """[sequences, heads, key size, value size] in float32."""
    conv: Tensor
    """[sequences, convolution's width - 1, channels]: the last inputs."""


class Recurrence:
    """Runs any recurrent layer of a rank over the segments of one microbatch."""

    def __init__(self, scans: Scans, shape: Recurrent, plan: Plan, trains: bool = True) -> None:
        self.shape = shape
        has_parent = scans.parents >= 0
        self._roots = _Pass(scans, ~has_parent, shape, plan, trains)
        self._completions = None
        if has_parent.any():
            self._completions = _Pass(scans, has_parent, shape, plan, trains)
            place_among_roots = np.cumsum(~has_parent) - 1
            self._parents = to_device(place_among_roots[scans.parents[has_parent]], plan.device)

    def outputs(self, inputs: RecurrentInputs) -> Tensor:
        """Returns [tokens, heads, value size], with zeros for padding."""
        out = self._zeros(inputs)
        state = self._roots.run(inputs, None, out, needs_state=self._completions is not None)
        if self._completions:
            assert state
            of_parents = State(*(part.index_select(0, self._parents) for part in state))
            self._completions.run(inputs, of_parents, out, needs_state=False)
        return out

    def continued(self, inputs: RecurrentInputs, initial: State | None) -> tuple[Tensor, State]:
        """For segments without parents: starts from these states or from zeros, and also returns the last ones."""
        assert not self._completions
        out = self._zeros(inputs)
        state = self._roots.run(inputs, initial, out, needs_state=True)
        assert state
        return out, state

    def _zeros(self, inputs: RecurrentInputs) -> Tensor:
        return inputs.qkv.new_zeros(len(inputs.qkv), self.shape.heads, self.shape.value_size)


class _Pass:
    """Segments that do not depend on each other.

    The convolution runs over them as one sequence of rows, in which each is led by the inputs that came before it.
    """

    def __init__(self, scans: Scans, is_chosen: np.ndarray, shape: Recurrent, plan: Plan, trains: bool) -> None:
        self.shape = shape
        lengths = scans.lengths[is_chosen]
        history = np.full(len(lengths), shape.conv_width - 1)
        starts = starts_of(history + lengths)
        tokens = scans.tokens[is_chosen.repeat(scans.lengths)]
        token_rows = runs(starts + history, lengths)
        sources = np.zeros((history + lengths).sum(), np.int64)
        sources[token_rows] = tokens
        self._segments = len(lengths)
        self._tokens = to_device(tokens, plan.device)
        self._sources = to_device(sources, plan.device)
        self._token_rows = to_device(token_rows, plan.device)
        self._history_rows = to_device(runs(starts, history), plan.device)
        self._last_rows = to_device(runs(starts + lengths, history), plan.device)
        self._scan: Scan
        if plan.uses_fla:
            from nemo_rl_lite.worker.ops.fla_scan import FlaScan

            self._scan = FlaScan(lengths, shape, plan.device, trains)
        else:
            self._scan = ChunkedScan(lengths, shape, plan.device)

    def run(self, inputs: RecurrentInputs, initial: State | None, out: Tensor, needs_state: bool) -> State | None:
        """Writes its tokens' rows of `out`."""
        rows = inputs.qkv.index_select(0, self._sources)
        if initial:
            rows.index_copy_(0, self._history_rows, initial.conv.flatten(0, 1).to(rows.dtype))
        else:
            rows.index_fill_(0, self._history_rows, 0)
        qkv = self._scan.convolve(rows, inputs.conv_weight, inputs.conv_bias).index_select(0, self._token_rows)
        query, key, value = split_qkv(qkv, self.shape)
        log_decay = inputs.log_decay.index_select(0, self._tokens)
        beta = inputs.beta.index_select(0, self._tokens)
        read, last = self._scan.scan(
            query, key, value, log_decay, beta, initial.heads if initial else None, needs_state
        )
        if inputs.skip is not None:
            read = read.addcmul(value, inputs.skip[:, None])
        out.index_copy_(0, self._tokens, read.to(out.dtype))
        if last is None:
            return None
        last_rows = rows.index_select(0, self._last_rows)
        return State(last, last_rows.view(self._segments, self.shape.conv_width - 1, self.shape.conv_channels))


class CpRecurrence:
    """Context parallelism: for the scan, a rank trades its share of the tokens for a share of the heads.

    Where the ranks cannot share out the key heads, several get a copy of one.
    """

    def __init__(self, scans: Scans, shape: Recurrent, plan: Plan, group: ProcessGroup) -> None:
        self.group = group
        cp = group.size()
        copies = cp // gcd(cp, shape.key_heads)
        queries = np.arange(shape.keys).reshape(shape.key_heads, -1).repeat(copies, 0).reshape(cp, -1)
        values = np.arange(shape.values).reshape(cp, -1)
        channels = np.concatenate([queries, shape.keys + queries, 2 * shape.keys + values], 1)
        self._channels = to_device(channels.ravel(), plan.device)
        """Rank after rank, the convolution's channels that it needs."""
        local_shape = replace(shape, heads=shape.heads // cp, key_heads=shape.key_heads * copies // cp)
        self._local = Recurrence(scans, local_shape, plan)

    def outputs(self, inputs: RecurrentInputs) -> Tensor:
        group = self.group
        channels = local_shard(self._channels, group)
        log_decay, beta = self._to_heads(torch.stack([inputs.log_decay, inputs.beta], 2)).unbind(2)
        local_inputs = replace(
            inputs,
            qkv=self._to_heads(inputs.qkv.index_select(1, self._channels)),
            log_decay=log_decay,
            beta=beta,
            conv_weight=inputs.conv_weight.index_select(0, channels),
            conv_bias=None if inputs.conv_bias is None else inputs.conv_bias.index_select(0, channels),
            skip=None if inputs.skip is None else local_shard(inputs.skip, group),
        )
        by_rank = all_to_all(self._local.outputs(local_inputs), group)
        return by_rank.unflatten(0, (group.size(), -1)).transpose(0, 1).flatten(1, 2)

    def _to_heads(self, tensor: Tensor) -> Tensor:
        """From this rank's tokens and all of the second dimension, gives all tokens and this rank's share of that."""
        by_rank = tensor.unflatten(1, (self.group.size(), -1)).transpose(0, 1)
        return all_to_all(by_rank, self.group).flatten(0, 1)
