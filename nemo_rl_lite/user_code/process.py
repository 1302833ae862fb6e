"""The life of one process: it takes calls from its host until the socket closes.

A blocking function runs in the main thread and outside the event loop, so it may set alarms or start a loop of its own.
Coroutines share one loop, which also runs between calls, because users' clients keep their connections alive on it.
"""

import asyncio
import inspect
import pickle
import signal
import socket
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from nemo_rl_lite.user_code.messages import HEADER, CallFailed, framed

INTERRUPT = signal.SIGRTMIN
"""Ends the calls that are running, and leaves the process ready for another."""

when_abandoned: list[Callable[[], object]] = []
"""Called if the host goes away without ending this process, as when the driver is killed."""


class Interrupted(BaseException):
    """Raised within a call that has taken too long, or whose run is ending."""


def serve(connection: socket.socket) -> None:
    server = _Server(connection)
    signal.signal(INTERRUPT, server.interrupt)
    with suppress(EOFError, ConnectionError):
        while True:
            try:
                server.take_call()
            except Interrupted:
                server.cancel_calls()
    signal.signal(INTERRUPT, signal.SIG_IGN)
    server.cancel_calls()
    for function in when_abandoned:
        result = function()
        if inspect.isawaitable(result):
            server.loop.run_until_complete(result)


class _Server:
    """Answers the calls on one socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.loop = asyncio.new_event_loop()
        self._connection = connection
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_in_message = False

    def interrupt(self, *_: object) -> None:
        if not self._is_in_message:  # half a message would garble all that follow
            raise Interrupted

    def cancel_calls(self) -> None:
        for task in self._tasks:
            task.cancel()

    def take_call(self) -> None:
        self._wait_for_call()
        self._is_in_message = True
        number, size = HEADER.unpack(self._read(HEADER.size))
        payload = self._read(size)
        self._is_in_message = False
        try:
            function, arguments = pickle.loads(payload)
            result = function(*arguments)
        except BaseException as error:  # `sys.exit()` too
            return self._answer(number, _as_failure(error))
        if not inspect.isawaitable(result):
            return self._answer(number, result)
        task = self.loop.create_task(self._answer_later(number, result))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _wait_for_call(self) -> None:
        asyncio.set_event_loop(self.loop)  # a call of `asyncio.run` unsets it
        self.loop.add_reader(self._connection, self.loop.stop)
        try:
            self.loop.run_forever()
        finally:
            self.loop.remove_reader(self._connection)

    async def _answer_later(self, number: int, awaitable: Awaitable[Any]) -> None:
        try:
            result = await awaitable
        except BaseException as error:
            result = _as_failure(error)
        self._answer(number, result)

    def _answer(self, number: int, result: Any) -> None:
        message = framed(number, pickle.dumps(result))
        self._is_in_message = True
        with suppress(ConnectionError):  # the next read finds that the host has gone
            self._connection.sendall(message)
        self._is_in_message = False

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            part = self._connection.recv(size - len(data))
            if not part:
                raise EOFError
            data += part
        return bytes(data)


def _as_failure(error: BaseException) -> CallFailed:
    if isinstance(error, CallFailed):
        return error
    return CallFailed("".join(traceback.format_exception(error)))
