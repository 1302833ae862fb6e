"""A GPU's way of decoding, on CPU."""

from dataclasses import dataclass
from unittest.mock import patch

import torch

from nemo_rl_lite.planning.plan import GRAPH_ROWS, Plan


class BurstPlan(Plan):
    """A plan with a GPU's decode steps per sync, and with batches that are padded to a graph's size."""

    decode_steps_per_sync = 16
    decode_rows = 1024

    def padded_decode_rows(self, rows):
        return next(size for size in GRAPH_ROWS if size >= rows)


class GraphPlan(BurstPlan):
    uses_graphs = True


@dataclass
class GraphUse:
    """How a rank's decode steps ran."""

    captured: int = 0
    replayed: int = 0
    eager: int = 0


def use_fake_graphs(worker):
    """Gives the worker a sampler that captures graphs. As in CUDA, a captured step runs only when it is replayed."""
    from nemo_rl_lite.worker.generation.decode import Decoder
    from nemo_rl_lite.worker.generation.sampler import Sampler

    use = worker.graph_use = GraphUse()
    compute = Decoder.compute
    capturing = []

    class FakeGraph:
        def capture_begin(self, pool, capture_error_mode):
            capturing.append(self)

        def capture_end(self):
            capturing.remove(self)

        def replay(self):
            use.replayed += 1
            compute(self.decoder)

    def capture_or_compute(decoder):
        if capturing:
            use.captured += 1
            capturing[0].decoder = decoder
        else:
            use.eager += 1
            compute(decoder)

    Decoder.compute = capture_or_compute
    torch.cuda.CUDAGraph = FakeGraph
    with patch.object(torch.cuda, "graph_pool_handle"):
        worker.sampler = Sampler(GraphPlan(**vars(worker.plan)), worker.sampler.stage, worker.backend.rope)
