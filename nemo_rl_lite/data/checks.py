"""What can be told about the data without tokenising it or asking the network. Quick to import."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product
from pathlib import Path

from nemo_rl_lite.algorithms.base import RowFormat
from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.data.formats.detect import recognise
from nemo_rl_lite.data.formats.prompt_files import pieces_of, read_text
from nemo_rl_lite.data.readers.files import read_file
from nemo_rl_lite.data.row import DropRow
from nemo_rl_lite.data.sources import PER_PATH, PROMPT_FILES, Role, Source, sources_of
from nemo_rl_lite.errors import ConfigIssue, UserError
from nemo_rl_lite.models import hub

_PEEKED_ROWS, _PEEKED_FILES = 1000, 8

type _Fault = tuple[str, str, str]
"""A key, the rule that it breaks, and the fix."""


def check_data(settings: Settings) -> list[ConfigIssue]:
    faults = [*_split(settings, "train"), *_split(settings, "validation"), *_options(settings), *_tokenizer(settings)]
    faults += _prompt_files(settings)
    return [ConfigIssue(key, settings.at(key), rule, fix) for key, rule, fix in faults]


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
                        columns.update(recognise(record.values, record.storage, source, RowFormat.PROMPTS).columns)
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


def _split(settings: Settings, role: Role) -> Iterator[_Fault]:
    section, key = getattr(settings.data, role), f"data.{role}"
    paths = [section.data_path] if isinstance(section.data_path, str) else section.data_path or []
    given = {name: value for name in (*PER_PATH, "weights") if (value := getattr(section, name, None)) is not None}
    if not paths or not all(paths):
        if role == "train" or paths:
            yield f"{key}.data_path", "A path is needed.", "give a file, folder, glob or hub id, such as train.jsonl."
        else:
            yield from (
                (f"{key}.{name}", f"It has no effect without {key}.data_path.", "set that too.") for name in given
            )
        return
    uneven = [name for name, value in given.items() if isinstance(value, list) and len(value) != len(paths)]
    for name in uneven:
        yield f"{key}.{name}", f"It needs one value for each entry of {key}.data_path.", f"give a list of {len(paths)}."
    if set(uneven) - {"weights"}:
        return
    sources = sources_of(settings, role)
    for source in sources:
        yield from _source(settings, source, key)
    corpora = [source for source in sources if source.kind == "megatron"]
    if corpora and settings.row_format != RowFormat.DEMONSTRATIONS:
        yield (
            f"{key}.data_path",
            "A Megatron corpus has no prompts to sample from.",
            "train on it with algorithm=sft; eval needs prompts too.",
        )
    if corpora and len(corpora) < len(sources):
        yield f"{key}.data_path", "Megatron corpora blend only with each other.", "list corpora alone, or none."
    if len(corpora) > 1 and "weights" in given and section.split_validation_size:
        rule = "A weighted blend of Megatron corpora repeats text, so held-out text would be trained too."
        yield f"{key}.split_validation_size", rule, "set it to 0, and give data.validation.data_path."


def _source(settings: Settings, source: Source, key: str) -> Iterator[_Fault]:
    if source.kind == "megatron" or (source.kind == "files" and not settings.data.fast_cache_load):
        try:
            source.files()
        except UserError as error:
            yield (
                f"{key}.data_path",
                str(error),
                "give a data file, a folder, a glob, or a hub id such as openai/gsm8k.",
            )
            return
    is_unseen = settings.data.fast_cache_load and not source.local.is_file()
    may_be_folder = source.local.is_dir() or source.is_glob or is_unseen
    useless = {"hub": (), "files": ("subset",) if may_be_folder else ("subset", "split"), "megatron": PER_PATH}
    for name in useless[source.kind]:
        if getattr(source, name) is not None:
            fix = "set it to none" if name in PROMPT_FILES else "unset it"
            yield (
                f"{key}.{name}",
                f"It has no effect on {source.path}.",
                f"{fix}, or give a list with a value for each path.",
            )
    if source.text_key and (source.input_key or source.output_key):
        yield (
            f"{key}.text_key",
            "A row is plain text or has a prompt, not both.",
            "unset it, or input_key and output_key.",
        )


def _prompt_files(settings: Settings) -> Iterator[_Fault]:
    for section, name in product(("default", "train", "validation"), PROMPT_FILES):
        given = settings.at(key := f"data.{section}.{name}")
        for path in given if isinstance(given, list) else [given]:
            if not path or path.lower() == "none":
                continue
            try:
                text = read_text(path)
                if name == "prompt_file":
                    pieces_of(text)
            except UserError as error:
                yield key, str(error), f"correct {path}, or give another text file."


def _options(settings: Settings) -> Iterator[_Fault]:
    data = settings.data
    if data.validation.data_path and data.train.split_validation_size:
        rule = "data.validation.data_path gives the validation rows already."
        yield "data.train.split_validation_size", rule, "set it to 0, or data.validation.data_path to null."
    if data.overlong_rows == "cut" and settings.row_format != RowFormat.DEMONSTRATIONS:
        yield (
            "data.overlong_rows",
            "A prompt that is cut is another question, so only SFT cuts rows.",
            "set it to drop.",
        )
    if data.cache_dir and Path(data.cache_dir).expanduser().is_file():
        yield "data.cache_dir", "This is a file.", "give a folder, or a path where one can be made."


def _tokenizer(settings: Settings) -> Iterator[_Fault]:
    tokenizer, key = settings.policy.tokenizer, "policy.tokenizer"
    name = tokenizer.name
    repository = hub.split_revision(name or "")[0]
    if name and (repository.startswith(("/", ".", "~")) or repository.count("/") > 1) and not Path(name).is_dir():
        yield f"{key}.name", "There is no such folder.", "give a folder or a hub id, or null for the model's tokenizer."
    try:
        template = given_template(tokenizer.chat_template)
    except UserError as error:
        yield f"{key}.chat_template", str(error), "give a Jinja file, the template's text, or none."
        return
    if template == "" and tokenizer.chat_template_kwargs:
        yield f"{key}.chat_template_kwargs", "They have no effect with chat_template=none.", "unset one of the two."
    if template:
        import jinja2

        # Hugging Face adds the `generation` block to Jinja; `with` has the same grammar.
        plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template)
        try:
            jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
        except jinja2.TemplateSyntaxError as error:
            yield f"{key}.chat_template", f"It is not valid Jinja: {error.message}", f"correct line {error.lineno}."
