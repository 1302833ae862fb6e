"""The `answer` column, in the forms in which datasets hold it."""

from typing import Any

_KEYS = ("ground_truth", "target", "answer", "text", "value")


def accepted_answers(reference: Any) -> list[Any]:
    """Any one of these is right. A list of strings holds alternatives, and an empty answer gives none."""
    if isinstance(reference, dict) and (key := next((key for key in _KEYS if key in reference), None)):
        return accepted_answers(reference[key])
    if hasattr(reference, "tolist"):  # NumPy's scalars and arrays
        return accepted_answers(reference.tolist())
    if isinstance(reference, list | tuple) and (len(reference) < 2 or all(isinstance(one, str) for one in reference)):
        return [answer for one in reference for answer in accepted_answers(one)]
    is_empty = reference is None or reference != reference or not str(reference).strip()  # NaN differs from itself
    return [] if is_empty else [reference]
