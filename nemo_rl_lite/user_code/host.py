"""The processes of one node, as an event loop sees them."""

import asyncio
import multiprocessing
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from multiprocessing.reduction import send_handle
from typing import Any, Protocol

from nemo_rl_lite.errors import RunError
from nemo_rl_lite.user_code import fork_server
from nemo_rl_lite.user_code.messages import HEADER, ProcessLost, framed

CONTEXT = multiprocessing.get_context("spawn")
"""For the fork server itself. A fork of the driver would copy the locks of Ray's threads."""


class Host(Protocol):
    """Runs processes on one node, which may be another. Calls and results are pickles, which it never opens."""

    async def start(self) -> int:
        """Returns the id of a new process."""

    async def call(self, pid: int, payload: bytes, timeout: float | None) -> bytes:
        """Raises `TimeoutError`, after which the call may still be running, or `ProcessLost`."""

    async def interrupt(self, pid: int) -> None:
        """Ends the process's running calls."""

    async def end(self, pid: int) -> None:
        """Kills the process and all that it has started."""


class LocalHost(Host):
    """The `Host` of this node. Its processes are forks of one that has called `prepare`."""

    def __init__(self, prepare: Callable[[], object]) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each process takes a socket
        self._control, theirs = CONTEXT.Pipe()
        self._server = CONTEXT.Process(target=fork_server.serve, args=(theirs, prepare))
        self._server.start()
        theirs.close()
        self._control_lock = asyncio.Lock()
        self._is_ready = False
        self._start_error: str | None = None
        self._channels: dict[int, _Channel] = {}

    def close(self) -> None:
        """Returns once no process is left. The event loop must have stopped using this host."""
        for channel in self._channels.values():
            with suppress(OSError):  # its process has died
                channel.socket.shutdown(socket.SHUT_RDWR)
        self._control.close()
        self._server.join()

    async def start(self) -> int:
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                pid = await self._ask("fork", passed=theirs)
            if isinstance(pid, OSError):
                raise RunError(f"No process could be started for your code: {pid}. Try a lower env.max_concurrency.")
            self._channels[pid] = _Channel(ours, *await asyncio.open_unix_connection(sock=ours))
        except BaseException:
            ours.close()  # if the process has started, this ends it
            raise
        return pid

    async def call(self, pid: int, payload: bytes, timeout: float | None) -> bytes:
        channel = self._channels.get(pid)
        if not channel:
            raise ProcessLost("Its process had been ended.")
        answer = await channel.exchange(payload, timeout)
        if answer is None:
            raise ProcessLost(f"Its process ended with status {await self._ended(pid, channel)}.")
        return answer

    async def interrupt(self, pid: int) -> None:
        channel = self._channels.get(pid)
        if channel and not channel.ending:
            await self._ask("interrupt", pid)

    async def end(self, pid: int) -> None:
        channel = self._channels.get(pid)
        if channel:
            await self._ended(pid, channel)
            self._channels.pop(pid, None)

    async def _ended(self, pid: int, channel: "_Channel") -> int:
        """Ends the process, once however many ask, and returns its exit status."""
        if not channel.ending:
            channel.ending = asyncio.ensure_future(self._ask("end", pid))
            channel.ending.add_done_callback(lambda _: channel.close())
        return await asyncio.shield(channel.ending)

    async def _ask(self, method: str, *arguments: Any, passed: socket.socket | None = None) -> Any:
        """Makes a call on the fork server. It is finished even if the caller is cancelled, to keep answers in step."""
        await self._control_lock.acquire()
        exchange = asyncio.ensure_future(self._exchange(method, arguments, passed.dup() if passed else None))
        exchange.add_done_callback(lambda _: self._control_lock.release())
        return await asyncio.shield(exchange)

    async def _exchange(self, method: str, arguments: tuple[Any, ...], passed: socket.socket | None) -> Any:
        try:
            if not self._is_ready:
                self._start_error = await self._receive()
                self._is_ready = True
            if self._start_error:
                raise RunError(f"Your code does not load on {socket.gethostname()}: {self._start_error}")
            self._control.send((method, arguments))
            if passed:
                send_handle(self._control, passed.fileno(), self._server.pid)
            return await self._receive()
        except (EOFError, ConnectionError):
            raise RunError(f"The process that starts your code on {socket.gethostname()} has died.") from None
        finally:
            if passed:
                passed.close()

    async def _receive(self) -> Any:
        loop = asyncio.get_running_loop()
        is_readable = asyncio.Event()
        loop.add_reader(self._control, is_readable.set)
        try:
            await is_readable.wait()
        finally:
            loop.remove_reader(self._control)
        return self._control.recv()


class _Channel:
    """The socket to one process, which may have many calls in flight."""

    def __init__(self, ours: socket.socket, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.socket = ours
        self.ending: asyncio.Future[int] | None = None
        self._writer = writer
        self._numbers = count()
        self._waiting: dict[int, asyncio.Future[bytes | None]] = {}
        self._reading = asyncio.ensure_future(self._read(reader))

    async def exchange(self, payload: bytes, timeout: float | None) -> bytes | None:
        """Returns the answer, or None if the process has gone."""
        if self._reading.done() or self._writer.is_closing():
            return None
        number = next(self._numbers)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        self._writer.write(framed(number, payload))
        try:
            await asyncio.wait([answer], timeout=timeout)
            if not answer.done():  # it may have come while the loop was busy, and not be read yet
                await asyncio.wait([answer], timeout=0.01)
        finally:
            del self._waiting[number]
        if not answer.done():
            raise TimeoutError
        return answer.result()

    def close(self) -> None:
        self._writer.transport.abort()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                number, size = HEADER.unpack(await reader.readexactly(HEADER.size))
                payload = await reader.readexactly(size)
                if number in self._waiting:
                    self._waiting[number].set_result(payload)
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_result(None)
