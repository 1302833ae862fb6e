"""Values as strict JSON can hold them."""

import math
from collections.abc import Mapping
from typing import Any


def plain(value: Any) -> Any:
    """Returns the value with None for non-finite numbers, lists for arrays, and text for keys and unknown types."""
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and numbers
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)
