"""The files and folders that a job's container must see, each under its own path."""

import os
from collections.abc import Iterator
from pathlib import Path

from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.data.cache.store import Cache
from nemo_rl_lite.data.sources import sources_of
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.planning.plan import Plan


def container_mounts(plan: Plan, folders: list[Path]) -> list[str]:
    """Returns Pyxis's mounts: `folders`, all that the settings name, and then the user's own mounts."""
    user_mounts = plan.settings.cluster.slurm.container_mounts
    named = [path for path in _named_paths(plan) if os.path.exists(path)]
    paths = {target for path in (*folders, *named) for target in _with_link_targets(path)}
    taken = [Path(mount.split(":")[1]) for mount in user_mounts if ":" in mount]
    mounted: list[Path] = []
    for path in sorted(paths):  # a folder comes before all that it holds
        if path not in taken and not any(path.is_relative_to(folder) for folder in mounted):
            mounted.append(path)
    for path in mounted:
        if set(str(path)) & set(",:"):
            raise UserError(f"Pyxis cannot mount {path}, whose name has a comma or a colon. Rename or move it.")
    return [*(f"{path}:{path}" for path in mounted), *user_mounts]


def _named_paths(plan: Plan) -> Iterator[Path]:
    from huggingface_hub import constants

    settings = plan.settings
    tokenizer = settings.policy.tokenizer
    caches = constants.HF_HOME, constants.HF_HUB_CACHE, os.environ.get("HF_DATASETS_CACHE")
    yield from (Path(cache).expanduser() for cache in caches if cache)
    yield Cache(settings.data).folder
    for name in (plan.model_name, tokenizer.name):
        if name and Path(name).is_dir():
            yield Path(name)
            yield from Path(name).iterdir()  # in a snapshot of the hub's cache, each is a link
    if tokenizer.chat_template:
        yield Path(os.path.expanduser(tokenizer.chat_template))
    if settings.env.judge.prompt_file:
        yield Path(settings.env.judge.prompt_file)
    for function in settings.env.code:
        file = function.rpartition(":")[0]
        if file.endswith(".py"):
            yield from (Path(file).parent, Path(file))
    for source in sources_of(settings, "train") + sources_of(settings, "validation"):
        yield from (Path(file).expanduser() for file in (source.prompt_file, source.system_prompt_file) if file)
    yield from _data_paths(settings)


def _data_paths(settings: Settings) -> Iterator[Path]:
    for source in sources_of(settings, "train") + sources_of(settings, "validation"):
        if source.kind == "hub" or (source.kind == "files" and settings.data.fast_cache_load):
            continue  # the job reads only a cache
        files = source.files()
        if source.local.is_dir():
            yield source.local
        elif source.kind == "files" and len(files) > 1:  # a glob may match thousands
            yield from {file.parent for file in files}
        yield from files


def _with_link_targets(path: Path) -> Iterator[Path]:
    """Yields the path, and where its links lead. A link inside a mount leads nowhere unless its target is mounted."""
    path = Path(os.path.abspath(path))
    yield path
    link = next((part for part in (*reversed(path.parents), path) if part.is_symlink()), None)
    if link:
        target = link.parent / link.readlink() / path.relative_to(link)
        # A model's shards link to one folder, which is one mount.
        yield from _with_link_targets(target.parent if target.parent.name == "blobs" else target)
