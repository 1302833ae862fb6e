"""The Ray actor around a Worker. Importing this is quick; the actor itself imports torch."""

import importlib
import os
import socket
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from nemo_rl_lite.errors import RunError, UserError, WorkerError
from nemo_rl_lite.garbage_collector import exempt_from_collection
from nemo_rl_lite.hidden_modules import UNUSED_BY_WORKERS, hiding_modules
from nemo_rl_lite.launch.ray import heartbeat
from nemo_rl_lite.launch.ray.packed_calls import unpack
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight.memory import what_to_lower

OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate")


@dataclass(frozen=True)
class Role:
    """How messages and log files name a world's ranks."""

    title: str
    log_name: str

    def log_file(self, folder: Path, rank: int) -> Path:
        return folder / f"{self.log_name}_{rank}.log"


TRAINER = Role("Worker", "worker")


class Actor:
    """The process of one rank. The driver calls `start`, then `build`, and then `call` any number of times."""

    worker: Any = None

    def gpu(self) -> str | None:
        """Returns the GPU that Ray has given this actor, if any."""
        return next(map(str, ray.get_gpu_ids()), None)

    def start(self, plan: Plan, rank: int, heartbeat_key: str, log_folder: Path, role: Role, gpu: str | None) -> None:
        """Does all that needs neither the other ranks nor the model's weights. A scorer's `gpu` is a trainer's."""
        self.plan = plan
        self.rank = rank
        self.title = f"{role.title} {rank}"
        _redirect_output(role.log_file(log_folder, rank))
        heartbeat.HeartbeatThread(heartbeat_key, heartbeat.interval_seconds(plan), self._saving_progress).start()
        if plan.device == "cpu":
            os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron's small compiled helpers would need a C++ compiler
        else:
            # Ray does not always set this: RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES turns that off.
            assert gpu
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        self._import_worker()

    def free_address(self) -> str:
        """Returns an address on this node at which the ranks can rendezvous."""
        ip = ray.util.get_node_ip_address()
        with socket.create_server((ip, 0)) as probe:
            return f"tcp://{ip}:{probe.getsockname()[1]}"

    def build(self, rendezvous: str, model_folder: Path) -> None:
        from nemo_rl_lite.worker.worker import worker_class

        _choose_gloo_interface()
        self.worker = self._guarded("start-up", worker_class(self.plan), self.plan, self.rank, rendezvous, model_folder)

    def call(self, wants_result: bool, packed: bytes, *resolved: Any) -> Any:
        call = unpack(wants_result, packed, resolved)
        return self._guarded(call.method, call.run, self.worker)

    def _saving_progress(self) -> object:
        return self.worker.saving_progress() if self.worker else None

    def _import_worker(self) -> None:
        try:
            with exempt_from_collection(), hiding_modules(UNUSED_BY_WORKERS):
                importlib.import_module("nemo_rl_lite.worker.worker").worker_class(self.plan)
                if self.plan.model.rope_needs_transformers:
                    importlib.import_module("transformers.models.auto.modeling_auto")  # reading a config would, later
        except (OSError, ImportError, RuntimeError) as error:
            if "transformer_engine" not in traceback.format_exc():
                raise
            raise UserError(
                f"Transformer Engine is installed but does not load: {error}\nIt needs cuBLAS 13.2 or later and the "
                "torch that it was built for. Run `python -m nemo_rl_lite.add_transformer_engine`, or uninstall it."
            ) from None

    def _guarded(self, task: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Sends errors back as text: the driver would need to import torch to unpickle some of them."""
        try:
            return function(*arguments)
        except (UserError, RunError):
            raise
        except Exception as error:
            if _is_out_of_memory(error):
                key, value = what_to_lower(self.plan, "sampling" if task == "sample" else "training")
                raise RunError(f"{self.title} ran out of memory in {task}. Try {key}={value}.\n{error}") from None
            raise WorkerError(f"{self.title} failed in {task}:\n{traceback.format_exc()}") from None


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(message in str(error) for message in OUT_OF_MEMORY_MESSAGES)


def _redirect_output(log_file: Path) -> None:
    if not log_file.parent.is_dir():
        output_dir = log_file.parent.parent
        raise UserError(f"The node {socket.gethostname()} does not see {output_dir}. output_dir must be shared.")
    with log_file.open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)


def _choose_gloo_interface() -> None:
    """Gives Gloo the interface that Ray uses. It would go by the host's name, which often stands for loopback."""
    import psutil

    ip = ray.util.get_node_ip_address()
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == ip for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
