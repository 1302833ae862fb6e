"""Cleans up after a Ray node of our own. It is another process, and so does that also if this one is killed."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

LONGEST_TEMP_PATH = 24
"""Ray's sockets lie 80 characters deeper, and a socket's path can have 107."""
MARK = "NEMO_RL_LITE_NODE"
# The node's agents would outlive it by a minute, and so would workers that have not yet connected.
SCRIPT = f"""
trap "" TERM USR1
read -r _
for _ in 1 2 3 4 5; do
    marked=$(grep -lszxF "{MARK}=$0" /proc/[0-9]*/environ | cut -d/ -f3)
    [ -n "$marked" ] || break
    kill -KILL $marked
    sleep 0.1
done
rm -rf -- "$0"
"""


class Janitor:
    """Owns a node's temporary folder. Once its stdin closes, it kills the marked processes and removes the folder."""

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        if len(parent.encode()) > LONGEST_TEMP_PATH:
            parent = "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="nrl", dir=parent))
        self._process = subprocess.Popen(
            ["sh", "-c", SCRIPT, str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            bufsize=0,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    @contextmanager
    def adopting(self) -> Iterator[None]:
        """The processes started within, and theirs, inherit a mark by which they are known to be ours."""
        # Without SPT_NOENV, setting a process's title overwrites the environment that /proc shows.
        variables = {MARK: str(self.folder), "SPT_NOENV": "1"}
        # Only these are put back: another thread may be using the rest of the environment.
        previous = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name, value in previous.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
