"""The driver's hold on the processes that run users' code, and the event loop from which it calls them."""

import asyncio
import os
import pickle
import threading
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, Self

from nemo_rl_lite.config.env import EnvConfig
from nemo_rl_lite.driver.worker_group import WorkerGroup
from nemo_rl_lite.environments import instance
from nemo_rl_lite.environments.definition import definitions_of
from nemo_rl_lite.rewards import calls
from nemo_rl_lite.rewards.judge import Judge
from nemo_rl_lite.rewards.reward import rewards_of
from nemo_rl_lite.user_code.host import Host, LocalHost
from nemo_rl_lite.user_code.messages import CallFailed, ProcessLost

MAX_DEFAULT_PROCESSES = 16
DEFAULT_CONCURRENCY_PER_NODE = 512
BLOCKED_LOOP_SECONDS = 2
"""How long after its time-out an async call may stay silent. Then something blocks the loop that should cancel it."""

CALL_ERRORS = (CallFailed, ProcessLost, TimeoutError)


class Process:
    """One process on a host. It starts with its first call, and again after it has been ended."""

    def __init__(self, host: Host, load: Callable[[], object] | None = None) -> None:
        self.host = host
        self._load = load
        self._pid: int | None = None
        self._starting = asyncio.Lock()

    async def start(self) -> int:
        async with self._starting:
            if self._pid is None:
                pid = await self.host.start()
                try:
                    if self._load:
                        await self._call(pid, self._load, (), timeout=None)
                except BaseException:
                    await self.host.end(pid)
                    raise
                self._pid = pid
            return self._pid

    async def call(self, function: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
        """Raises one of `CALL_ERRORS`. After a time-out the process is still in the call."""
        return await self._call(await self.start(), function, arguments, timeout)

    async def call_or_end(self, function: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
        """Like `call`, but a process that does not answer is ended."""
        pid = await self.start()
        try:
            return await self._call(pid, function, arguments, timeout)
        except (ProcessLost, TimeoutError, asyncio.CancelledError):
            if pid == self._pid:
                await self.end()
            raise

    async def interrupt(self) -> None:
        if self._pid is not None:
            await self.host.interrupt(self._pid)

    async def end(self) -> None:
        pid = self._pid
        self._pid = None
        if pid is not None:
            await self.host.end(pid)

    async def _call(self, pid: int, function: Any, arguments: tuple[Any, ...], timeout: float | None) -> Any:
        result = pickle.loads(await self.host.call(pid, pickle.dumps((function, arguments)), timeout))
        if isinstance(result, CallFailed):
            raise result
        return result


class ProcessPool:
    """Use it as a context manager. Its coroutines must run on its own loop, which `submit` and `run` reach.

    A blocking function takes one of `env.num_workers` processes for each call. An async function has one process, in
    which its calls run side by side. An episode's environment has a process of its own.
    """

    def __init__(self, config: EnvConfig, nodes: int = 1) -> None:
        self.config = config
        self.max_concurrency = config.max_concurrency or DEFAULT_CONCURRENCY_PER_NODE * nodes
        half_the_cores = max(1, len(os.sched_getaffinity(0)) // 2)
        self._workers_per_node = config.num_workers or min(half_the_cores, MAX_DEFAULT_PROCESSES)
        # Rewards and tools are imported after the fork, since their modules may start CUDA, which no fork survives.
        self._import_environments = partial(instance.import_all, list(definitions_of(config).values()))
        self._load = partial(calls.load_all, list(rewards_of(config).values()), config.tools)
        self._local_host = LocalHost(self._import_environments)
        self._local_workers = self._workers_on(self._local_host)
        self._use([self._local_host], self._local_workers)
        self._async_processes: dict[str, Process] = {}
        self._async_slots = asyncio.Semaphore(self.max_concurrency)
        self._episode_slots = asyncio.Semaphore(self.max_concurrency)

        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        self._warm_up(self._local_workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.run(self._shut_down())
        finally:
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
            self._local_host.close()
            self.loop.close()

    def submit[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def run[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return self.submit(coroutine).result()

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.config.judge, self.config.timeout_seconds, self.max_concurrency)

    @contextmanager
    def on_nodes_of(self, workers: WorkerGroup) -> Iterator[None]:
        """Within, processes also start on the workers' other nodes, if the settings allow it."""
        config = self.config
        if not (bool(config.environment) if config.on_all_nodes is None else config.on_all_nodes):
            yield
            return
        with workers.other_hosts(self._import_environments) as hosts:
            remote_workers = [process for host in hosts for process in self._workers_on(host)]
            self._use([self._local_host, *hosts], self._local_workers + remote_workers)
            self._warm_up(remote_workers)
            try:
                yield
            finally:
                self._use([self._local_host], self._local_workers)

    @asynccontextmanager
    async def worker(self) -> AsyncIterator[Process]:
        """Waits for a process in which nothing else runs."""
        async with self._worker_slots:
            process = self._idle_workers.popleft()
            try:
                yield process
            finally:
                self._idle_workers.append(process)

    async def call_async(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs `function`, which calls the user's async function `name`, beside the other calls of that."""
        process = self._async_processes.setdefault(name, Process(self._local_host, self._load))
        limit = self.config.timeout_seconds
        async with self._async_slots:
            try:
                patience = limit + BLOCKED_LOOP_SECONDS
                result = await process.call_or_end(calls.within, limit, function, *arguments, timeout=patience)
            except TimeoutError:
                raise ProcessLost("It blocks its event loop, on which its other calls run too.") from None
        if isinstance(result, TimeoutError):
            raise result
        return result

    @asynccontextmanager
    async def episode_process(self) -> AsyncIterator[Process]:
        """Waits until fewer than `env.max_concurrency` are open. The process is new, and ends afterwards."""
        async with self._episode_slots:
            host = min(self._hosts, key=self._episodes_on.__getitem__)
            self._episodes_on[host] += 1
            process = Process(host)
            try:
                yield process
            finally:
                self._episodes_on[host] -= 1
                await process.end()

    def explain(self, error: BaseException) -> str:
        if isinstance(error, TimeoutError):
            return f"It took longer than env.timeout_seconds={self.config.timeout_seconds:g}."
        return str(error)

    def _workers_on(self, host: Host) -> list[Process]:
        return [Process(host, self._load) for _ in range(self._workers_per_node)]

    def _use(self, hosts: Sequence[Host], workers: Sequence[Process]) -> None:
        self._hosts = hosts
        self._episodes_on: Counter[Host] = Counter()
        self._idle_workers = deque(workers)
        self._worker_slots = asyncio.Semaphore(len(workers))

    def _warm_up(self, workers: Sequence[Process]) -> None:
        """Starts the processes while the model loads. One that fails now is tried again by its first call."""
        if rewards_of(self.config) or self.config.tools:
            for process in workers:
                self.submit(process.start())

    async def _shut_down(self) -> None:
        if "judge" in vars(self):
            await self.judge.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        with suppress(Exception):  # the fork server may have died, and then its processes have too
            for process in (*self._local_workers, *self._async_processes.values()):
                await process.end()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
