"""The memory of the paged KV cache and of the recurrent states. The scheduler decides who owns which page and slot."""

from itertools import accumulate

import torch
from torch import Tensor

from nemo_rl_lite.models.architecture import Block
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.generation.decode_state import QueryTile
from nemo_rl_lite.worker.ops.recurrence import State


class _MovableMemory:
    """Holds `data` only between `allocate` and `free`, unless the plan has room to keep it.

    It may come back at another address, and a CUDA graph remembers addresses. So kernels get the `anchor`, which never
    moves, and read from `offset` how far from it `data` lies.
    """

    def __init__(self, plan: Plan, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.plan = plan
        self.shape = shape
        self.anchor = torch.zeros(16, dtype=dtype, device=plan.device)
        self.offset = torch.zeros(1, dtype=torch.int64, device=plan.device)
        self.data = self.anchor

    def allocate(self) -> None:
        if self.data is self.anchor:
            self.data = self.anchor.new_empty(self.shape)
        self.offset.fill_((self.data.data_ptr() - self.anchor.data_ptr()) // self.anchor.element_size())

    def free(self) -> None:
        if not self.plan.keeps_cache:
            self.data = self.anchor
            torch.cuda.empty_cache()  # or else training's tensors would break up the block that the cache needs back


class KVCache(_MovableMemory):
    """One stage's keys and values, layer after layer. The layers may differ in shape."""

    def __init__(self, plan: Plan, stage: int) -> None:
        layers = _layers_with(Block.ATTENTION, plan, stage)
        self.layer_shapes = [plan.model.attention_shape(layer, plan.layout.tp) for layer in layers]
        self.starts = list(accumulate((shape.cached_numbers for shape in self.layer_shapes), initial=0))
        """Where each layer starts in `data`, in units of one number for each slot."""
        self.tiles = QueryTile.of_layers(plan)
        super().__init__(plan, (self.starts[-1], plan.kv_cache_tokens), getattr(torch, plan.precision))

    def of_layer(self, layer: int) -> Tensor:
        """Returns a view of [planes, slots, KV heads, head size]."""
        shape = self.layer_shapes[layer]
        numbers = self.data[self.starts[layer] : self.starts[layer + 1]]
        return numbers.view(shape.planes, -1, shape.kv_heads, shape.head_size)


class StateCache(_MovableMemory):
    """One stage's recurrent states, in float32 `data` of [recurrent layers, slots, the numbers of a `State`]."""

    def __init__(self, plan: Plan, stage: int) -> None:
        assert plan.model.recurrent
        self.recurrent = plan.model.recurrent.shard(plan.layout.tp)
        shape = (len(_layers_with(Block.RECURRENT, plan, stage)), plan.state_slots, self.recurrent.state_size)
        super().__init__(plan, shape, torch.float32)

    def read(self, layer: int, slots: Tensor) -> State:
        """Returns a copy."""
        return State(*(part.index_select(0, slots) for part in self.of_layer(layer)))

    def write(self, layer: int, slots: Tensor, state: State) -> None:
        for part, new in zip(self.of_layer(layer), state, strict=True):
            part.index_copy_(0, slots, new.float())

    def start_from(self, slot: int, source: int | None) -> None:
        """Gives a slot the state of another in all layers, or that of no tokens."""
        if source is None:
            self.data[:, slot].zero_()
        else:
            self.data[:, slot].copy_(self.data[:, source])

    def of_layer(self, layer: int) -> State:
        """Returns views of all slots."""
        shape = self.recurrent
        heads, conv = self.data[layer].tensor_split([shape.key_size * shape.values], 1)
        return State(
            heads.unflatten(1, (shape.heads, shape.key_size, shape.value_size)),
            conv.unflatten(1, (shape.conv_width - 1, shape.conv_channels)),
        )


def _layers_with(block: Block, plan: Plan, stage: int) -> list[int]:
    return plan.model.layers_with(block, plan.layout.stages(plan.model.layers)[stage])
