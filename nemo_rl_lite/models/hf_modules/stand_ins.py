"""Random weights that take no memory and almost no time, so that a model of any size can run before it is loaded.

Small tensors are real. A large matrix is one number, and a product with it only repeats and negates its inputs.
Activations keep their real shapes, and all the rest is the model's own code.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.integrations.moe import ExpertsInterface

from nemo_rl_lite.models.hf_modules import compat
from nemo_rl_lite.models.hf_modules.skeleton import main_names, set_tensor, stored_tensors

NARROW = 512
SMALL = 2**22
"""A matrix is real if it is narrow and small. A router must be, or its scores would all be equal."""
VARIANTS = 7
"""Matrices of one shape share this many sets of values."""
PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm)
STAND_IN_EXPERTS = "stand_in"


class StandIns(TorchFunctionMode):
    """Gives a skeleton its weights. The model must then run within this mode, which also notes what it uses."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.used: set[str] = set()
        self.used_with_gradient: set[str] = set()
        self.product_inputs: list[Tensor] | None = None
        """If a list, it gets the inputs that the real products would save for the backward pass."""
        self.shifted_range: int | None = None
        """If set, each `arange` of this length starts far from 0."""
        self._names: dict[int, str] = {}
        self._variants: dict[int, int] = {}
        self._normal = cache(_normal)
        main = main_names(model)
        made: dict[str, Tensor] = {}
        for index, (name, tensor) in enumerate(stored_tensors(model).items()):
            if main[name] not in made:
                made[main[name]] = self._stand_in(name, tensor, index % VARIANTS) if tensor.is_meta else tensor
            set_tensor(model, name, made[main[name]])
            self._names[id(made[main[name]])] = main[name]
        self._parameters = list(model.parameters())
        self._versions = [compat.version_of(tensor) for tensor in self._parameters]
        compat.set_experts(model, STAND_IN_EXPERTS)

    def have_changed(self) -> bool:
        return self._versions != [compat.version_of(tensor) for tensor in self._parameters]

    def _stand_in(self, name: str, tensor: Tensor, variant: int) -> Tensor:
        if name.endswith("dt_bias"):  # Mamba's time steps are small, and some of its paths clamp them
            values = 4 * self._normal(tensor.shape, 1, variant, tensor.dtype) - 8
        elif name.endswith("bias"):
            values = 0.02 * self._normal(tensor.shape, 1, variant, tensor.dtype)
        elif tensor.ndim < 2:  # these are mostly norms' weights, and larger ones would make a deep model chaotic
            values = 0.4 + 0.1 * self._normal(tensor.shape, 1, variant, tensor.dtype)
        elif min(tensor.shape[-2:]) <= NARROW and tensor.numel() <= SMALL:
            values = self._normal(tensor.shape, tensor.shape[-1], variant, tensor.dtype)
        else:
            values = torch.full((), 1 / tensor.shape[-1], dtype=tensor.dtype).expand(tensor.shape)
            self._variants[values.data_ptr()] = variant
        return nn.Parameter(values) if isinstance(tensor, nn.Parameter) else values

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.__name__ != "__get__":  # a tensor whose dtype is asked for is not used yet
            self._note_use([*args, *kwargs.values()])
        if func is F.linear and self._is_one_number(args[1]):
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            output = self._product(args[0], args[1].T)
            return output if bias is None else output + bias
        if func is torch.addmm and self._is_one_number(args[2]):
            return args[0] + self._product(args[1], args[2])
        if func in PRODUCTS and self._is_one_number(args[1]):
            return self._product(args[0], args[1])
        if func is F.embedding and self._is_one_number(args[1]):
            frequencies = self._normal(args[1].shape[1:], 1, self._variants[args[1].data_ptr()], torch.float32)
            return ((args[0][..., None] + 1) * frequencies).sin().to(args[1].dtype)
        result = func(*args, **kwargs)
        if func is torch.arange and len(result) == self.shifted_range:
            return result + 2**20
        return result

    def _note_use(self, arguments: list[Any]) -> None:
        for argument in arguments:
            if isinstance(argument, list | tuple):
                self._note_use(list(argument))
            elif id(argument) in self._names:
                self.used.add(self._names[id(argument)])
                if torch.is_grad_enabled():
                    self.used_with_gradient.add(self._names[id(argument)])

    def _is_one_number(self, tensor: Tensor) -> bool:
        return tensor.data_ptr() in self._variants

    def _product(self, inputs: Tensor, matrix: Tensor) -> Tensor:
        if self.product_inputs is not None:
            self.product_inputs.append(inputs)
        if inputs.shape[-1] != matrix.shape[-2] or inputs.dtype != matrix.dtype:
            raise RuntimeError(f"{inputs.dtype} of {inputs.shape} cannot multiply {matrix.dtype} of {matrix.shape}")
        variant = self._variants[matrix.data_ptr()]
        width, outputs = matrix.shape[-2:]
        repeated = inputs.tile(-(-(variant + outputs) // width))[..., variant : variant + outputs]
        return repeated * self._normal((outputs,), 1, variant, inputs.dtype).sign()


def _normal(shape: tuple[int, ...], fan_in: int, variant: int, dtype: torch.dtype) -> Tensor:
    return (torch.randn(shape, generator=torch.Generator().manual_seed(variant)) * fan_in**-0.5).to(dtype)


def _stand_in_experts(experts: nn.Module, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Experts behind this interface see one token at a time, so a probe learns nothing from running hundreds."""
    vars(experts)["top_k"] = chosen.shape[-1]
    return (hidden.roll(1, -1) * weights.mean(-1, keepdim=True)).to(hidden.dtype)


ExpertsInterface.register(STAND_IN_EXPERTS, _stand_in_experts)
