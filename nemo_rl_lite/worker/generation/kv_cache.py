"""The memory of the paged KV cache. The scheduler decides who owns which page."""

import torch

from nemo_rl_lite.planning.plan import Plan


class KVCache:
    """One stage's keys and values, in `data` of [layers, planes, slots, KV heads, head size].

    The planes are keys and values, or MLA's one latent vector. The cache holds memory only between `allocate` and
    `free`, unless the plan has room to keep it. It may come back at another address, and a CUDA graph remembers
    addresses. So kernels get the `anchor`, which never moves, and read from `offset` how far from it `data` lies.
    """

    def __init__(self, plan: Plan, stage: int) -> None:
        self.plan = plan
        layers = len(plan.layout.stages(plan.model.layers)[stage])
        planes, kv_heads, head_size = plan.model.cache_shape(plan.layout.tp)
        self.shape = (layers, planes, plan.kv_cache_tokens, kv_heads, head_size)
        self.anchor = torch.zeros(16, dtype=getattr(torch, plan.precision), device=plan.device)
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
