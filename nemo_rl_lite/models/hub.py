"""Finds a model's files, in a folder or on the Hugging Face hub.

A hub id is `org/name` or `org/name@revision`. Its first use settles the commit, from which all its files then come.
Files are asked for by name, as `from_pretrained` does, because a mirror need not list them.
"""

import json
import socket
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from nemo_rl_lite.errors import UserError

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
MARKER_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json")
"""Every model and every tokenizer has one of these."""
SMALL_FILES = (
    *MARKER_FILES,
    "generation_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "tiktoken.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    WEIGHTS_INDEX,
)
TEMPLATES = "additional_chat_templates"
PARALLEL_DOWNLOADS = 8


@dataclass
class _Snapshot:
    """One commit of a repository, in the hub client's cache."""

    name: str
    marker_file: Path
    """The cached one of `MARKER_FILES` by which the commit was found."""
    absent: set[str] = field(default_factory=set)

    @property
    def repository(self) -> str:
        return split_revision(self.name)[0]

    @property
    def folder(self) -> Path:
        return self.marker_file.parent

    @property
    def commit(self) -> str:
        return self.folder.name

    @cached_property
    def outage(self) -> str | None:
        """Why the hub does not answer, so that the cache is all there is. If it does, a failed download is an error."""
        import httpx
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        try:
            get_hf_file_metadata(hf_hub_url(self.repository, self.marker_file.name, revision=self.commit))
        except (OSError, httpx.HTTPError) as error:
            return " ".join(str(error).split()) or type(error).__name__
        return None

    @cached_property
    def templates(self) -> list[str]:
        """The files of further chat templates. They may have any name, so only a hub that lists files gives them."""
        from huggingface_hub import errors, list_repo_tree

        if self.outage:
            return []
        with _hub_errors(self.name):
            try:
                entries = list(list_repo_tree(self.repository, TEMPLATES, revision=self.commit))
            except errors.HfHubHTTPError:
                return []
        return [entry.path for entry in entries if entry.path.endswith(".jinja")]

    def fetch(self, files: Iterable[str]) -> None:
        """Downloads those of the files that the commit has and the cache lacks."""
        missing = [file for file in files if not (self.folder / file).is_file() and file not in self.absent]
        if not missing or self.outage:
            return
        # Unlike an executor's, these threads do not keep a failing command from ending.
        from multiprocessing.pool import ThreadPool

        with _hub_errors(self.name), ThreadPool(min(PARALLEL_DOWNLOADS, len(missing))) as threads:
            for _ in threads.imap_unordered(self._fetch_one, missing):
                pass

    def _fetch_one(self, file: str) -> None:
        if _download(self.repository, file, self.commit) is None:
            self.absent.add(file)


_snapshots: dict[str, _Snapshot] = {}


def split_revision(name: str) -> tuple[str, str | None]:
    """Returns the repository and the revision of a hub id. A folder's name may hold an `@` of its own."""
    if "@" not in name or Path(name).is_dir():
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision


def pinned(name: str) -> str:
    """Returns a name that gives the same files later and in any working folder."""
    if Path(name).is_dir():
        return str(Path(name).absolute())
    snapshot = _snapshot(name)
    return f"{snapshot.repository}@{snapshot.commit}"


def commits(names: Iterable[str | None]) -> dict[str, str]:
    """Returns the commit of each name that is a hub id."""
    return {name: _snapshot(name).commit for name in names if name and not Path(name).is_dir()}


def use_commits(settled: Mapping[str, str]) -> None:
    """Takes over the `commits` of another process of the same run."""
    for name, commit in settled.items():
        _snapshots[name] = _find_snapshot(name, commit)


def find_file(model_name: str, file: str) -> Path | None:
    """Returns one file of a model, downloaded if need be, or None if the model has no such file."""
    path = _folder_with(model_name, [file]) / file
    return path if path.is_file() else None


def small_files(model_name: str) -> Path:
    """Returns the model's folder, with its configs and tokenizer."""
    templates = [] if Path(model_name).is_dir() else _snapshot(model_name).templates
    return _folder_with(model_name, [*SMALL_FILES, *templates])


