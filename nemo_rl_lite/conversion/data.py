"""Translates the datasets, and how their rows become tokens."""

from pathlib import Path
from typing import Any

from nemo_rl_lite.algorithms.base import RowFormat
from nemo_rl_lite.config.data import as_one_source
from nemo_rl_lite.conversion.datasets import ANY_ROWS, AT_A_PATH, HELD_OUT, ON_THE_HUB, NamedDataset
from nemo_rl_lite.conversion.draft import Draft
from nemo_rl_lite.conversion.nemo_config import ROLES
from nemo_rl_lite.data.sources import PROMPT_FILES
from nemo_rl_lite.data.splits import file_format

PROCESSORS = (None, "default", "math_hf_data_processor", "sft_processor", "preference_preprocessor")
OUR_NAMES = {"chat_key": "input_key", "prompt_key": "input_key"}
FRAMING: dict[str, bool | None] = {"add_bos": True, "add_eos": True, "add_generation_prompt": False}
"""NeMo-RL's defaults in SFT, and what it always does with pairs."""
CONTENTS_ONLY = "{% for message in messages %}{{ message['content'] }}{% endfor %}"

type Source = dict[str, Any]


def translate(draft: Draft) -> None:
    given = {role: draft.config.sources(role) for role in ROLES}
    if not given["train"] and draft.has("data.dataset_name"):
        draft.refuse("data.dataset_name", "This is NeMo-RL's older form. Name the dataset under data.train.")
    if paths := draft.config.section("data.val_data_paths"):
        given["validation"] = [{"dataset_name": "PreferenceDataset", "data_path": path} for path in paths.values()]
    _let_typed_paths_win(draft, given)
    files = {name: _prompt_file(draft, name, draft.get(f"data.default.{name}")) for name in PROMPT_FILES}
    for name, file in files.items():
        draft.set(f"data.default.{name}", file)

    needs_template = bool(files["system_prompt_file"])
    for role, sources in given.items():
        ours: list[Source] = []
        for source in sources:
            dataset = _dataset_of(draft, role, source)
            translated = _source(draft, role, source, dataset) | _own_prompt_files(draft, source, files)
            ours += [translated | {"subset": subset} for subset in dataset.subsets] or [translated]
            has_system = translated.get("system_key") or translated.get("system_prompt_file", "none") != "none"
            needs_template |= dataset.has_messages or bool(has_system)
        for name, value in (ours[0] if len(ours) == 1 else as_one_source(ours) or {}).items():
            draft.set(f"data.{role}.{name}", value)
    draft.set("data.validate_on_both", True)
    _translate_tokens(draft, needs_template)


def _let_typed_paths_win(draft: Draft, given: dict[str, list[Source]]) -> None:
    """NeMo-RL would ignore a path beside a dataset's name. Whoever types one means it to take that dataset's place."""
    for role in ROLES:
        for index, source in enumerate(given[role]):
            typed = _typed_names(draft, f"data.{role}") | _typed_names(draft, f"data.{role}.{index}")
            name = str(source.get("dataset_name"))
            if "data_path" not in typed or "dataset_name" in typed or name not in ON_THE_HUB:
                continue
            _forget_dataset(draft, role, source, typed)
            if role == "validation" or draft.config.is_typed("data.validation.data_path"):
                continue
            others = [other for other in given["validation"] if other.get("dataset_name") != name]
            if others != given["validation"]:
                draft.warn(f"Nothing is validated on {name} either. Give your own rows as data.validation.data_path.")
            given["validation"] = others


def _typed_names(draft: Draft, section: str) -> set[str]:
    return {key.removeprefix(f"{section}.") for key in draft.config.typed if key.startswith(f"{section}.")}


def _forget_dataset(draft: Draft, role: str, source: Source, typed: set[str]) -> None:
    name = source["dataset_name"]
    dataset = ON_THE_HUB[name]
    own = dataset.source | {key: value for key, value in source.items() if key in dataset.options}
    columns = " ".join(f"data.{role}.{key}={value}" for key, value in own.items() if key.endswith("_key"))
    advice = f" If it has that dataset's columns, add {columns}" if columns else ""
    draft.remarks.append(f"{source['data_path']} takes the place of {name}.{advice}")
    forgotten = {"dataset_name", "split", "output_key", "repeat", "max_samples"}
    if HELD_OUT not in dataset.options:
        forgotten.add(HELD_OUT)
    for key in forgotten - typed:
        source.pop(key, None)


