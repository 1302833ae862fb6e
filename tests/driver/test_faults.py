"""A fault at each step of saving, pruning and exporting costs no user's file and no whole checkpoint."""

import os
import random
import re
import shutil
import signal
from contextlib import contextmanager, nullcontext

import pytest
import torch

from nemo_rl_lite.driver.run import run
from nemo_rl_lite.errors import RunError, UserError
from nemo_rl_lite.storage import checksums, manifest
from tests import faults
from tests.faults import KINDS, USERS_TEXT, Fault, Killed
from tests.jobs import SFT, Job
from tests.ranks import Ranks
from tests.tiny import save_tiny_model, weights_in

SETTINGS = SFT | {"checkpointing.save_period": 1, "checkpointing.keep_top_k": 1}
TARGETS = ("hf", "hf/late.txt", "checkpoints/step_1/late.txt", "checkpoints/step_2", "checkpoints/step_2/late.txt")
USERS_FILES = ("notes.txt", ".paper.draft", "hf/README.md", "hf/evals/result.json", "checkpoints/ideas.txt")


class Trial:
    """A finished run of one step gets a second: it resumes, saves, prunes the first, and replaces its export."""

    def __init__(self, job, ranks):
        self.job = job
        self.ranks = ranks
        self.plan = job.plan(SETTINGS)
        self.start = job.named("start").run(SETTINGS, {"sft.max_num_steps": 1}).folder
        self.link_target = job.folder.parent / "mine"
        self.link_target.mkdir()
        for file in (self.link_target / "work.txt", *(self.start / name for name in USERS_FILES)):
            file.parent.mkdir(exist_ok=True)
            file.write_text(USERS_TEXT)
        self.final_weights = weights_in(job.named("unbroken").run(SETTINGS).folder / "hf")

    def resume(self):
        """Runs on the one worker that serves every trial, as a resume replaces all of its state."""
        run(self.plan, contextmanager(lambda *_: (yield lambda _: nullcontext(self.ranks))))

    def run_with_fault(self, side, kind, at, targets=()):
        shutil.rmtree(self.job.folder, ignore_errors=True)
        shutil.copytree(self.start, self.job.folder)
        arm = faults.arm if side == "driver" else self._arm_worker
        arm(Fault(self.job.folder, kind, at, os.getpid(), targets))
        usual = signal.signal(signal.SIGTERM, faults.die)  # as by default, until the run takes the signal over
        try:
            self.resume()
            assert self.is_done()
        except (RunError, UserError, Killed) as error:
            assert "Traceback" not in str(error) or kind == "kill"
        finally:
            fault = arm(None)
            signal.signal(signal.SIGTERM, usual)
        return fault

    def _arm_worker(self, fault):
        [previous] = self.ranks.apply(lambda _: faults.arm(fault))
        return previous

    def is_done(self):
        exported = weights_in(self.job.folder / "hf")
        return all(torch.equal(exported[name], weight) for name, weight in self.final_weights.items())

    def check(self, fault):
        folder = self.job.folder
        assert [file.read_text() for file in self.link_target.iterdir()] == [USERS_TEXT]
        users_paths = [path for path in folder.rglob("*") if path.is_symlink() or _holds_users_text(path)]
        assert len(users_paths) == len(USERS_FILES) + len(fault.planted), users_paths
        whole = [path for path in folder.glob("checkpoints/step_*") if (path / manifest.CHECKSUMS).exists()]
        assert whole and not any(map(checksums.first_damaged, whole))
        assert any(manifest.is_ours(path) for path in folder.glob("*hf*") if not path.name.endswith(".draft"))

    def recover(self, fault):
        """Once the user has moved what is in the way, the same command ends well and leaves nothing behind."""
        folder = self.job.folder
        for path in fault.planted:
            if path.is_symlink() or path.is_file():
                path.unlink()
                if path.parent.name.startswith("step_") and not any(path.parent.iterdir()):
                    path.parent.rmdir()
        self.resume()
        assert self.is_done() and [line["step"] for line in self.job.lines()] == [1, 2]
        assert not [path for path in folder.rglob(".*") if path.suffix in (".draft", ".replaced")][1:]
        if not fault.planted:
            assert all((folder / name).read_text() == USERS_TEXT for name in USERS_FILES)


def _holds_users_text(path):
    return path.is_file() and path.stat().st_size == len(USERS_TEXT) and path.read_text() == USERS_TEXT


@pytest.mark.parametrize("kinds_per_step", [1, pytest.param(len(KINDS), marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("side", ["driver", "worker"])
def test_a_fault_at_any_step_loses_nothing(rows, tmp_path, side, kinds_per_step):
    # Saving and loading take time for each tensor, and this model has the fewest.
    job = Job(save_tiny_model("llama", tmp_path / "model", num_hidden_layers=1), rows, tmp_path / "run")
    chooser = random.Random(0)
    with Ranks(job.plan(SETTINGS), job.model) as ranks:
        trial = Trial(job, ranks)
        steps = trial.run_with_fault(side, "error", 0).seen
        assert len(steps) > 8 and any("rename" in step for step in steps)
        for at, step in enumerate(steps, 1):
            # What gives or takes a folder's name meets every kind.
            is_crucial = re.fullmatch(r"os.rename .*/\.?(hf|step_\d)(\.draft|\.replaced)?", step)
            for kind in chooser.sample(KINDS, len(KINDS) if is_crucial else kinds_per_step):
                if (side, kind) == ("worker", "kill"):
                    kind = "full disk"  # which likewise stops all further writing, and spares the shared worker
                print(f"{kind} before {step}")
                fault = trial.run_with_fault(side, kind, at, tuple(chooser.sample(TARGETS, 2)))
                trial.check(fault)
                trial.recover(fault)
