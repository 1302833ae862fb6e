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
_NOT_IN_MLFLOW_NAMES = re.compile(r"[^\w./ -]")

type Write = Callable[[int, dict[str, float]], None]
type RunStatus = Literal["FINISHED", "KILLED", "FAILED"]
"""How a run has ended, in MLflow's words. One that was asked to stop is killed."""
type Opener = Callable[[Settings, Path, int, Callable[[], RunStatus]], AbstractContextManager[Write]]
"""From the settings, `output_dir`, the step after which the run goes on, and a way to ask how it has ended."""


class Tracker:
    """One of `OPENERS`, fed through a queue. If it fails, the run gets a warning and goes on."""

    def __init__(self, name: str, settings: Settings, folder: Path, start_step: int) -> None:
        self.name = name
        self._queue = SimpleQueue[tuple[int, dict[str, float]] | None]()
        self._status: RunStatus = "FAILED"
        self._thread = threading.Thread(target=self._serve, args=(settings, folder, start_step), daemon=True)
        self._thread.start()

    def write(self, step: int, metrics: dict[str, float]) -> None:
        if self._thread.is_alive():
            self._queue.put((step, metrics))

    def close(self, status: RunStatus = "FINISHED") -> None:
        self._status = status
        self._queue.put(None)
        self._thread.join(CLOSING_SECONDS)
        if self._thread.is_alive():
            warn(f"{self.name} did not finish within {CLOSING_SECONDS} s. metrics.jsonl has every step.")

    def _serve(self, settings: Settings, folder: Path, start_step: int) -> None:
        try:
            with OPENERS[self.name](settings, folder, start_step, lambda: self._status) as write:
                for step, metrics in iter(self._queue.get, None):
                    write(step, metrics)
        except Exception as error:
            warn(f"{self.name} failed, and the run goes on without it: {type(error).__name__}: {error}")


@contextmanager
def _tensorboard(_: Settings, folder: Path, start_step: int, __: Callable[[], RunStatus]) -> Iterator[Write]:
    from torch.utils.tensorboard import SummaryWriter

    def write(step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    first_repeated_step = start_step + 1 if start_step else 0
    with SummaryWriter(str(folder / "tensorboard"), purge_step=first_repeated_step) as writer:
        yield write


@contextmanager
def _wandb(settings: Settings, folder: Path, _: int, status: Callable[[], RunStatus]) -> Iterator[Write]:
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
        run.finish(exit_code=0 if status() == "FINISHED" else 1)


@contextmanager
def _mlflow(settings: Settings, folder: Path, _: int, status: Callable[[], RunStatus]) -> Iterator[Write]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from filelock import FileLock
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    config = settings.logger.mlflow

    def create_run() -> str:
        experiment = client.get_experiment_by_name(config.experiment_name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(config.experiment_name)
        new_id = client.create_run(experiment_id, run_name=config.run_name or folder.name).info.run_id
        client.log_batch(new_id, params=[Param(key, f"{settings.at(key)!s:.500}") for key in leaves()])
        return new_id

    def write(step: int, metrics: dict[str, float]) -> None:
        now = int(1000 * time.time())
        batch = [Metric(_NOT_IN_MLFLOW_NAMES.sub("_", name), value, now, step) for name, value in metrics.items()]
        client.log_batch(run_id, batch)

    with FileLock(folder.parent / ".mlflow.lock"):  # a sweep's points would each create the experiment
        client = MlflowClient(config.tracking_uri)
        run_id = _run_id(folder / "mlflow_run.json", create_run)
    client.update_run(run_id, "RUNNING")
    yield write
    client.set_terminated(run_id, status())


def _run_id(file: Path, create: Callable[[], str]) -> str:
    """Returns the tracker's id for this run. It is stored, so that a resumed run continues its curve."""
    if not file.exists():
        atomic_files.write_text(file, json.dumps({"format": FORMAT, "id": create()}))
    return json.loads(file.read_bytes())["id"]


OPENERS: dict[str, Opener] = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
