"""What the driver needs from `launch/`, and a way to start it while the driver does other work."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from multiprocessing import resource_tracker
from pathlib import Path

from nemo_rl_lite.driver.worker_group import WorkerGroup
from nemo_rl_lite.planning.plan import Plan

type StartWorkers = Callable[[Path], AbstractContextManager[WorkerGroup]]
"""From the model's folder, workers that hold its weights."""
type Launcher = Callable[[Plan, Path], AbstractContextManager[StartWorkers]]
"""From the Plan and a folder for logs, a place where workers can be started, more than once if need be."""

DELAY_SECONDS = 0.5
"""A launch in the background waits this long. Many mistakes show sooner, and then there is nothing to shut down."""


class BackgroundLaunch:
    """Holds a launcher open in a thread. That lives until `close`, or Ray's processes would end with it."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._thread: threading.Thread | None = None
        self._opened: Future[StartWorkers] = Future()
        self._delay_over = threading.Event()
        self._closing = threading.Event()

    def start(self, plan: Plan) -> None:
        """Returns at once, and does nothing the second time."""
        if self._thread is None:
            # If it began while Ray does, it would count as one of Ray's processes and be ended with them.
            resource_tracker.ensure_running()
            self._thread = threading.Thread(target=self._hold_open, args=(plan,), daemon=True)
            self._thread.start()

    def wait(self) -> StartWorkers:
        """Raises the error with which the launcher failed, if it did."""
        self._delay_over.set()
        return self._opened.result()

    def close(self) -> None:
        """Waits for a launch that is under way, as Ray cannot be stopped half started, and then ends it."""
        self._closing.set()
        self._delay_over.set()
        if self._thread:
            self._thread.join()

    def _hold_open(self, plan: Plan) -> None:
        self._delay_over.wait(DELAY_SECONDS)
        if self._closing.is_set():
            return
        log_folder = Path(plan.settings.output_dir, "logs").absolute()
        try:
            with self._launcher(plan, log_folder) as start_workers:
                self._opened.set_result(start_workers)
                self._closing.wait()
        except BaseException as error:
            if self._opened.done():
                raise
            self._opened.set_exception(error)
