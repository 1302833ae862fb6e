"""Gives every key of a NeMo-RL config its fate, and has the translators write the rest of the recipe."""

from difflib import get_close_matches
from typing import Any

from nemo_rl_lite.config.nemo_rl_keys import ALGORITHM_SECTIONS, SCORER_SECTIONS, Entry, Fate, entry_by_key, entry_of
from nemo_rl_lite.config.settings import is_under, leaves
from nemo_rl_lite.conversion import algorithm, data, optimizer, policy, rewards, run, sampling
from nemo_rl_lite.conversion.draft import Draft
from nemo_rl_lite.conversion.nemo_config import NemoConfig, Unresolved
from nemo_rl_lite.errors import UserError

TRANSLATORS = (run, policy, optimizer, sampling, algorithm, data, rewards)
OTHER_KINDS_OF_RUN = ("ppo", "env.should_use_nemo_gym", "teachers", "on_policy_distillation", "policy.is_vlm")
"""With one of these, nothing else is worth saying."""
_SETTINGS = tuple(leaves())


def convert(config: NemoConfig) -> Draft:
    draft = Draft(config)
    for key, value in config.items():
        entry = entry_of(key)
        if entry and entry.refuses(value) and any(is_under(key, kind) for kind in OTHER_KINDS_OF_RUN):
            draft.refuse(key, entry.note)
    draft.raise_if_refused()
    if len(config.algorithms) != 1:
        found = " and ".join(config.algorithms) or "none"
        raise UserError(f"{config.file} needs one of the sections {', '.join(ALGORITHM_SECTIONS)}, and has {found}.")

    draft.set("algorithm", draft.algorithm)
    own = {key: value for key, value in config.items() if is_only_ours(key) and not isinstance(value, Unresolved)}
    for key, value in config.items():
        if key not in own:
            _meet_fate(draft, key, value)
    if any(isinstance(value, Unresolved) and key not in draft.not_needed for key, value in config.items()):
        draft.raise_if_refused()
    for translator in TRANSLATORS:
        translator.translate(draft)
    draft.raise_if_refused()
    draft.settings |= own
    return draft


def is_only_ours(key: str) -> bool:
    """Such a key is taken as it is, and wins over what a translator makes of others."""
    entry = entry_of(key)
    is_theirs = entry is not None and (key in entry_by_key() or entry.fate is not Fate.NOT_NEEDED)
    return not is_theirs and any(is_under(key, setting) for setting in _SETTINGS)


def _meet_fate(draft: Draft, key: str, value: Any) -> None:
    entry = entry_of(key) or _entry_as_a_scorer(key)
    if (entry and entry.fate is Fate.NOT_NEEDED) or (key == policy.MICROBATCH and not draft.config.is_typed(key)):
        draft.not_needed.append(key)
    elif isinstance(value, Unresolved):
        draft.refuse(key, f"Its interpolation fails: {value.cause}", "?")
    elif entry is None:
        _meet_unknown(draft, key, value)
    elif entry.refuses(value):
        draft.refuse(key, entry.note, value)
    elif entry.fate is Fate.CARRIES_OVER:
        draft.set(key, value)


def _entry_as_a_scorer(key: str) -> Entry | None:
    """A scorer's section has all of a policy's keys. Those for training it and for its tokenizer have no effect."""
    scorer = next((scorer for scorer in SCORER_SECTIONS if is_under(key, scorer)), None)
    if not scorer:
        return None
    as_policy = "policy" + key.removeprefix(scorer)
    entry = entry_of(as_policy)
    if entry and entry.fate is Fate.REFUSED:
        return entry
    return Entry(Fate.NOT_NEEDED, [key]) if entry or _is_section(as_policy) or key.endswith(".processor") else None


def _meet_unknown(draft: Draft, key: str, value: Any) -> None:
    if value is None and _is_section(key):
        return
    if value is None and not draft.config.is_typed(key):
        draft.warn(f"{key} is unknown, and is left out because it is null.")
        return
    nearest = get_close_matches(key, [*entry_by_key(), *_SETTINGS], 1, 0.8)
    hint = f"Did you mean {nearest[0]}?" if nearest else "If it changes no result, take it out of the file."
    draft.refuse(key, f"There is no such key in NeMo-RL as we know it, or here. {hint}", value)


def _is_section(key: str) -> bool:
    return any(known.startswith(f"{key}.") for known in entry_by_key())
