"""The reports by which the driver tells a slow worker from one that hangs. They pass through Ray's key-value store."""

import json
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

from nemo_rl_lite.launch.ray import compat
from nemo_rl_lite.planning.plan import Plan

MAX_INTERVAL_SECONDS = 2


class Heartbeat(NamedTuple):
    """What an actor's second thread last reported."""

    beats: int = 0
    progress: int = 0
    """Rises when the main thread has left the function that it was in, or a checkpoint has grown."""
    stack: str = ""
    """The main thread's innermost frames."""


def interval_seconds(plan: Plan) -> float:
    return min(MAX_INTERVAL_SECONDS, plan.settings.cluster.hang_timeout_seconds / 4)


def read(key: str) -> Heartbeat:
    stored = compat.kv_get(key)
    return Heartbeat(*json.loads(stored)) if stored else Heartbeat()


class HeartbeatThread(threading.Thread):
    """Reports on the thread that created it, for as long as the process lives."""

    def __init__(self, key: str, interval: float, saving_progress: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self._key = key
        self._interval = interval
        self._saving_progress = saving_progress
        self._watched_thread = threading.get_ident()
        self._last_mark: object = None

    def run(self) -> None:
        beats = 0
        progress = 0
        last_saved = None
        while True:
            saved = self._saving_progress()
            has_moved, stack = self._inspect_watched_thread()
            if has_moved or saved != last_saved:
                progress += 1
            last_saved = saved
            beats += 1
            compat.kv_put(self._key, json.dumps(Heartbeat(beats, progress, stack)))
            time.sleep(self._interval)

    def _inspect_watched_thread(self) -> tuple[bool, str]:
        """Returns whether it is in another function call than last time, and its innermost frames."""
        frame = sys._current_frames()[self._watched_thread]
        # A later call may take this frame's address, and to keep the frame would keep its tensors. So it gets a mark.
        if frame.f_trace is None:
            frame.f_trace = lambda *_: None
        has_moved = frame.f_trace is not self._last_mark
        self._last_mark = frame.f_trace
        return has_moved, "".join(traceback.format_stack(frame, limit=3))
