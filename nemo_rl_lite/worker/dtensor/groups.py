"""This rank's process groups. Ranks count as `Layout` says."""

from dataclasses import dataclass

import numpy as np
import torch.distributed as dist
from torch.distributed import ProcessGroup

from nemo_rl_lite.planning.layout import Layout
from nemo_rl_lite.worker.ops.process import TIMEOUT


@dataclass(frozen=True)
class Groups:
    """All ranks must make them together."""

    tp: ProcessGroup
    cp: ProcessGroup
    fsdp: ProcessGroup
    """The DP and CP ranks, which shard what one TP rank holds."""
    alone: ProcessGroup

    @classmethod
    def create(cls, layout: Layout) -> "Groups":
        ranks = np.arange(layout.world_size).reshape(layout.dp, layout.cp, layout.tp)
        alone = _own_group(ranks.reshape(-1, 1))

        def group(members: np.ndarray) -> ProcessGroup:
            return alone if members.shape[1] == 1 else _own_group(members)

        return cls(
            tp=group(ranks.reshape(-1, layout.tp)),
            cp=group(ranks.swapaxes(1, 2).reshape(-1, layout.cp)),
            fsdp=group(ranks.reshape(-1, layout.tp).T),
            alone=alone,
        )


def _own_group(members: np.ndarray) -> ProcessGroup:
    """`members` has a row for each group. `init_device_mesh` would give them the default time-out."""
    return dist.new_subgroups_by_enumeration(members.tolist(), timeout=TIMEOUT)[0]
