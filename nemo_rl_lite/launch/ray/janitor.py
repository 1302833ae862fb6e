"""Cleans up after a Ray node of our own. It is another process, and so does that also if this one is killed."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self
from unittest.mock import patch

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
    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        short = parent if len(parent.encode()) <= LONGEST_TEMP_PATH else "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="nrl", dir=short))
        quiet, command = subprocess.DEVNULL, ["sh", "-c", SCRIPT, str(self.folder)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True, bufsize=0
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    @contextmanager
    def adopting(self) -> Iterator[None]:
        """The processes started within, and theirs, inherit a mark by which they are known to be ours."""
        # Without SPT_NOENV, setting a process's title overwrites the environment that /proc shows.
        with patch.dict(os.environ, {MARK: str(self.folder), "SPT_NOENV": "1"}):
            yield
