"""Hosts for users' code on the other nodes of a run: one Ray actor on each, which forwards to a `LocalHost` there."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_rl_lite.errors import RunError, WorkerLost
from nemo_rl_lite.user_code.host import Host, LocalHost
from nemo_rl_lite.user_code.messages import ProcessLost

MAX_CALLS_IN_FLIGHT = 100_000
"""Ray would hold back calls beyond 1,000. It is `env.max_concurrency` that limits them."""
CLOSE_SECONDS = 30


class HostActor:
    """It returns the errors that a `Host` raises, since Ray would wrap them."""

    def __init__(self, prepare: Callable[[], object], working_directory: str) -> None:
        if os.path.isdir(working_directory):  # a submitted job has a copy of its own on each node
            os.chdir(working_directory)
        self._host = LocalHost(prepare)

    async def forward(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self._host, method)(*arguments)
        except (TimeoutError, ProcessLost, RunError) as error:
            return error

    async def close(self) -> None:
        self._host.close()


class RayHost(Host):
    """The driver's handle on a `HostActor`."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def start(self) -> int:
        return await self._forward("start")

    async def call(self, pid: int, payload: bytes, timeout: float | None) -> bytes:
        return await self._forward("call", pid, payload, timeout)

    async def interrupt(self, pid: int) -> None:
        await self._forward("interrupt", pid)

    async def end(self, pid: int) -> None:
        await self._forward("end", pid)

    async def _forward(self, method: str, *arguments: Any) -> Any:
        try:
            result = await self._actor.forward.remote(method, *arguments)
        except ray.exceptions.RayActorError as error:
            raise WorkerLost(f"A node that runs your environments or rewards has gone: {error}") from None
        if isinstance(result, Exception):
            raise result
        return result


@contextmanager
def hosts_on(nodes: Sequence[str], prepare: Callable[[], object]) -> Iterator[list[Host]]:
    """Opens a host on each of these nodes, by Ray's ids, except the driver's."""
    actor_class: Any = ray.remote(num_cpus=0, max_concurrency=MAX_CALLS_IN_FLIGHT)(HostActor)  # type: ignore[call-overload]
    actors = []
    for node in sorted(set(nodes) - {ray.get_runtime_context().get_node_id()}):
        strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        actors.append(actor_class.options(scheduling_strategy=strategy).remote(prepare, os.getcwd()))
    try:
        yield [RayHost(actor) for actor in actors]
    finally:
        with suppress(ray.exceptions.RayError):  # a fork server also cleans up if its actor is killed
            ray.get([actor.close.remote() for actor in actors], timeout=CLOSE_SECONDS)
        for actor in actors:
            ray.kill(actor)
