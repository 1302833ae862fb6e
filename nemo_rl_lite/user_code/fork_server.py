"""One process on each node, which forks the others in milliseconds, and sees to it that none is left behind."""

import asyncio
import ctypes
import gc
import os
import secrets
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

import psutil

from nemo_rl_lite.user_code import process

MARK = "NEMO_RL_LITE_PROCESS"
"""This variable tells whose a stray process is, even if it has left its parent's process group."""
DRIVERS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
"""Slurm sends these to every process. They ask the driver to finish its step, for which it needs us."""
SWEEP_SECONDS = 1
IDLE_SWEEP_SECONDS = 30
LAST_CLOSE_SECONDS = 5
"""The time that environments get to close if the driver was killed."""
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36

_prctl = ctypes.CDLL(None).prctl


def serve(control: Connection, prepare: Callable[[], object]) -> None:
    """Sends what went wrong in `prepare`, or None. Then answers each `(method, arguments)` until `control` closes."""
    os.setsid()
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans become our children, and not init's
    for number in DRIVERS_SIGNALS:
        signal.signal(number, _do_nothing)  # unlike SIG_IGN, a handler is not passed on to other programs
    server = _ForkServer(control)
    try:
        with suppress(EOFError, ConnectionError):
            control.send(_error_of(prepare))
            asyncio.new_event_loop().close()  # what its first use sets up, no fork has to
            gc.freeze()  # a collection in a fork would copy every page that it visits
            server.run()
    finally:
        server.end_all()
        _flush_output()
        os._exit(0)  # a thread that a user's module has started would keep us alive


class _ForkServer:
    """Forks and ends processes. One that has died stays a zombie until `end`, so its id cannot be reused."""

    def __init__(self, control: Connection) -> None:
        self._control = control
        self._marks: dict[int, str] = {}
        """By process id."""
        self._mark_prefix = secrets.token_hex(8)
        self._next_sweep = time.monotonic() + IDLE_SWEEP_SECONDS

    def run(self) -> None:
        while True:
            if self._control.poll(max(0, self._next_sweep - time.monotonic())):
                method, arguments = self._control.recv()
                self._control.send(getattr(self, method)(*arguments))
            if time.monotonic() >= self._next_sweep:
                self._sweep()

    def fork(self) -> int | OSError:
        """Takes a socket from the control connection, and returns the id of a process that serves it."""
        mark = f"{self._mark_prefix}-{secrets.token_hex(8)}"
        _flush_output()
        with socket.socket(fileno=recv_handle(self._control)) as connection:
            try:
                pid = os.fork()
            except OSError as error:
                return error
            if not pid:
                self._live_as_child(connection, mark)
        self._marks[pid] = mark
        return pid

    def interrupt(self, pid: int) -> None:
        os.kill(pid, process.INTERRUPT)

    def end(self, pid: int) -> int:
        """Kills the process with its process group, and returns its exit status."""
        os.kill(pid, signal.SIGKILL)
        with suppress(ProcessLookupError):  # it may not have had the time to make a group
            os.killpg(pid, signal.SIGKILL)
        _, status = os.waitpid(pid, 0)
        del self._marks[pid]
        self._next_sweep = min(self._next_sweep, time.monotonic() + SWEEP_SECONDS)
        return os.waitstatus_to_exitcode(status)

    def end_all(self) -> None:
        for pid in self._marks:
            self.interrupt(pid)
        psutil.wait_procs([psutil.Process(pid) for pid in self._marks], LAST_CLOSE_SECONDS)
        while children := psutil.Process().children():  # each round makes orphans for the next
            for child in children:
                _kill(child)

    def _sweep(self) -> None:
        """Ends the programs that ended processes have left running."""
        live_marks = set(self._marks.values())
        wait = IDLE_SWEEP_SECONDS
        for orphan in psutil.Process().children():
            if orphan.pid in self._marks:
                continue
            with suppress(psutil.Error):
                is_zombie = orphan.status() == psutil.STATUS_ZOMBIE
                mark = "" if is_zombie else orphan.environ().get(MARK, "")
                if is_zombie or (mark.startswith(self._mark_prefix) and mark not in live_marks):
                    _kill(orphan)
                    wait = 0
        self._next_sweep = time.monotonic() + wait

    def _live_as_child(self, connection: socket.socket, mark: str) -> NoReturn:
        try:
            self._control.close()
            os.setsid()
            _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            os.environ[MARK] = mark
            connection.set_inheritable(False)
            os.register_at_fork(after_in_child=lambda: _become_plain_process(connection))
            process.serve(connection)
        except BaseException:
            traceback.print_exc()
        finally:
            _flush_output()
            os._exit(1)


def _become_plain_process(connection: socket.socket) -> None:
    """For the user's own forks. One that held the socket would hide its parent's death from the host."""
    connection.close()
    for number in DRIVERS_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _error_of(function: Callable[[], object]) -> str | None:
    try:
        function()
    except Exception as error:
        return str(error)
    return None


def _kill(child: psutil.Process) -> None:
    with suppress(psutil.Error):
        child.kill()
        child.wait()


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()


def _do_nothing(*_: object) -> None:
    pass
