"""Checks of the data settings that need no tokenising and no network. This module is quick to import."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product
from pathlib import Path

from nemo_rl_lite.algorithms.base import RowFormat
from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.data.formats.detect import parse_row
from nemo_rl_lite.data.formats.prompt_files import parse_prompt_file
from nemo_rl_lite.data.readers.files import read_file
from nemo_rl_lite.data.row import DropRow
from nemo_rl_lite.data.sources import PER_PATH, PROMPT_FILES, Role, Source, paths_of, read_text, sources_of
from nemo_rl_lite.errors import ConfigIssue, UserError
from nemo_rl_lite.models import hub

_PEEKED_ROWS = 1000
_PEEKED_FILES = 8


def check_data(settings: Settings) -> list[ConfigIssue]:
    return [
        *_check_split(settings, "train"),
        *_check_split(settings, "validation"),
        *_check_options(settings),
        *check_tokenizer(settings),
        *_check_prompt_files(settings),
    ]


def peek_columns(settings: Settings) -> frozenset[str] | None:
    """The columns that reward functions will get, going by the first rows. None if that cannot be told cheaply."""
    if settings.data.fast_cache_load or check_data(settings):
        return None
    columns: set[str] = set()
    has_rows = False
    try:
        for source in sources_of(settings, "train") + sources_of(settings, "validation"):
            if source.kind != "files":
                return None
            for file in source.files()[:_PEEKED_FILES]:
                for record in islice(read_file(file, source), _PEEKED_ROWS):
                    with suppress(DropRow):
                        columns.update(parse_row(record.values, record.file_type, source, RowFormat.PROMPTS).columns)
                        has_rows = True
    except UserError:
        return None  # preparing the data reports it, with its line
    return frozenset(columns) if has_rows else None


def given_template(setting: str | None) -> str | None:
    """The text that `policy.tokenizer.chat_template` stands for: empty for `none`, None for the tokenizer's own."""
    if setting is None or "{{" in setting or "{%" in setting:
        return setting
    if setting.lower() == "none":
        return ""
    try:
        text = Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"This is neither Jinja text nor a file that can be read: {error}.") from None
    if not text.strip():
        raise UserError("The file is empty.")
    return text


def _issue(settings: Settings, key: str, rule: str, fix: str) -> ConfigIssue:
    return ConfigIssue(key, settings.at(key), rule, fix)


def _check_split(settings: Settings, role: Role) -> Iterator[ConfigIssue]:
    section = getattr(settings.data, role)
    key = f"data.{role}"
    paths = paths_of(settings, role)
    values = {name: getattr(section, name, None) for name in (*PER_PATH, "weights")}
    if isinstance(shares := getattr(section, "split_validation_size", None), list):
        values["split_validation_size"] = shares
    given = {name: value for name, value in values.items() if value is not None}
    if not paths and role == "validation":
        for name in given:
            yield _issue(settings, f"{key}.{name}", f"It has no effect without {key}.data_path.", "set that too.")
        return
    if not paths or not all(paths):
        fix = "give a file, folder, glob or hub id, such as train.jsonl."
        yield _issue(settings, f"{key}.data_path", "A path is needed.", fix)
        return
    wrong_length = [name for name, value in given.items() if isinstance(value, list) and len(value) != len(paths)]
    for name in wrong_length:
        rule = f"It needs one value for each entry of {key}.data_path."
        yield _issue(settings, f"{key}.{name}", rule, f"give a list of {len(paths)}.")
    if set(wrong_length) - {"weights"}:
        return
    sources = sources_of(settings, role)
    for source in sources:
        yield from _check_source(settings, source)
    corpora = [source for source in sources if source.kind == "megatron"]
    if corpora and settings.row_format != RowFormat.DEMONSTRATIONS:
        fix = "train on it with algorithm=sft; eval needs prompts too."
        yield _issue(settings, f"{key}.data_path", "A Megatron corpus has no prompts.", fix)
    if corpora and len(corpora) < len(sources):
        rule = "Megatron corpora blend only with each other."
        yield _issue(settings, f"{key}.data_path", rule, "list corpora alone, or none.")
    if len(corpora) > 1 and "split_validation_size" in given:
        rule = "Megatron corpora are held out together."
        yield _issue(settings, f"{key}.split_validation_size", rule, "give one share for all.")
    elif len(corpora) > 1 and "weights" in given and section.split_validation_size:
        rule = "A weighted blend of Megatron corpora repeats text, so held-out text would be trained too."
        yield _issue(settings, f"{key}.split_validation_size", rule, "set it to 0, and give data.validation.data_path.")


