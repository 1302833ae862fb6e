"""The chat templates that the installed `trl` ships."""

import re
from importlib.util import find_spec
from pathlib import Path

from nemo_rl_lite.data.cache.store import Cache
from nemo_rl_lite.data.tokenization.tokenizer import load_tokenizer
from tests.data.fixtures import settings_for

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {file.stem: file.read_text(encoding="utf-8") for file in sorted(FOLDER.glob("*.jinja"))}
_MARKUP = r"""<[|\uff5c][^<>\s{}'"+]+>|<[^<>\s{}'"]+\|>|</?(?:think|assistant|user|\w+_of_\w+)>|\[/?[A-Z_]{4,}\]"""


def tokenizer_with(name, model_folder, tools=()):
    settings = settings_for("rows.jsonl", tokenizer={"chat_template": str(FOLDER / f"{name}.jinja")})
    return load_tokenizer(settings.policy.tokenizer, str(model_folder), Cache(settings.data), tools)


def markup_of(*names):
    """What a model with these templates would have as special tokens."""
    return sorted({token for name in names for token in re.findall(_MARKUP, TEMPLATES[name])})
