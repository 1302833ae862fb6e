import re

import torch.distributed as dist


def test_nccl_s_group_has_what_the_bridge_calls():
    """Without a GPU it cannot be built. Gloo's, which the other tests run, has its collective from the same class."""
    nccl = dist.ProcessGroupNCCL
    assert re.search(r"store: \S+, rank: \S+, size: \S+, timeout: datetime.timedelta", nccl.__init__.__doc__)
    assert callable(nccl.abort)
    assert nccl.alltoall_base.__doc__ == dist.ProcessGroupGloo.alltoall_base.__doc__
