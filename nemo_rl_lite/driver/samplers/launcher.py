"""What the driver needs from `launch/` in order to keep samplers running."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from nemo_rl_lite.driver.worker_group import WorkerGroup


class SamplerLauncher(Protocol):
    """Starts and ends samplers, each in the place that its index stands for."""

    def start(self, index: int) -> WorkerGroup:
        """Returns at once. Any sampler that had this index must have been killed."""

    def wait_until_built(self, index: int) -> None: ...

    def kill(self, index: int) -> None:
        """A call that another thread has on this sampler then raises."""

    def meeting_address(self) -> str:
        """Returns a new init method of `torch.distributed`, with the first trainer as its first rank."""
