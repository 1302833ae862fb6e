"""Workers in processes of their own, so that a crash or a hang ends one check and not the rest."""

import multiprocessing
import os
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

from nemo_rl_lite.driver.samplers.launcher import SamplerLauncher
from nemo_rl_lite.driver.worker_group import WorkerGroup
from nemo_rl_lite.errors import WorkerError
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.interfaces import Call

TIMEOUT_SECONDS = 150
"""For one check on one model, with the compiling of its kernels."""
FORKS = multiprocessing.get_context("forkserver")


class Processes:
    """A process for each of the environments, in which functions can be called. Their output goes to `log`."""

    def __init__(self, environments: Sequence[Mapping[str, str]], log: Path) -> None:
        self.log = log
        self.pipes = []
        self.processes = []
        for environment in environments:
            ours, theirs = FORKS.Pipe()
            process = FORKS.Process(target=_serve, args=(theirs, dict(environment), log), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        self.deadline = time.monotonic() + TIMEOUT_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
            process.join()

    def run(self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Calls the function in every process, each with its own arguments."""
        indices = range(len(self.pipes))
        for index, own_arguments in zip(indices, arguments, strict=True):
            self.send(index, function, own_arguments)
        results: dict[int, Any] = {}
        while len(results) < len(indices):
            results |= self.receive([index for index in indices if index not in results])
        return [results[index] for index in indices]

    def send(self, index: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        with self._explaining_death():
            self.pipes[index].send((function, arguments))

    def receive(self, indices: Collection[int]) -> dict[int, Any]:
        """Waits until one of these processes has answered, and returns the answers by index."""
        index_of = {self.pipes[index]: index for index in indices}
        ready: list[Any] = wait(list(index_of), max(0, self.deadline - time.monotonic()))
        if not ready:
            raise WorkerError(f"It did not end within {TIMEOUT_SECONDS} s.")
        results = {}
        with self._explaining_death():
            for pipe in ready:
                error, result = pipe.recv()
                if error:
                    raise WorkerError(error)
                results[index_of[pipe]] = result
        return results

    @contextmanager
    def _explaining_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            output = self.log.read_text(errors="replace")[-2000:] if self.log.exists() else ""
            raise WorkerError(f"{output}\nIts process died.") from None


class LocalSamplers(SamplerLauncher):
    """Samplers on this machine, each of which builds itself in its first call."""

    def __init__(self, open_sampler: Callable[[int], AbstractContextManager[WorkerGroup]], scratch: Path) -> None:
        self._open_sampler = open_sampler
        self._scratch = scratch
        self._stacks: dict[int, ExitStack] = defaultdict(ExitStack)

    def start(self, index: int) -> WorkerGroup:
        return self._stacks[index].enter_context(self._open_sampler(index))

    def wait_until_built(self, index: int) -> None:
        pass

    def kill(self, index: int) -> None:
        self._stacks[index].close()

    def meeting_address(self) -> str:
        return f"file://{tempfile.mkdtemp(dir=self._scratch)}/meet"


class LocalWorkers(Processes, WorkerGroup):
    """Workers on these GPUs, which ranks share if there are too few."""

    def __init__(self, plan: Plan, gpus: Sequence[str], scratch: Path, first_worker: int = 0) -> None:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        ranks = range(plan.layout.world_size)
        WorkerGroup.__init__(self, len(ranks))
        environments = [gpu_environment(first_worker + rank, plan.total_workers, gpus) for rank in ranks]
        Processes.__init__(self, environments, folder / "log")
        if plan.samplers:
            sampler = plan.samplers.plan
            self.sampler_launcher = LocalSamplers(
                lambda index: LocalWorkers(sampler, gpus, scratch, self.size + index * sampler.layout.world_size),
                folder,
            )
        self._start = [(plan, rank, f"file://{folder}/meet", Path(plan.model_name)) for rank in ranks]

    def apply(self, function: Callable[..., Any]) -> list[Any]:
        """Runs `function(worker)` on every rank."""
        return self.run(_on_worker, [(start, function) for start in self._start])

    def _send(self, rank: int, call: Call) -> None:
        self.send(rank, _on_worker, (self._start[rank], call.run))

    def _receive(self, ranks: Collection[int]) -> dict[int, Any]:
        return self.receive(ranks)


def gpu_environment(rank: int, ranks: int, gpus: Sequence[str]) -> dict[str, str]:
    if not gpus:
        return {}
    environment = {"CUDA_VISIBLE_DEVICES": gpus[rank % len(gpus)]}
    if ranks > len(gpus):  # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts
        environment |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1"}
    return environment


_worker: Any = None


def _on_worker(start: tuple[Any, ...], function: Callable[[Any], Any]) -> Any:
    from nemo_rl_lite.worker.worker import Worker

    global _worker
    _worker = _worker or Worker(*start)
    return function(_worker)


def _serve(pipe: Connection, environment: dict[str, str], log: Path) -> None:
    os.environ.update(environment)
    with log.open("a") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((None, function(*arguments)))
        except Exception:
            pipe.send((traceback.format_exc(), None))
