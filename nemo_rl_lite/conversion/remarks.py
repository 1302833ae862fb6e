"""What a conversion tells the user, in a few lines."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from nemo_rl_lite.config.nemo_rl_keys import SCORER_SECTIONS, entry_by_key, entry_of
from nemo_rl_lite.config.settings import is_under
from nemo_rl_lite.conversion.draft import Draft
from nemo_rl_lite.errors import as_text

SHOWN_NAMES = 4


def remarks_on(draft: Draft, without_effect: Iterable[str]) -> Iterator[str]:
    """`without_effect` are the converted settings that were left out for that reason."""
    config = draft.config
    yield f"{config.file} is read as a NeMo-RL config for {draft.algorithm}."
    yield from draft.remarks
    if config.defaulted:
        defaults = ", ".join(f"{key}={as_text(value)}" for key, value in config.defaulted.items())
        yield f"NeMo-RL's defaults fill in for what the file leaves out: {defaults}"
    off = [section for section in config.switched_off if not _is_within(section, config.switched_off)]
    idle = [key for key in without_effect if draft.has(key)]
    for key in config.typed:
        section = next((section for section in off if is_under(key, section)), None)
        if section and config.typed[key] is not None and config.typed[key] is not False:
            yield f"Warning: {key} has no effect, as {section} is not in use."
        elif key in idle:
            yield f"Warning: {key} has no effect in this run."
    if off or idle:
        yield f"Switched off, or without effect in this run: {'; '.join(_by_section([*off, *idle], in_full=True))}"
    if draft.not_needed:
        yield "Not needed, as they change no result:"
        yield from (f"  {line}" for line in _by_section(draft.not_needed, config.typed))


def _is_within(key: str, sections: Iterable[str]) -> bool:
    return any(key.startswith(f"{section}.") for section in sections)


def _by_section(keys: Iterable[str], typed: Iterable[str] = (), in_full: bool = False) -> Iterator[str]:
    """Keys that the table names may be left to a count, unless they were typed. Any other may be a misspelling."""
    by_section = defaultdict(list)
    for key in dict.fromkeys(keys):
        by_section[_section_of(key)].append(key)
    for section, its_keys in by_section.items():
        known = [key for key in its_keys if not in_full and key not in typed and _is_named_in_the_table(key)]
        counted = known[SHOWN_NAMES:]
        names = ", ".join(key.removeprefix(f"{section}.") for key in its_keys if key not in counted)
        more = f", and {len(counted)} more" if counted else ""
        yield f"{section}.{{{names}{more}}}" if section and len(its_keys) > 1 else ", ".join(its_keys)


def _section_of(key: str) -> str:
    *sections, _ = key.split(".")
    if sections[:2] == ["policy", "generation"]:
        return ".".join(sections[:3])
    is_backend = sections[:1] == ["policy"] and "".join(sections[1:2]).endswith("_cfg")
    return ".".join(sections[: 2 if is_backend else 1])


def _is_named_in_the_table(key: str) -> bool:
    return key in entry_by_key() or (_is_within(key, SCORER_SECTIONS) and not entry_of(key))
