"""Strikes just before the n-th change that a process makes under a folder. Python's audit hooks see every one."""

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
MINE = "years of work"


class Killed(BaseException):
    """After it, the process changes nothing more."""


@dataclass
class Fault:
    folder: Path
    kind: str
    at: int
    driver: int
    targets: tuple[str, ...] = ()
    """Where a stranger puts a file or a link."""
    seen: list[str] = field(default_factory=list)
    planted: list[Path] = field(default_factory=list)

    def meet(self, event, path):
        self.seen.append(f"{event} {path}")
        is_now, has_struck = len(self.seen) == self.at, 0 < self.at <= len(self.seen)
        if self.kind == "kill" and has_struck:
            raise Killed
        if self.kind == "full disk" and has_struck and event in ("open", "os.mkdir"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
        if self.kind == "error" and is_now:
            raise OSError(errno.EIO, os.strerror(errno.EIO), path)
        if self.kind == "signal" and is_now:
            os.kill(self.driver, signal.SIGTERM)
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
            path.write_text(MINE)
        self.planted.append(path)


_armed = None
_within = threading.local()


def arm(fault):
    """In place of the one before, which it returns."""
    global _armed
    _install()
    previous, _armed = _armed, fault
    return previous


def die(*_):
    _armed.kind = "kill"
    raise Killed


@cache
def _install():
    sys.addaudithook(_hook)


def _hook(event, arguments):
    if not _armed or event not in CHANGES or getattr(_within, "hook", False) or isinstance(arguments[0], int):
        return
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    path = os.fsdecode(arguments[0])
    if event in ("os.remove", "os.rmdir") and arguments[1] != -1:  # rmtree names files by their open folder
        path = os.path.join(os.readlink(f"/proc/self/fd/{arguments[1]}"), path)
    if path.startswith(f"{_armed.folder}/") and not path.endswith(".lock"):
        _within.hook = True
        try:
            _armed.meet(event, path)
        finally:
            _within.hook = False
