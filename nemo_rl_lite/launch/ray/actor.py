"""The Ray actor around a Worker. Importing this is quick; the actor itself imports Megatron."""

import json
import os
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import ray

from nemo_rl_lite.errors import RunError, UserError, WorkerError
from nemo_rl_lite.launch.ray import compat
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight.memory import what_to_lower
from nemo_rl_lite.protocol.interfaces import Call

BEAT_SECONDS = 2


class Actor:
    worker: Any = None

    def start(self, plan: Plan, rank: int, beat_key: str, log_folder: Path) -> None:
        self.plan, self.rank = plan, rank
        if not log_folder.is_dir():
            raise UserError(
                f"The node {socket.gethostname()} does not see {log_folder.parent}. output_dir must be shared."
            )
        with (log_folder / f"worker_{rank}.log").open("a") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        threading.Thread(target=_beat, args=(self, beat_key, threading.get_ident()), daemon=True).start()
        if plan.device == "cpu":
            os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron's small compiled helpers would need a C++ compiler
        else:
            # Ray does not always set this: RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES turns that off.
            [gpu] = ray.get_gpu_ids()
            os.environ["CUDA_VISIBLE_DEVICES"] = str(gpu)
        try:
            import nemo_rl_lite.worker.worker  # noqa: F401
        except (OSError, ImportError, RuntimeError) as error:
            if "transformer_engine" not in traceback.format_exc():
                raise
            raise UserError(
                f"Transformer Engine is installed but does not load: {error}\nIt needs cuBLAS 13.2 or later and the "
                "torch that it was built for. Run `python -m nemo_rl_lite.add_transformer_engine`, or uninstall it."
            ) from None

    def free_address(self) -> str:
        with socket.create_server((ip := ray.util.get_node_ip_address(), 0)) as probe:
            return f"tcp://{ip}:{probe.getsockname()[1]}"

    def build(self, rendezvous: str, model_folder: Path) -> None:
        import psutil

        from nemo_rl_lite.worker.worker import Worker

        # Gloo would go by the host's name, which often stands for loopback.
        ip = ray.util.get_node_ip_address()
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == ip for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        self.worker = self._guarded("start-up", Worker, self.plan, self.rank, rendezvous, model_folder)

    def call(self, method: str, wants_result: bool, *args: Any, **kwargs: Any) -> Any:
        return self._guarded(method, Call(method, args, kwargs, wants_result).run, self.worker)

    def _guarded(self, task: str, function: Any, *arguments: Any) -> Any:
        """Sends errors back as text: the driver would need to import torch to open some of them."""
        try:
            return function(*arguments)
        except (UserError, RunError):
            raise
        except Exception as error:
            if isinstance(error, MemoryError) or any(
                sign in str(error) for sign in ("out of memory", "can't allocate")
            ):
                key, value = what_to_lower(self.plan, "sampling" if task == "sample" else "training")
                raise RunError(f"Worker {self.rank} ran out of memory in {task}. Try {key}={value}.\n{error}") from None
            raise WorkerError(f"Worker {self.rank} failed in {task}:\n{traceback.format_exc()}") from None


def _beat(actor: Actor, key: str, main_thread: int) -> None:
    """Tells the driver whether the main thread has left its call or a checkpoint has grown, and where it is."""
    beats, moves, last, saved = 0, 0, None, None
    while True:
        moves += saved != (saved := actor.worker and actor.worker.saving_progress())
        frame = sys._current_frames()[main_thread]
        # The mark tells this call from a later one that takes the same address, and keeps none of its tensors alive.
        beats, moves, last = beats + 1, moves + (frame.f_trace is None or frame.f_trace is not last), frame.f_trace
        if last is None:
            frame.f_trace = last = lambda *_: None
        place = "".join(traceback.format_stack(frame, limit=3))
        del frame
        compat.kv_put(key, json.dumps([beats, moves, place]))
        time.sleep(BEAT_SECONDS)
