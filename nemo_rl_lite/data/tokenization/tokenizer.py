"""The tokenizer with the template in use.

Reading a model's files needs `AutoTokenizer`, and importing that takes seconds. So it runs once for each tokenizer, and
what is saved to the cache is opened with `tokenizers` alone from then on.
"""

import re
import shutil
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tokenizers

from nemo_rl_lite.config.policy import TokenizerConfig
from nemo_rl_lite.data.cache.store import METADATA_FILE, Cache, LegacyKey, digest
from nemo_rl_lite.data.chat.special_tokens import TokenEscaper, with_unescaping
from nemo_rl_lite.data.chat.template import ChatTemplate
from nemo_rl_lite.data.checks import given_template
from nemo_rl_lite.data.row import Note
from nemo_rl_lite.data.tokenization import tokenizer_files
from nemo_rl_lite.data.tokenization.round_trip import PROBES, first_difference
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models import hub
from nemo_rl_lite.models.score_head import ScoreHead
from nemo_rl_lite.replies.reasoning import TAGS
from nemo_rl_lite.storage.checksums import file_digest
from nemo_rl_lite.storage.manifest import json_object

_FILES = ("*token*.*", "vocab.*", "merges.txt", "*.jinja", "*chat_templates/*.jinja", "config.json")
_EXPORT = "export"
_LOOKS_LIKE_A_TAG = re.compile(r"<.*>|\[.*\]")


class Tokenizer:
    """A tokenizer and its chat template, opened from their cache entry."""

    def __init__(self, folder: Path, metadata: dict[str, Any], template_name: str = "the tokenizer's") -> None:
        self._folder = folder
        self._metadata = metadata
        self._template_name = template_name
        self.identity: str = metadata["identity"]
        """Covers all that decides a row's tokens and mask."""
        self.vocab_size: int = metadata["vocab_size"]
        self.stop_token_ids = frozenset[int](metadata["stop_token_ids"])
        self.eos_token_id: int | None = metadata["eos_token_id"]
        # An entry of format 1 has none of these.
        self.identity_in_format_1: str = metadata.get("identity_in_format_1", self.identity)
        self.response_template: Any = metadata.get("response_template")
        self.notes = [Note(*note) for note in metadata.get("remarks", [])]
        self.ends_of_turn: list[str] = metadata.get("ends", [])

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        return self.new_backend()

    def new_backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        backend.no_padding()
        backend.no_truncation()
        return backend

    @cached_property
    def pad_token_id(self) -> int | None:
        return self._id_of("pad_token")

    @cached_property
    def bos_token_id(self) -> int | None:
        return self._id_of("bos_token")

    def _id_of(self, role: str) -> int | None:
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            token = json_object(self._files_for_export / name).get(role)
            if token:
                return self.backend.token_to_id(token["content"] if isinstance(token, dict) else token)
        return None

    def padding_for(self, head: ScoreHead) -> int | None:
        """Returns the token that a score head skips at the end of a sequence. A new head's is chosen as in TRL."""
        if head.is_stored:
            return head.pad_token_id
        return self.eos_token_id if self.pad_token_id is None else self.pad_token_id

    @cached_property
    def template(self) -> ChatTemplate | None:
        arguments = self._metadata["template"]
        return ChatTemplate(**arguments, name=self._template_name) if arguments else None

    @cached_property
    def control_tokens(self) -> TokenEscaper:
        """The tokens that lay out a conversation. Tags of reasoning and of the answer are not among them."""
        added = self.backend.get_added_tokens_decoder()
        tokens = {token.content for index, token in added.items() if token.special or index in self.stop_token_ids}
        if self.template:
            tokens.update(filter(_LOOKS_LIKE_A_TAG.fullmatch, self.template.markup))
        reply_tags = {*TAGS, *TAGS.values(), "<|channel>", "<answer>", "</answer>"}
        return TokenEscaper(tokens - reply_tags)

    @cached_property
    def tags(self) -> TokenEscaper:
        """All that gives a conversation structure, none of which a tool's result may bring in."""
        added = self.backend.get_added_tokens_decoder().values()
        return TokenEscaper(
            [token.content for token in added if token.special or _LOOKS_LIKE_A_TAG.fullmatch(token.content)]
        )

    @cached_property
    def unescaping_backend(self) -> tokenizers.Tokenizer:
        """The backend for text in which a `TokenEscaper` has escaped some tokens."""
        backend = with_unescaping(self.backend)
        backend.post_processor = None
        return backend

    def decode(self, token_lists: Iterable[Sequence[int]], skip_special_tokens: bool) -> list[str]:
        return self.backend.decode_batch([list(tokens) for tokens in token_lists], skip_special_tokens)

    def save(self, folder: Path) -> None:
        # A template that an earlier export left there would win over having none.
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        source = self._files_for_export
        for name in (file.relative_to(source) for file in source.rglob("*.*") if file.name != METADATA_FILE):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, folder / name)  # not its permissions: the cache may be read-only

    @property
    def _files_for_export(self) -> Path:
        return self._folder / _EXPORT if (self._folder / _EXPORT).is_dir() else self._folder  # as in format 1


