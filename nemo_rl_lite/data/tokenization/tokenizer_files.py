"""Reads a tokenizer's files. Its `tokenizer.json` decides the tokens, and `AutoTokenizer` adds what the others say."""

import json
import shutil
from pathlib import Path
from typing import Any

import tokenizers

from nemo_rl_lite.data.tokenization.round_trip import WIDE_PROBES
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models import families, hub

_CONFIG = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_DECLARING = (_CONFIG, "special_tokens_map.json", "added_tokens.json")
_COPIED = (*_DECLARING, "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", _TEMPLATE)


def model_stop_ids(folder: Path) -> list[int]:
    ids: list[int] = []
    for file in (folder / "generation_config.json", folder / "config.json"):
        try:
            config = json.loads(file.read_bytes()) if file.is_file() else {}
        except ValueError as error:
            raise UserError(f"{file} is not valid JSON: {error}.") from None
        listed = (config | (config.get("text_config") or {})).get("eos_token_id")
        if isinstance(listed, int):
            ids.append(listed)
        elif listed:
            ids += listed
    return sorted(set(ids))


def _names_own_code(folder: Path) -> bool:
    file = folder / "tokenizer_config.json"
    try:
        classes = json.loads(file.read_bytes()).get("auto_map") if file.is_file() else None
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from None
    return "AutoTokenizer" in classes if isinstance(classes, dict) else bool(classes)


def auto_tokenizer(name: str, folder: Path) -> Any:
    from transformers import AutoTokenizer, logging

    logging.set_verbosity_error()
    fix = "Set policy.tokenizer.name to a hub id or folder that has a tokenizer.json."
    # Without that code, transformers may guess how text is split into words, and give other tokens with no error.
    if _names_own_code(folder) and not (folder / "tokenizer.json").is_file():
        raise UserError(f"The tokenizer of {name} is defined by code in its repository, which is never run here. {fix}")
    try:
        config = families.config_for_tokenizer(folder / "config.json")
        loaded = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # `tokenizers` raises plain exceptions
        raise UserError(
            f"The tokenizer of {name} cannot be loaded: {' '.join(str(error).split()):.300} {fix}"
        ) from None
    # With no files to read, some classes make up a vocabulary of their special tokens.
    if not hasattr(loaded, "backend_tokenizer") or len(loaded) <= len(loaded.added_tokens_decoder):
        raise UserError(f"{name} has no tokenizer. {fix}")
    return loaded


def shipped_backend(loaded: Any, folder: Path) -> tokenizers.Tokenizer:
    """transformers rebuilds a tokenizer for the class that its config names, which may be the wrong one."""
    file = folder / "tokenizer.json"
    if not file.is_file():
        return loaded.backend_tokenizer
    shipped = json.loads(file.read_bytes())
    rebuilt = json.loads(loaded.backend_tokenizer.to_str())
    declaring_files = [folder / name for name in _DECLARING if (folder / name).is_file()]
    declared = json.dumps([json.loads(one.read_bytes()) for one in declaring_files])
    vocabulary = tokenizers.Tokenizer.from_file(str(file)).get_vocab()
    added = {token["content"]: token for token in shipped.get("added_tokens", [])}
    for token in rebuilt["added_tokens"]:
        text = token["content"]
        if text in vocabulary:
            added[text] = token | {"id": vocabulary[text]}
        elif json.dumps(text) in declared:  # and not just a default of the class
            added[text] = token
    shipped["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    around = loaded.backend_tokenizer.encode("")
    if all(token in added for token in around.tokens):  # the config has a say in whether BOS is added
        shipped["post_processor"] = rebuilt["post_processor"]
    return tokenizers.Tokenizer.from_str(json.dumps(shipped | {"padding": None, "truncation": None}))


def disagree(one: tokenizers.Tokenizer, other: tokenizers.Tokenizer) -> bool:
    markers = [token.content for token in one.get_added_tokens_decoder().values() if token.special][:2]
    probes = (*WIDE_PROBES, *(f"{marker}{text}{marker}" for marker in markers for text in ("user\n", " An ", "\nA")))
    return any(one.encode(probe).ids != other.encode(probe).ids for probe in probes)


def check_against_model(backend: tokenizers.Tokenizer, name: str, model_folder: Path) -> None:
    """Another tokenizer may name added tokens anew, but the model has learnt what each of the others means."""
    file = model_folder / "tokenizer.json"
    if not file.is_file():
        return
    own = tokenizers.Tokenizer.from_file(str(file))
    added = own.get_added_tokens_decoder().keys() | backend.get_added_tokens_decoder().keys()
    for text, index in sorted(own.get_vocab().items(), key=lambda item: item[1]):
        other = backend.id_to_token(index)
        if index not in added and other != text:
            raise UserError(
                f"The tokenizer {name} is not the model's: token {index} is {other!r} in it, and {text!r} in the "
                "model's tokenizer.json. Unset policy.tokenizer.name, or name one with the same vocabulary."
            )


def write_for_export(loaded: Any, folder: Path, template: str | None, target: Path) -> None:
    """The files as they came, so that whatever loaded the model loads its export. `template` replaces their own."""
    config_file = folder / _CONFIG
    config = json.loads(config_file.read_bytes()) if config_file.is_file() else {}
    if _names_own_code(folder) or "tokenizer_class" not in config:  # it would not load without that code or model
        loaded.save_pretrained(target)
        return
    target.mkdir()
    for file in filter(Path.is_file, (folder / name for name in _COPIED)):
        shutil.copyfile(file, target / file.name)
    if template is None:
        if (folder / hub.TEMPLATES).is_dir():
            shutil.copytree(folder / hub.TEMPLATES, target / hub.TEMPLATES, copy_function=shutil.copyfile)
        return
    (target / _TEMPLATE).unlink(missing_ok=True)
    if template:
        (target / _TEMPLATE).write_text(template, encoding="utf-8")
    if config.pop("chat_template", None):  # older loaders look only here
        if template:
            config["chat_template"] = template
        (target / _CONFIG).write_text(json.dumps(config, indent=2, ensure_ascii=False), encoding="utf-8")
