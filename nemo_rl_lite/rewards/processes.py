"""The processes in which users' functions run, so that one that hangs or crashes can be replaced."""

import multiprocessing
import os
import secrets
import signal
import subprocess
import threading
from collections.abc import Callable

from pebble import CONSTS, ProcessPool

CONTEXT = multiprocessing.get_context("spawn")
"""A fork would copy the locks of Ray's threads."""
POLL_SECONDS = 0.02
"""How soon a pool notices a time-out, a dead process or its own end. Pebble's default is 0.1."""
MARK = "NEMO_RL_LITE_REWARD"
# Once its input closes, it ends the process group, and first those who left that but still have the mark.
WATCHER = f"""
trap "" TERM USR1 HUP
read -r _
kill -KILL $(grep -lszxF "{MARK}=$0" /proc/[0-9]*/environ | cut -d/ -f3) 0
"""


def start_pool(size: int, prepare: Callable[[], object] | None = None) -> ProcessPool:
    CONSTS.sleep_unit = POLL_SECONDS
    return ProcessPool(size, initializer=_initialize, initargs=(prepare,), context=CONTEXT)


def _initialize(prepare: Callable[[], object] | None) -> None:
    os.setsid()  # signals to the driver's group are meant for the driver, which still needs this step's rewards
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    _end_children_on_exit()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if prepare:
        prepare()


def _end_children_on_exit() -> None:
    """However this process ends, all that a function has started ends too."""
    mark = secrets.token_hex(8)
    reading, writing = os.pipe()
    unmarked = {name: value for name, value in os.environ.items() if name != MARK}
    quiet = subprocess.DEVNULL
    subprocess.Popen(["sh", "-c", WATCHER, mark], stdin=reading, stdout=quiet, stderr=quiet, env=unmarked)
    os.close(reading)
    os.environ[MARK] = mark
    # A fork would keep the pipe open.
    os.register_at_fork(after_in_child=os.fdopen(writing, "wb", buffering=0).close)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