def load_tokenizer(
    settings: TokenizerConfig, model_name: str, store: Cache, tools: Sequence[dict[str, Any]] = ()
) -> Tokenizer:
    """Every prompt will show `tools`, unless its row has its own."""
    if tools:
        settings = settings.model_copy(
            update={"chat_template_kwargs": settings.chat_template_kwargs | {"tools": list(tools)}}
        )
    name = settings.name or model_name
    template = given_template(settings.chat_template)
    folder_of = cache(hub.small_files)

    def legacy_content() -> Any:
        files = sorted({file for pattern in _FILES for file in folder_of(name).glob(pattern) if file.is_file()})
        hashes = {file.name: file_digest(file) for file in files}
        return (
            hashes,
            tokenizer_files.model_stop_ids(folder_of(model_name)),
            template,
            settings.chat_template_kwargs,
            _transformers_version(),
        )

    def content() -> Any:
        models_file = folder_of(model_name) / "tokenizer.json"
        models_hash = file_digest(models_file) if name != model_name and models_file.is_file() else False
        return legacy_content(), settings.rebuild, models_hash

    def build(folder: Path) -> dict[str, Any]:
        loaded = tokenizer_files.auto_tokenizer(name, folder_of(name))
        backend = tokenizer_files.shipped_backend(loaded, folder_of(name))
        if name != model_name:
            tokenizer_files.check_against_model(backend, name, folder_of(model_name))
        if settings.rebuild and not _loses_text(loaded.backend_tokenizer):
            backend = loaded.backend_tokenizer
        backend.save(str(folder / "tokenizer.json"), pretty=False)
        if template is not None:
            loaded.chat_template = template or None
        tokenizer_files.write_for_export(loaded, folder_of(name), template, folder / _EXPORT)
        return _metadata(loaded, backend, settings, tokenizer_files.model_stop_ids(folder_of(model_name)))

    names = [Path(given).absolute() if Path(given).is_dir() else given for given in (name, model_name)]
    key = names, template, settings.chat_template_kwargs
    folder, metadata = store.entry(
        f"the tokenizer {name}", (key, settings.rebuild), content, build, LegacyKey(key, legacy_content)
    )
    if settings.chat_template and settings.chat_template != template:
        template_name = settings.chat_template  # a file's path
    elif template:
        template_name = "the one in the settings"
    else:
        template_name = f"that of {name}"
    return Tokenizer(folder, metadata, template_name)


@cache
def _transformers_version() -> str:
    """Without importing it, which takes a second."""
    return version("transformers")


def _metadata(
    loaded: Any, backend: tokenizers.Tokenizer, settings: TokenizerConfig, model_stops: list[int]
) -> dict[str, Any]:
    variables = settings.chat_template_kwargs
    texts = {"default": loaded.chat_template} if isinstance(loaded.chat_template, str) else loaded.chat_template
    if texts and "default" not in texts:
        raise UserError(
            f"The tokenizer has the templates {list(texts)} and no default. Set policy.tokenizer.chat_template."
        )
    for variable in variables.keys() - {"tools"}:
        if not any(variable in text for text in (texts or {}).values()):
            raise UserError(
                f"policy.tokenizer.chat_template_kwargs has {variable!r}, which no chat template here reads."
            )
    eos = backend.token_to_id(loaded.eos_token) if loaded.eos_token else None
    stop_ids = {*model_stops, eos} - {None}
    template: dict[str, Any] | None = None
    chat = None
    if texts:
        added = {index: token.content for index, token in sorted(backend.get_added_tokens_decoder().items())}
        names = {name: token for name, token in loaded.special_tokens_map.items() if token in added.values()}
        template = {
            "texts": texts,
            "variables": names | variables,
            "added_tokens": list(added.values()),
            "stops": [token for index, token in added.items() if index in stop_ids],
        }
        chat = ChatTemplate(**template)
    if "tools" in variables and not (chat and (chat.reads("tools") or chat.writes_calls)):
        raise UserError("There are tools, and no chat template here shows any. Set policy.tokenizer.chat_template.")
    ends = chat.ends_of_turn if chat else []
    stops = ends[:1]
    if chat and chat.writes_calls:
        stops += chat.ends_of_call[:1]
    loaded_variables = loaded.special_tokens_map | variables if texts else None
    return {
        "identity": digest(backend.to_str(), eos, texts, template and template["variables"], ends),
        "identity_in_format_1": digest(
            loaded.backend_tokenizer.to_str(), loaded.eos_token_id, texts, loaded_variables or None, ends
        ),
        "vocab_size": max(backend.get_vocab().values()) + 1,
        "stop_token_ids": sorted(stop_ids | {backend.token_to_id(token) for token in stops}),
        "eos_token_id": eos,
        "ends": ends,
        "template": template,
        "response_template": getattr(loaded, "response_template", None),
        "remarks": _notes(loaded, backend),
    }


def _loses_text(backend: tokenizers.Tokenizer) -> str | None:
    return next(filter(None, (first_difference(backend, probe) for probe in PROBES)), None)


def _notes(loaded: Any, backend: tokenizers.Tokenizer) -> list[Note]:
    notes = []
    if tokenizer_files.disagree(backend, loaded.backend_tokenizer):
        text = (
            f"the tokenizer follows its tokenizer.json, though transformers {_transformers_version()} reads it as "
            f"{type(loaded).__name__}, which gives other tokens for some text"
        )
        loss = _loses_text(loaded.backend_tokenizer)  # as it then would for whoever loads the export
        notes.append(Note(f"{text}: {loss}" if loss else text, is_warning=bool(loss), new_in_v2=True))
    if loss := _loses_text(backend):
        notes.append(Note(f"the tokenizer loses text, so each row is checked: {loss}", True))
    return notes
