"""Injects a fault just before a process's n-th change under a folder. Python's audit hooks see every change."""

import errno
import os
import signal
import sys
import threading
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

KINDS = ("error", "full disk", "signal", "kill", "file", "link")
CHANGES = {"os.rename", "os.mkdir", "os.remove", "os.rmdir", "open"}
USERS_TEXT = "years of work"


class Killed(BaseException):
    """Stands in for SIGKILL: once it is raised, the process changes nothing more."""


@dataclass
class Fault:
    """One of `KINDS`, before change number `at`. With `at=0` it only lists the changes in `seen`."""

    folder: Path
    kind: str
    at: int
    driver_pid: int
    targets: tuple[str, ...] = ()
    """Where another program puts a file or a link."""
    seen: list[str] = field(default_factory=list)
    planted: list[Path] = field(default_factory=list)

    def before_change(self, event, path):
        self.seen.append(f"{event} {path}")
        is_now = len(self.seen) == self.at
        has_begun = 0 < self.at <= len(self.seen)
        if self.kind == "kill" and has_begun:
            raise Killed
        if self.kind == "full disk" and has_begun and event in ("open", "os.mkdir"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
        if self.kind == "error" and is_now:
            raise OSError(errno.EIO, os.strerror(errno.EIO), path)
        if self.kind == "signal" and is_now:
            os.kill(self.driver_pid, signal.SIGTERM)
        if self.kind in ("file", "link") and is_now:
            for name in self.targets:
                self._plant(self.folder / name)

    def _plant(self, path):
        if os.path.lexists(path):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.kind == "link":
            path.symlink_to(self.folder.parent / "mine")
        else:
            path.write_text(USERS_TEXT)
        self.planted.append(path)


_armed = None
_thread = threading.local()


def arm(fault):
    """Makes this the process's one fault, and returns the one before."""
    global _armed
    _install()
    previous = _armed
    _armed = fault
    return previous


def die(*_):
    _armed.kind = "kill"
    raise Killed


@cache
def _install():
    sys.addaudithook(_hook)


def _hook(event, arguments):
    if not _armed or event not in CHANGES or getattr(_thread, "is_in_hook", False) or isinstance(arguments[0], int):
        return
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    path = os.fsdecode(arguments[0])
    if event in ("os.remove", "os.rmdir") and arguments[1] != -1:  # rmtree names files by their open folder
        path = os.path.join(os.readlink(f"/proc/self/fd/{arguments[1]}"), path)
    if path.startswith(f"{_armed.folder}/") and not path.endswith(".lock"):
        _thread.is_in_hook = True
        try:
            _armed.before_change(event, path)
        finally:
            _thread.is_in_hook = False
