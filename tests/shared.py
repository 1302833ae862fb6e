"""Folders that pytest's processes share, so that only one of them makes each model and each baseline."""

import shutil
from hashlib import sha256

from filelock import FileLock


class SharedFolders:
    def __init__(self, root):
        self.root = root

    def made_once(self, key, make):
        """Returns the folder that `make(folder)` has filled, in this process or another. Tests must only read it."""
        folder = self.root / sha256(repr(key).encode()).hexdigest()[:12]
        is_made = folder.with_suffix(".made")
        with FileLock(folder.with_suffix(".lock")):
            if not is_made.exists():
                shutil.rmtree(folder, ignore_errors=True)  # what a failed attempt has left
                folder.mkdir()
                make(folder)
                is_made.touch()
        return folder