def _dataset_of(draft: Draft, role: str, source: Source) -> NamedDataset:
    name = source.get("dataset_name")
    known = ON_THE_HUB | AT_A_PATH
    if name is not None and str(name) not in known:
        why = f"Give its files or its Hub id as data_path, or name one of {', '.join(known)}."
        draft.refuse(f"data.{role}.dataset_name", f"There is no such dataset here. {why}", name)
    return known.get(str(name), ANY_ROWS)


def _source(draft: Draft, role: str, given: Source, dataset: NamedDataset) -> Source:
    lacking = {
        "processor": (given.get("processor") not in PROCESSORS, "Rows are read by their columns, not by a processor."),
        "max_samples": (given.get("max_samples"), "No random part of a dataset is taken. Save that part as a file."),
        "tool_key": (given.get("tool_key") not in (None, "tools"), "Tools are read from the column tools."),
    }
    for name, (is_asked_for, why) in lacking.items():
        if is_asked_for:
            draft.refuse(f"data.{role}.{name}", why, given[name])
    if dataset is ON_THE_HUB["HelpSteer3"] and not draft.row_format.holds_pairs:
        draft.refuse(f"data.{role}.dataset_name", "Its rows are read only as preference pairs.", "HelpSteer3")
    if dataset is ON_THE_HUB["gsm8k"] and given.get("extract_answer", True) and not draft.config.samples:
        draft.refuse(f"data.{role}.extract_answer", "SFT trains GSM8K's whole solutions, as with false.", True)

    source = dict(dataset.source)
    for name, value in given.items():
        if value is not None and name in dataset.options:
            source[OUR_NAMES.get(name, name)] = value
        elif value is not None and name in ANY_ROWS.options:
            draft.not_needed.append(f"data.{role}.{name}")
            if value and (name == "data_path" or draft.config.is_typed(f"data.{role}.{name}")):
                draft.warn(f"data.{role}.{name} has no effect, as NeMo-RL's {given['dataset_name']} does not read it.")
    if role == "validation":
        source.pop(HELD_OUT, None)
    path = Path(str(source.get("data_path")))
    if file_format(path):  # a file has no splits
        source = {name: value for name, value in source.items() if name not in ("split", "subset")}
    elif dataset in AT_A_PATH.values() and not path.exists():
        source.setdefault("split", "train")
    return source


def _own_prompt_files(draft: Draft, source: Source, defaults: dict[str, str | None]) -> Source:
    files = {name: _prompt_file(draft, name, source.get(name)) for name in PROMPT_FILES}
    return {name: file or "none" for name, file in files.items() if file != defaults[name]}


def _prompt_file(draft: Draft, name: str, path: Any) -> str | None:
    """NeMo-RL's paths start at the root of its checkout, which is above the config."""
    if not path:
        return None
    if name == "system_prompt_file" and not draft.config.samples and path not in draft.config.typed.values():
        draft.warn(f"{path} is left out, as NeMo-RL reads a system prompt file only in RL. Type its key to use it.")
        return None
    if Path(str(path)).is_file():
        return str(path)
    candidates = (folder / str(path) for folder in draft.config.file.resolve().parents)
    return str(next((file for file in candidates if file.is_file()), path))


def _translate_tokens(draft: Draft, needs_template: bool) -> None:
    key = "policy.tokenizer.chat_template"
    is_raw = draft.has(key) and draft.get(key) is None
    if is_raw:
        draft.set(key, CONTENTS_ONLY if needs_template else "none")
    elif str(draft.get(key)).lower() != "default":
        draft.set(key, draft.get(key))
    limit = draft.number("data.max_input_seq_length")
    if limit != draft.settings.get("policy.max_total_sequence_length"):
        draft.set("data.max_input_seq_length", limit)
    _translate_framing(draft, is_raw)


def _translate_framing(draft: Draft, is_raw: bool) -> None:
    is_sft = draft.row_format == RowFormat.DEMONSTRATIONS
    if draft.config.samples:
        framing = {"add_bos": False if is_raw else None}
    elif is_sft:
        framing = {name: draft.get(f"data.{name}", default) for name, default in FRAMING.items()}
        framing["only_unmask_final"] = draft.get("sft.only_unmask_final")
    else:
        framing = FRAMING | {"only_unmask_final": True}
    for name in FRAMING:  # NeMo-RL reads these only for SFT, and one that is typed counts for any algorithm
        if draft.config.is_typed(f"data.{name}"):
            framing[name] = draft.get(f"data.{name}")
        elif draft.has(f"data.{name}") and not is_sft:
            draft.not_needed.append(f"data.{name}")
    for name, value in framing.items():
        draft.set(f"data.{name}", value)
    draft.set("data.train_trailing_newlines", True)
