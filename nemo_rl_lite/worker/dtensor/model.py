"""One TP rank's part of a model, built from transformers' modules. The trainer has one, and the sampler another."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers.pytorch_utils import Conv1D

from nemo_rl_lite.models.hf_modules import compat, tp_plan
from nemo_rl_lite.models.hf_modules.language_model import AttentionCall, LanguageModel
from nemo_rl_lite.models.hf_modules.skeleton import (
    LINEAR_CLASSES,
    ModelSource,
    build_skeleton,
    main_names,
    set_tensor,
    stored_tensors,
)
from nemo_rl_lite.models.hf_writer import adapter_name
from nemo_rl_lite.models.score_head import SAVED_SCORE_WEIGHT, SCORE_WEIGHT
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.dtensor.projection import Projection
from nemo_rl_lite.worker.dtensor.shards import ParameterShard
from nemo_rl_lite.worker.dtensor.tensor_parallel import TensorParallel
from nemo_rl_lite.worker.ops.attention_context import AttentionContext
from nemo_rl_lite.worker.ops.head import OutputLayer


@dataclass(frozen=True)
class _Layer:
    """The `AttentionLayer` that a context sees."""

    index: int
    window: int | None
    sinks: Tensor | None
    is_mla: bool = False


def skeleton_for(plan: Plan, source: ModelSource) -> nn.Module:
    assert plan.traced
    return build_skeleton(source, getattr(torch, plan.precision), plan.traced.own_attention)


class RankModel:
    """Takes a skeleton over. Its parameters stay on the meta device, with their whole shapes, until `set` is called."""

    def __init__(self, plan: Plan, skeleton: nn.Module, tp_group: ProcessGroup) -> None:
        assert plan.traced
        self.plan = plan
        self.traced = plan.traced
        self.skeleton = skeleton
        self.root = LanguageModel(skeleton)
        self.tp = TensorParallel(tp_group)
        self.shards: dict[str, ParameterShard] = {}
        """By each parameter's main name."""
        self.buffers: list[str] = []
        """The main names of those that the files hold."""
        self.all_names: dict[str, list[str]] = defaultdict(list)
        self.summed_over_tp: set[str] = set()
        """Parameters that every TP rank holds, and for which each computes a part of the gradient."""
        self._adapted: list[Projection] = []

        styles = self.traced.tp_styles if plan.layout.tp > 1 else tp_plan.vocabulary_styles(skeleton)
        self._list_tensors(tp_plan.splits_of(skeleton, styles))
        for name, module in skeleton.named_modules():
            if isinstance(module, nn.Embedding):
                module.padding_idx = None  # that token gets its true gradient, as on Megatron
            if type(module) in LINEAR_CLASSES and module is not self.root.head:
                projection = Projection(module, self.tp, styles.get(name, ""))
                module.forward = projection
                if plan.uses_lora and name in self.traced.adapted:
                    self._add_adapter(name, projection)
            if styles.get(name) == tp_plan.SUMMED_GRADIENT:
                self.summed_over_tp.update(key for key, _ in module.named_parameters(prefix=name))
        if plan.layout.tp > 1:
            self.tp.install(skeleton, styles)
        if plan.layout.sp:
            self.summed_over_tp |= self.tp.install_sequence_parallel(skeleton, self.traced.decoder_layers, styles)
        is_grouped = self.traced.groups_experts and plan.kernels.grouped_gemm
        compat.set_experts(skeleton, "grouped_mm" if is_grouped else "eager")

    def set(self, name: str, tensor: Tensor) -> None:
        """Puts a parameter or a buffer in each of its places."""
        for place in self.all_names[name]:
            set_tensor(self.skeleton, place, tensor)

    def is_adapter(self, name: str) -> bool:
        return self.shards[name].stored_name != name

    def output_layer(self) -> OutputLayer:
        head = self.root.head
        return OutputLayer(head.weight, head.bias, self.traced.logit_scale, self.traced.logit_soft_cap)

    def run_packed(self, tokens: Tensor, context: AttentionContext) -> Tensor:
        """Returns the hidden states of a flat run of tokens, as [tokens, hidden size]."""
        plan = self.plan
        dtype = getattr(torch, plan.precision)

        def attend(call: AttentionCall) -> Tensor:
            traced = self.traced.attention[call.index]
            expected = self.traced.attention_shape(call.index, plan.layout.tp)
            assert call.key.shape[1:] == (expected.kv_heads, expected.head_size), "The probe saw other keys."
            query, key, value = (tensor.to(dtype).contiguous() for tensor in (call.query, call.key, call.value))
            context_scale = self.traced.attention[0].scale  # a context has one for all layers
            if traced.scale != context_scale:
                query = query * (traced.scale / context_scale)
            layer = _Layer(call.index, traced.window, call.options.get("s_aux"))
            return context.attend(layer, query, key, value).to(call.value.dtype)

        # Padding runs past the longest sequence, where a model may have no position, or change its RoPE.
        positions = context.positions.clamp(max=plan.max_length - 1)
        return self.root(tokens[None], positions[None], attend)[0]

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        scales = [projection.adapter_scale for projection in self._adapted]
        try:
            for projection in self._adapted:
                projection.adapter_scale = 0.0
            yield
        finally:
            for projection, scale in zip(self._adapted, scales, strict=True):
                projection.adapter_scale = scale

    def _list_tensors(self, splits: dict[str, tp_plan.Split]) -> None:
        tensors = stored_tensors(self.skeleton)
        for name, main in main_names(self.skeleton).items():
            if name not in self.traced.loaded:
                set_tensor(self.skeleton, name, None)
                continue
            self.all_names[main].append(name)
            if name == main and isinstance(tensors[name], nn.Parameter):
                is_among_adapters = name == SCORE_WEIGHT and self.plan.uses_lora  # it is trained whole, as in peft
                stored_name = SAVED_SCORE_WEIGHT if is_among_adapters else name
                self._add_shard(name, stored_name, tuple(tensors[name].shape), splits.get(name))
            elif name == main:
                self.buffers.append(name)

    def _add_shard(self, name: str, stored_name: str, shape: tuple[int, ...], split: tp_plan.Split | None) -> None:
        self.shards[name] = ParameterShard.of(stored_name, shape, split, self.plan.layout, self.tp.group)

    def _add_adapter(self, name: str, projection: Projection) -> None:
        """The matrix that meets the layer's split side is split like it. The other's gradient is summed."""
        lora = self.plan.settings.policy.lora
        projection.adapter_scale = lora.alpha / lora.dim
        self._adapted.append(projection)
        weight = projection.module.weight
        outputs, inputs = weight.T.shape if isinstance(projection.module, Conv1D) else weight.shape
        base = self.shards.get(f"{name}.weight")
        for side, shape, dim in (("A", (lora.dim, inputs), 1), ("B", (outputs, lora.dim), 0)):
            adapter = f"{name}.lora_{side}"
            split = tp_plan.Split(dim) if base and base.is_split and base.dim == dim else None
            self._add_shard(adapter, adapter_name(f"{name}.weight", side), shape, split)
            self.all_names[adapter].append(adapter)
            if base and base.is_split and not split:
                self.summed_over_tp.add(adapter)
