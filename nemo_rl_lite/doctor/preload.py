"""All that a check's processes import. They are forked from one that has done so once."""

import gc
import warnings
from contextlib import suppress

gc.disable()  # these imports would set off hundreds of collections
# The first check imports the same, and reports what fails.
with suppress(Exception), warnings.catch_warnings(action="ignore"):
    from transformers import DeepseekV3Config, GptOssConfig, Qwen3Config, Qwen3MoeConfig  # noqa: F401

    import nemo_rl_lite.worker.dtensor.backend
    import nemo_rl_lite.worker.megatron.backend
    import nemo_rl_lite.worker.worker  # noqa: F401
gc.freeze()  # a collection in a fork would copy every page that it visits
gc.enable()
