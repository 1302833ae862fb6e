"""TP and SP on a model's own modules, by the model's own plan.

Parameters are plain tensors of this rank's part, so no operation pays for DTensor's dispatch, and a CUDA graph can hold
a pass. transformers' own version also sums a norm's gradient again in every microbatch.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from nemo_rl_lite.models.hf_modules import tp_plan
from nemo_rl_lite.worker.ops.collectives import all_gather, all_reduce

type Operation = Callable[[Tensor], Tensor]


class TensorParallel:
    """The collectives that carry activations into the split regions of a model, and out of them."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self.keeps_activations_whole = False
        """If set, each linear layer gathers or splits on its own. That is slow, and right whatever lies between."""

    def enter(self, whole: Tensor) -> Tensor:
        """Each rank uses the tensor for its own part, so their gradients are summed."""
        return self._apply(whole, torch.Tensor.detach, self._summed) if whole.requires_grad else whole

    def sum(self, partial_sum: Tensor) -> Tensor:
        if not partial_sum.requires_grad:
            return all_reduce(partial_sum.contiguous(), self.group)
        return self._apply(partial_sum, self._summed, torch.Tensor.detach)

    def gather(self, part: Tensor, dim: int) -> Tensor:
        return self._apply(part, partial(self._gathered, dim), partial(self._own_part, dim))

    def split(self, whole: Tensor, dim: int) -> Tensor:
        return self._apply(whole, partial(self._own_part, dim), partial(self._gathered, dim))

    def install(self, model: Any, styles: Mapping[str, str]) -> None:
        """Sets up the modules that are not linear layers. `Projection` does those."""
        for name, style in styles.items():
            module = model.get_submodule(name)
            if style == tp_plan.VOCABULARY and isinstance(module, nn.Embedding):
                module.forward = partial(self._embed, module, module.forward)  # type: ignore[method-assign]
            elif style == tp_plan.EXPERTS:
                module.forward = partial(self._run_experts, module.forward)
            elif style == tp_plan.SHARED_ROPE_KEY:
                rope_size = model.config.get_text_config().qk_rope_head_dim
                module.register_forward_hook(partial(self._share_rope_key, rope_size))

    def install_sequence_parallel(self, model: Any, layers: tuple[str, ...], styles: Iterable[str]) -> set[str]:
        """Splits the tokens from the first layer to the last, except within blocks such as attention and the MLP.

        Returns the parameters that then see only this rank's tokens. SP is only there to save activations, so it is off
        where there is no gradient.
        """
        outside_blocks: set[str] = set()
        for layer in layers:
            module = model.get_submodule(layer)
            outside_blocks.update(name for name, _ in module.named_parameters(prefix=layer))
            for child_name, child in module.named_children():
                prefix = f"{layer}.{child_name}"
                if any(f"{name}.".startswith(f"{prefix}.") for name in styles):
                    self._change_tokens(child, before=self.gather, after=self.split)
                    outside_blocks.difference_update(name for name, _ in child.named_parameters(prefix=prefix))
        self._change_tokens(model.get_submodule(layers[0]), before=self.split)
        self._change_tokens(model.get_submodule(layers[-1]), after=self.gather)
        return outside_blocks

    def _change_tokens(
        self,
        module: nn.Module,
        before: Callable[[Tensor, int], Tensor] | None = None,
        after: Callable[[Tensor, int], Tensor] | None = None,
    ) -> None:
        def changed(change: Callable[[Tensor, int], Tensor] | None, hidden: Tensor) -> Tensor:
            is_on = torch.is_grad_enabled() and not self.keeps_activations_whole
            return change(hidden, -2) if change and is_on else hidden

        def change_input(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
            if args:
                return (changed(before, args[0]), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": changed(before, kwargs["hidden_states"])}

        def change_output(_: nn.Module, __: object, output: Any) -> Any:
            return (changed(after, output[0]), *output[1:]) if isinstance(output, tuple) else changed(after, output)

        module.register_forward_pre_hook(change_input, with_kwargs=True)
        module.register_forward_hook(change_output)

    def _embed(self, embedding: nn.Embedding, look_up: Operation, tokens: Tensor) -> Tensor:
        rows = len(embedding.weight)
        local = tokens - self.group.rank() * rows
        is_here = (local >= 0) & (local < rows)
        return self.sum(look_up(local * is_here) * is_here[..., None])

    def _run_experts(self, run: Callable[..., Tensor], hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return self.sum(run(self.enter(hidden), chosen, self.enter(weights)))

    def _share_rope_key(self, size: int, _: nn.Module, __: object, output: Tensor) -> Tensor:
        if self.keeps_activations_whole:
            return output
        return torch.cat([output[..., :-size], self.enter(output[..., -size:])], -1)

    def _apply(self, tensor: Tensor, forward: Operation, backward: Operation) -> Tensor:
        return tensor if self.group.size() == 1 else _Collective.apply(tensor, forward, backward)

    def _summed(self, tensor: Tensor) -> Tensor:
        return all_reduce(tensor.clone(memory_format=torch.contiguous_format), self.group)

    def _gathered(self, dim: int, part: Tensor) -> Tensor:
        return all_gather(part, self.group, dim % part.ndim)

    def _own_part(self, dim: int, whole: Tensor) -> Tensor:
        return whole.chunk(self.group.size(), dim)[self.group.rank()].clone(memory_format=torch.contiguous_format)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Operation, backward: Operation) -> Tensor:
        ctx.operation = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.operation(gradient), None, None
