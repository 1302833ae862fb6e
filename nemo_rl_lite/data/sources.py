"""What each entry of a `data_path` stands for: files, a hub dataset or a Megatron corpus."""

import glob
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from nemo_rl_lite.config.env import EnvConfig
from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.data.formats.columns import normalize_name
from nemo_rl_lite.data.splits import FORMATS, Selection, data_files, file_format, select
from nemo_rl_lite.errors import UserError

KEYS = ("input_key", "output_key", "text_key", "chosen_key", "rejected_key")
PROMPT_FILES = ("prompt_file", "system_prompt_file")
PER_PATH = ("subset", "split", *KEYS, "system_key", *PROMPT_FILES, "env_name", "repeat")

type Role = Literal["train", "validation"]


@dataclass(frozen=True)
class Source:
    """One entry of `data_path`, with the settings that apply to it."""

    role: Role
    path: str
    subset: str | None = None
    split: str | None = None
    input_key: str | None = None
    output_key: str | None = None
    text_key: str | None = None
    prompt_file: str | None = None
    system_prompt_file: str | None = None
    env_name: str | None = None
    env: EnvConfig = field(default_factory=EnvConfig)
    leave_out: tuple[str, ...] = ()
    has_own_rewards: bool = False
    """Whether there is an environment, a judge or a reward of the user's own, which may read any column."""
    rewards_take_answer: bool = True
    chosen_key: str | None = None
    rejected_key: str | None = None
    holds_pairs: bool = False
    system_key: str | None = None
    repeat: int | None = None

    @cached_property
    def keys(self) -> dict[str, str]:
        """The columns that the settings name."""
        return {setting: getattr(self, setting) for setting in KEYS if getattr(self, setting)}

    @cached_property
    def prompt(self) -> str | None:
        return self.prompt_file and read_text(self.prompt_file)

    @cached_property
    def system_prompt(self) -> str | None:
        return self.system_prompt_file and read_text(self.system_prompt_file)

    @property
    def local(self) -> Path:
        return Path(os.path.abspath(os.path.expanduser(self.path)))

    @property
    def prefix(self) -> str:
        """The path without `.bin` or `.idx`, since a Megatron corpus may be named by either of its files."""
        return re.sub(r"\.(bin|idx)$", "", str(self.local))

    @property
    def kind(self) -> Literal["files", "hub", "megatron"]:
        has_corpus_suffix = self.prefix != str(self.local)
        if has_corpus_suffix or (os.path.isfile(f"{self.prefix}.idx") and not self.local.is_file()):
            return "megatron"
        looks_like_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.path) and not file_format(self.local)
        return "hub" if looks_like_hub_id and not self.local.parent.is_dir() else "files"

    @property
    def is_glob(self) -> bool:
        return not os.path.exists(self.local) and bool(re.search(r"[*?\[]", self.path))

    def files(self) -> list[Path]:
        return self.selection().files

    def selection(self) -> Selection:
        files = self.candidates()
        if self.kind == "megatron" or files == [self.local]:
            return Selection(files, [])
        root = Path(os.path.commonpath([file.parent for file in files])) if self.is_glob else self.local
        return select(root, files, self.role, self.split)

    def candidates(self) -> list[Path]:
        """Returns the source's files, of all splits."""
        if self.kind == "megatron":
            files = [Path(self.prefix + suffix) for suffix in (".bin", ".idx")]
        elif os.path.isdir(self.local):
            names = glob.glob("**", root_dir=self.local, recursive=True)  # leaves out hidden files
            if files := data_files([self.local / name for name in names]):
                return files
            raise UserError(f"The folder {self.local} has no file that ends in one of {', '.join(FORMATS)}.")
        elif self.is_glob:
            matches = glob.glob(os.path.expanduser(self.path), recursive=True)
            if files := data_files([Path(match).absolute() for match in matches]):
                return files
            raise UserError(f"No data file matches {self.path}.")
        else:
            files = [self.local]
        for file in files:
            if not os.path.isfile(file):
                raise UserError(f"There is no file or folder {file}.")
        if self.kind == "files" and not file_format(self.local):
            raise UserError(f"The name of {self.local} must end in one of {', '.join(FORMATS)}, to tell its format.")
        return files


def paths_of(settings: Settings, role: Role) -> list[str]:
    data_path = getattr(settings.data, role).data_path
    if isinstance(data_path, str):
        return [data_path]
    return data_path or []


def sources_of(settings: Settings, role: Role) -> list[Source]:
    section = getattr(settings.data, role)
    given = {name: getattr(section, name) for name in PER_PATH}
    leave_out = tuple(map(normalize_name, settings.data.leave_out))
    env = settings.env if settings.rollout else EnvConfig()
    has_own_rewards = bool(env.environment) or any(":" in name or name == "judge" for name in env.rewards)
    sources = []
    for index, path in enumerate(paths_of(settings, role)):
        own = {name: value[index] if isinstance(value, list) else value for name, value in given.items()}
        for name in PROMPT_FILES:
            file = own[name] or getattr(settings.data.default, name)
            own[name] = file if file and file.lower() != "none" else None
        own |= {"has_own_rewards": has_own_rewards, "holds_pairs": settings.row_format.holds_pairs}
        sources.append(Source(role, path, **own, env=env, leave_out=leave_out))
    return sources


def read_text(path: str) -> str:
    """Reads a prompt file or a system prompt file."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"The file cannot be read: {error}.") from None
    if not text.strip():
        raise UserError("The file is empty.")
    return text
