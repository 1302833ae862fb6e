"""All that a check's processes import. They are forked from one that has done so once."""

import warnings
from contextlib import suppress

from nemo_rl_lite.garbage_collector import exempt_from_collection
from nemo_rl_lite.hidden_modules import UNUSED_BY_WORKERS, hiding_modules

with (
    suppress(Exception),  # the first check imports the same, and reports what fails
    warnings.catch_warnings(action="ignore"),
    exempt_from_collection(),
    hiding_modules(UNUSED_BY_WORKERS),
):
    from transformers import DeepseekV3Config, GptOssConfig, Qwen3Config, Qwen3MoeConfig  # noqa: F401

    import nemo_rl_lite.worker.dtensor.backend
    import nemo_rl_lite.worker.megatron.backend
    import nemo_rl_lite.worker.worker  # noqa: F401
