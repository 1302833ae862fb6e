"""The gradient's norm on CPU."""

from collections.abc import Iterable

from torch import Tensor

CHUNK = 2**18


def sum_of_squares(tensors: Iterable[Tensor]) -> float:
    """torch.norm adds float32 squares in order, which on an embedding's millions loses the third digit."""
    return sum(chunk.dot(chunk).item() for tensor in tensors for chunk in tensor.flatten().split(CHUNK))
