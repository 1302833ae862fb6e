"""TensorBoard, Weights & Biases and MLflow. Each has a thread of its own, so none can slow or end a run."""

import json
import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Literal

from nemo_rl_lite.config.settings import Settings, leaves
from nemo_rl_lite.driver.tracking.console import warn
from nemo_rl_lite.storage import atomic_files

FORMAT = 1
CLOSING_SECONDS = 60
type Write = Callable[[int, dict[str, float]], None]
type Ending = Literal["FINISHED", "KILLED", "FAILED"]
"""MLflow's words. A run that was asked to stop is killed."""
type Opener = Callable[[Settings, Path, int, Callable[[], Ending]], AbstractContextManager[Write]]
"""From the settings, `output_dir`, the step after which the run goes on, and a way to ask how it has ended."""


class Tracker:
    def __init__(self, name: str, settings: Settings, folder: Path, done: int) -> None:
        self.name, self._queue = name, SimpleQueue[tuple[int, dict[str, float]] | None]()
        self._ending: Ending = "FAILED"
        self._thread = threading.Thread(target=self._serve, args=(settings, folder, done), daemon=True)
        self._thread.start()

    def write(self, step: int, metrics: dict[str, float]) -> None:
        if self._thread.is_alive():
            self._queue.put((step, metrics))

    def close(self, ending: Ending = "FINISHED") -> None:
        self._ending = ending
        self._queue.put(None)
        self._thread.join(CLOSING_SECONDS)
        if self._thread.is_alive():
            warn(f"{self.name} did not finish within {CLOSING_SECONDS} s. metrics.jsonl has every step.")

    def _serve(self, settings: Settings, folder: Path, done: int) -> None:
        try:
            with OPENERS[self.name](settings, folder, done, lambda: self._ending) as write:
                while entry := self._queue.get():
                    write(*entry)
        except Exception as error:
            warn(f"{self.name} failed, and the run goes on without it: {type(error).__name__}: {error}")


@contextmanager
def _tensorboard(_: Settings, folder: Path, done: int, __: Callable[[], Ending]) -> Iterator[Write]:
    from torch.utils.tensorboard import SummaryWriter

    def write(step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    with SummaryWriter(str(folder / "tensorboard"), purge_step=done and done + 1) as writer:
        yield write


@contextmanager
def _wandb(settings: Settings, folder: Path, _: int, ending: Callable[[], Ending]) -> Iterator[Write]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    run = wandb.init(
        id=_run_id(folder / "wandb_run.json", lambda: secrets.token_hex(8)),
        resume="allow",
        project=settings.logger.wandb.project,
        name=settings.logger.wandb.name or folder.name,
        dir=folder,
        config=settings.model_dump(),
        settings=wandb.Settings(console="off", quiet=True, login_timeout=CLOSING_SECONDS),
    )
    try:
        run.define_metric("*", step_metric="step")  # its own counter would drop the steps that a resume takes again
        yield lambda step, metrics: run.log({"step": step, **metrics})
    finally:
        run.finish(exit_code=int(ending() != "FINISHED"))


@contextmanager
def _mlflow(settings: Settings, folder: Path, _: int, ending: Callable[[], Ending]) -> Iterator[Write]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from filelock import FileLock
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    own = settings.logger.mlflow

    def create() -> str:
        found = client.get_experiment_by_name(own.experiment_name)
        experiment = found.experiment_id if found else client.create_experiment(own.experiment_name)
        created = client.create_run(experiment, run_name=own.run_name or folder.name).info.run_id
        client.log_batch(created, params=[Param(key, f"{settings.at(key)!s:.500}") for key in leaves()])
        return created

    def write(step: int, metrics: dict[str, float]) -> None:
        now = int(1000 * time.time())
        client.log_batch(run, [Metric(re.sub(r"[^\w./ -]", "_", key), x, now, step) for key, x in metrics.items()])

    with FileLock(folder.parent / ".mlflow.lock"):  # a sweep's points would each create the experiment
        client = MlflowClient(own.tracking_uri)
        run = _run_id(folder / "mlflow_run.json", create)
    client.update_run(run, "RUNNING")
    yield write
    client.set_terminated(run, ending())


def _run_id(file: Path, create: Callable[[], str]) -> str:
    """Stored, so that a resumed run continues its curve."""
    if not file.exists():
        atomic_files.write_text(file, json.dumps({"format": FORMAT, "id": create()}))
    return json.loads(file.read_bytes())["id"]


OPENERS: dict[str, Opener] = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
