"""The `answer` column, in the forms in which datasets hold it."""

from typing import Any

_KEYS = ("ground_truth", "target", "answer", "text", "value")


def accepted_answers(reference: Any) -> list[Any]:
    """Returns the answers that count as right. A list of strings holds alternatives, and an empty answer gives none."""
    if isinstance(reference, dict):
        for key in _KEYS:
            if key in reference:
                return accepted_answers(reference[key])
    if hasattr(reference, "tolist"):  # NumPy's scalars and arrays
        return accepted_answers(reference.tolist())
    if isinstance(reference, list | tuple) and (len(reference) < 2 or all(isinstance(item, str) for item in reference)):
        return [answer for item in reference for answer in accepted_answers(item)]
    is_empty = reference is None or reference != reference or not str(reference).strip()  # NaN differs from itself
    return [] if is_empty else [reference]
