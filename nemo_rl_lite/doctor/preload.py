"""All that a check's processes import. They are forked from one that has done so once."""

import warnings
from contextlib import suppress

# The first check imports the same, and reports what fails.
with suppress(Exception), warnings.catch_warnings(action="ignore"):
    from transformers import DeepseekV3Config, GptOssConfig, Qwen3Config, Qwen3MoeConfig  # noqa: F401

    import nemo_rl_lite.worker.worker  # noqa: F401