def _check_source(settings: Settings, source: Source) -> Iterator[ConfigIssue]:
    key = f"data.{source.role}"
    is_fast_load = settings.data.fast_cache_load
    if source.kind == "megatron" or (source.kind == "files" and not is_fast_load):
        try:
            source.files()
        except UserError as error:
            fix = "give a data file, a folder, a glob, or a hub id such as openai/gsm8k."
            yield _issue(settings, f"{key}.data_path", str(error), fix)
            return
    may_be_gone = is_fast_load and not source.local.is_file()
    may_be_folder = source.local.is_dir() or source.is_glob or may_be_gone
    without_effect = {
        "hub": (),
        "files": ("subset",) if may_be_folder else ("subset", "split"),
        "megatron": PER_PATH,
    }
    for name in without_effect[source.kind]:
        if getattr(source, name) is not None:
            unset = "set it to none" if name in PROMPT_FILES else "unset it"
            fix = f"{unset}, or give a list with a value for each path."
            yield _issue(settings, f"{key}.{name}", f"It has no effect on {source.path}.", fix)
    names = source.env.environments if source.env.names_environments else {}
    if source.env_name is not None and source.env_name not in names:
        rule = f"env.environment has only {', '.join(names)}." if names else "env.environment gives no names."
        yield _issue(settings, f"{key}.env_name", rule, f"unset it, or add env.environment.{source.env_name}=...")
    if source.text_key and (source.input_key or source.output_key):
        rule = "A row is plain text or has a prompt, not both."
        yield _issue(settings, f"{key}.text_key", rule, "unset it, or input_key and output_key.")


def _check_prompt_files(settings: Settings) -> Iterator[ConfigIssue]:
    for section, name in product(("default", "train", "validation"), PROMPT_FILES):
        key = f"data.{section}.{name}"
        given = settings.at(key)
        paths = given if isinstance(given, list) else [given]
        for path in paths:
            if not path or path.lower() == "none":
                continue
            try:
                text = read_text(path)
                if name == "prompt_file":
                    parse_prompt_file(text)
            except UserError as error:
                yield _issue(settings, key, str(error), f"correct {path}, or give another text file.")


def _check_options(settings: Settings) -> Iterator[ConfigIssue]:
    data = settings.data
    if data.validation.data_path and data.train.holds_out and not data.validate_on_both:
        rule = "data.validation.data_path gives the validation rows already."
        fix = "set it to 0, or data.validation.data_path to null, or data.validate_on_both=true."
        yield _issue(settings, "data.train.split_validation_size", rule, fix)
    if data.overlong_rows == "cut" and settings.row_format != RowFormat.DEMONSTRATIONS:
        rule = "A prompt that is cut is another question, so only SFT cuts rows."
        if settings.row_format.holds_pairs:
            rule = "A reply that is cut may lose what made it the better one, so only SFT cuts rows."
        yield _issue(settings, "data.overlong_rows", rule, "set it to drop.")
    if data.cache_dir and Path(data.cache_dir).expanduser().is_file():
        yield _issue(settings, "data.cache_dir", "This is a file.", "give a folder, or a path where one can be made.")


def check_tokenizer(settings: Settings) -> Iterator[ConfigIssue]:
    tokenizer = settings.policy.tokenizer
    key = "policy.tokenizer"
    if tokenizer.name:
        repository = hub.split_revision(tokenizer.name)[0]
        looks_like_path = repository.startswith(("/", ".", "~")) or repository.count("/") > 1
        if looks_like_path and not Path(tokenizer.name).is_dir():
            fix = "give a folder or a hub id, or null for the model's tokenizer."
            yield _issue(settings, f"{key}.name", "There is no such folder.", fix)
    try:
        template = given_template(tokenizer.chat_template)
    except UserError as error:
        yield _issue(settings, f"{key}.chat_template", str(error), "give a Jinja file, the template's text, or none.")
        return
    if template == "" and tokenizer.chat_template_kwargs:
        rule = "They have no effect with chat_template=none."
        yield _issue(settings, f"{key}.chat_template_kwargs", rule, "unset one of the two.")
    if template:
        import jinja2

        # Hugging Face adds the `generation` block to Jinja; `with` has the same grammar.
        plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template)
        try:
            jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
        except jinja2.TemplateSyntaxError as error:
            rule = f"It is not valid Jinja: {error.message}"
            yield _issue(settings, f"{key}.chat_template", rule, f"correct line {error.lineno}.")
