"""Measures a model's parameters, and what one forward pass saves and waits for."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl_lite.models.hf_modules import compat, tp_plan
from nemo_rl_lite.models.hf_modules.language_model import AttentionCall, LanguageModel
from nemo_rl_lite.models.hf_modules.skeleton import main_names, stored_tensors
from nemo_rl_lite.models.hf_modules.stand_ins import StandIns
from nemo_rl_lite.models.traced import Footprint, SplitParameters

TOKENS = 31
"""Hardly any weight has a side that is a multiple of this, so the tensors that do are activations."""
EXPERT_TENSORS = 4
"""An expert saves its gate, its up projection, the activation and their product."""


class MeasuredPass(TorchDispatchMode):
    """One forward pass with gradients, on stand-in weights."""

    def __init__(self, model: LanguageModel, stand_ins: StandIns, takes_spans: bool) -> None:
        super().__init__()
        self.waits_for_host = False
        saved: list[Tensor] = []
        tokens = torch.ones(1, TOKENS, dtype=torch.int64)
        positions = torch.arange(TOKENS)[None]

        def attend(call: AttentionCall) -> Tensor:
            output = call.query.clone()
            saved.extend(tensor.contiguous() for tensor in (call.query, call.key, call.value, output))
            return output

        def run() -> Tensor:
            return model(tokens, positions, attend) if takes_spans else model(tokens)

        stand_ins.product_inputs = saved
        with stand_ins, torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x), self:
            self.hidden_size = run().shape[-1]
        stand_ins.product_inputs = None
        activations = [tensor for tensor in saved if any(side and side % TOKENS == 0 for side in tensor.shape)]
        storages = {tensor.untyped_storage().data_ptr(): tensor for tensor in activations}
        saved.clear()  # the graph holds this list, in a cycle that the collector cannot see
        self.saved_whole = 0
        self.saved_inner = 0
        self.saved_scores = 0
        for tensor in storages.values():
            size = tensor.untyped_storage().nbytes() // TOKENS
            if tensor.shape[-2:] == (TOKENS, TOKENS):
                self.saved_scores += size // TOKENS
            elif size == self.hidden_size * tensor.element_size():
                self.saved_whole += size
            else:
                self.saved_inner += size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads_values = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        if func is torch.ops.aten.index.Tensor:  # only an index of booleans decides the shape
            reads_values = any(index is not None and index.dtype == torch.bool for index in args[1])
        self.waits_for_host |= reads_values or func is torch.ops.aten.lift_fresh.default
        return func(*args, **kwargs or {})


def footprint_of(
    model: Any,
    measured: MeasuredPass,
    loaded: Collection[str],
    layers: tuple[str, ...],
    adapted: Iterable[str],
    styles: Mapping[str, str],
) -> Footprint:
    tensors = stored_tensors(model)
    splits = tp_plan.splits_of(model, styles)
    names = [name for name in set(main_names(model).values()) if name in loaded]
    names = [name for name in names if isinstance(tensors[name], nn.Parameter)]

    def count(among: Iterable[str]) -> SplitParameters:
        sizes = {name: tensors[name].numel() for name in among}
        split = sum(size for name, size in sizes.items() if name in splits)
        return SplitParameters(sum(sizes.values()) - split, split)

    by_layer = [[name for name in names if name.startswith(f"{layer}.")] for layer in layers]
    in_layers = count(name for layer in by_layer for name in layer)
    active = in_layers.on_one_rank(1)
    saved_inner = measured.saved_inner
    for experts in filter(compat.uses_experts_interface, model.modules()):
        top_k = vars(experts).get("top_k", 0)
        size = sum(parameter.numel() for parameter in experts.parameters())
        active -= size - size * top_k // len(experts.down_proj) if top_k else 0
        units = EXPERT_TENSORS * experts.down_proj[0].numel() // measured.hidden_size + 2 * measured.hidden_size
        saved_inner += top_k * units * experts.down_proj.element_size()
    return Footprint(
        parameters=count(names),
        in_layers=in_layers,
        largest_layer=max(map(count, by_layer), key=lambda counts: counts.on_one_rank(1)),
        adapters_per_rank=sum(sum(tensors[f"{name}.weight"].shape) for name in adapted),
        active_parameters=active,
        saved_whole=measured.saved_whole,
        saved_inner=saved_inner,
        saved_scores=measured.saved_scores,
        tp_splits_inner=tp_plan.GATHERED_COLUMNS not in styles.values(),
    )
