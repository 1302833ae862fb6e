"""The text of a Slurm job's script."""

import os
import re
import shutil
from pathlib import Path

import pytest

from nemo_rl_lite.errors import UserError
from nemo_rl_lite.launch.slurm.script import script
from tests.jobs import GRPO, SFT

SLURM = {"cluster.launcher": "slurm", "dry_run": True}
CONTAINER = SLURM | {"cluster.slurm.container_image": "image"}


def mounts_in(plan):
    listed = re.search(r"--container-mounts=([^\s']+)", script(plan, submitted=True))[1]
    return [Path(mount.partition(":")[0]) for mount in listed.split(",")]


def test_a_container_sees_all_that_the_settings_name_and_where_their_links_lead(job, model, tmp_path, monkeypatch):
    for name in ("work", "snapshot", "parts", "hub", "templates", "code"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    for file in shutil.copytree(model, tmp_path / "blobs").iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(f"../blobs/{file.name}")
    Path("model").symlink_to(tmp_path / "snapshot")
    parts = [shutil.copy(job.rows, tmp_path / f"parts/{number}.jsonl") for number in range(2)]
    template = shutil.copy(model / "chat_template.jinja", tmp_path / "templates")
    reward = tmp_path / "code/mounted.py"
    reward.write_text("def reward(completions): ...")
    settings = {
        "policy.model_name": "model",
        "policy.tokenizer.name": str(model),
        "policy.tokenizer.chat_template": template,
        "data.train.data_path": str(tmp_path / "parts/*.jsonl"),
        "data.validation.data_path": str(job.rows),
        "env.rewards": [f"{reward}:reward"],
    }
    mounts = mounts_in(job.plan(GRPO, CONTAINER, settings))
    configs = [tmp_path / folder / "config.json" for folder in ("snapshot", "blobs")]
    for path in (*configs, *parts, template, reward, model, job.rows, job.folder, tmp_path / "hub", Path.cwd()):
        assert sum(Path(path).is_relative_to(mount) for mount in mounts) == 1, path


def test_a_path_that_pyxis_cannot_take_is_named(job):
    with pytest.raises(UserError, match=r"cannot mount .*a:b"):
        mounts_in(job.named("a:b").plan(SFT, CONTAINER))


@pytest.mark.parametrize(("megabytes", "asks"), [(1, False), (512000, True)])
def test_memory_is_asked_for_only_where_slurm_knows_the_nodes(job, tmp_path, monkeypatch, megabytes, asks):
    (tmp_path / "sinfo").write_text(f"#!/bin/sh\necho {megabytes}\n")
    (tmp_path / "sinfo").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert ("#SBATCH --mem=" in script(job.plan(SFT, SLURM), submitted=True)) == asks
