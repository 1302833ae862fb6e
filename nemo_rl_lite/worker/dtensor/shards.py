"""Which part of each whole tensor a TP rank holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_rl_lite.models.hf_modules.tp_plan import Split
from nemo_rl_lite.planning.layout import Layout

type Offset = tuple[int, ...]


@dataclass(frozen=True)
class ParameterShard:
    """A TP rank's part of a parameter."""

    stored_name: str
    """In checkpoints."""
    whole_shape: tuple[int, ...]
    shape: tuple[int, ...]
    dim: int
    stretches: tuple[tuple[int, int, int], ...]
    """Along `dim`: where each starts in the whole tensor and in this part, and its length. The rest is padding."""
    is_split: bool

    @classmethod
    def of(
        cls, stored_name: str, whole: tuple[int, ...], split: Split | None, layout: Layout, tp: ProcessGroup
    ) -> "ParameterShard":
        if split is None:
            return cls(stored_name, whole, whole, 0, ((0, 0, whole[0]),), is_split=False)
        part = whole[split.dim] // split.parts
        length = (layout.padded_vocab_size(part) if split.is_vocabulary else part) // layout.tp
        start = tp.rank() * length
        real = max(0, min(length, part - start))
        stretches = tuple((index * part + start, index * length, real) for index in range(split.parts) if real)
        shape = (*whole[: split.dim], split.parts * length, *whole[split.dim + 1 :])
        return cls(stored_name, whole, shape, split.dim, stretches, is_split=layout.tp > 1)

    def cut_from(self, whole: Any, dtype: torch.dtype, device: str) -> Tensor:
        """`whole` is a tensor, or a file's lazy slice of one."""
        part = torch.zeros(self.shape, dtype=dtype, device=device)
        for whole_start, start, length in self.stretches:
            index = (*[slice(None)] * self.dim, slice(whole_start, whole_start + length))
            part.narrow(self.dim, start, length).copy_(whole[index])
        return part

    def pieces(self, rows: Tensor, first_row: int = 0) -> Iterator[tuple[Offset, Tensor]]:
        """Yields views of some rows of this part, without padding, each with its offset in the whole tensor."""
        offset = [first_row] + [0] * (rows.ndim - 1)
        held_start = offset[self.dim]
        for whole_start, start, length in self.stretches:
            low = max(start, held_start)
            high = min(start + length, held_start + rows.shape[self.dim])
            if low < high and len(rows):
                offset[self.dim] = whole_start + low - start
                yield tuple(offset), rows.narrow(self.dim, low - held_start, high - low)