def fetch_weights(model_name: str) -> Path:
    """Returns the model's folder, with its weights too."""
    folder = small_files(model_name)
    _folder_with(model_name, [str(file.relative_to(folder)) for file in weight_files(folder)])
    missing = _first_missing(folder)
    if not missing:
        return folder
    outage = None if Path(model_name).is_dir() else _snapshot(model_name).outage
    if outage:
        raise UserError(f"{missing} is not in the cache, and the hub did not give it: {outage}")
    raise UserError(f"The model {model_name} has no {missing.name}. Weights must be in the safetensors format.")


def fetch_weights_meanwhile(model_name: str) -> Future[Path]:
    """Runs `fetch_weights` in a thread that does not keep a failing command from ending."""
    folder: Future[Path] = Future()

    def fetch() -> None:
        try:
            folder.set_result(fetch_weights(model_name))
        except BaseException as error:
            folder.set_exception(error)

    threading.Thread(target=fetch, daemon=True).start()
    return folder


def on_this_node(model_name: str, drivers_folder: Path) -> Path:
    """Returns a folder with the driver's whole model. A node with a disk of its own may lack some or all of it."""
    missing = _first_missing(drivers_folder)
    if not missing:
        return drivers_folder
    cached_as = f"models--{split_revision(model_name)[0].replace('/', '--')}", "snapshots"
    if drivers_folder.parts[-3:-1] == cached_as:
        use_commits({model_name: drivers_folder.name})
    elif not Path(model_name).is_dir() or _first_missing(Path(model_name)):  # a Ray job's copy has another path
        raise UserError(f"The node {socket.gethostname()} does not see {missing}. Every node needs the whole model.")
    return fetch_weights(model_name)


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file() or not (folder / WEIGHTS_INDEX).is_file():
        return [folder / WEIGHTS]
    index = json.loads((folder / WEIGHTS_INDEX).read_bytes())
    return [folder / name for name in sorted(set(index["weight_map"].values()))]


def _first_missing(folder: Path) -> Path | None:
    """Returns the first of the files that a worker reads which the folder lacks."""
    return next((file for file in (folder / "config.json", *weight_files(folder)) if not file.is_file()), None)


def _folder_with(name: str, files: Iterable[str]) -> Path:
    if Path(name).is_dir():
        return Path(name).absolute()
    snapshot = _snapshot(name)
    snapshot.fetch(files)
    return snapshot.folder


def _snapshot(name: str) -> _Snapshot:
    if name not in _snapshots:
        # If two threads get here, both go on with the first one's commit.
        _snapshots.setdefault(name, _find_snapshot(name, split_revision(name)[1]))
    return _snapshots[name]


def _find_snapshot(name: str, revision: str | None) -> _Snapshot:
    from huggingface_hub import try_to_load_from_cache

    repository = split_revision(name)[0]
    if revision == "":
        raise UserError(f"{name} has no revision after its @. Give a branch, a tag or a commit.")

    def is_cached(file: str) -> bool:
        return isinstance(try_to_load_from_cache(repository, file, revision=revision), str)

    with _hub_errors(name):
        for file in sorted(MARKER_FILES, key=is_cached, reverse=True):  # without the hub, only a cached one is found
            path = _download(repository, file, revision)
            if path:
                return _Snapshot(name, path)
    raise UserError(f"{name} is not a folder, and the hub has no config.json or tokenizer under that name.")


def _download(repository: str, file: str, revision: str | None) -> Path | None:
    """Returns the file's path in the cache, or None if the hub says that there is no such file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        # A mirror's 404 lacks the hub's header that says what is missing, so the client takes it for an outage.
        cause = error.__cause__
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
            return None
        raise


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    import httpx
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError:
        raise UserError(f"There is no folder {name}.") from None
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated: accept its licence on the hub, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        repository, revision = split_revision(name)
        raise UserError(f"{repository} has no branch, tag or commit {revision or 'main'}.") from None
    except (httpx.HTTPError, errors.LocalEntryNotFoundError) as error:
        reason = str(error.__cause__ or error).partition("\n")[0]
        raise UserError(f"{name} is not a folder, and the hub did not give it: {reason}") from None
