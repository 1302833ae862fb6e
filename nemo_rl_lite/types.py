"""The types that `Policy` takes and returns, under their first names. `nemo_rl_lite.api` exports them too."""

from nemo_rl_lite.protocol.losses import Loss
from nemo_rl_lite.protocol.types import Completion, Request, Routing, Sample, SamplingParams, StopCriteria, Update

__all__ = ["Completion", "Distribution", "Loss", "Request", "Routing", "Sample", "Stops", "Update"]

Distribution = SamplingParams
Stops = StopCriteria
