"""All that a rank imports, so that none of those forked from here has to."""

import warnings

with warnings.catch_warnings(action="ignore"):
    import megatron.core.models.gpt.experimental_attention_variant_module_specs
    import megatron.core.models.mimo  # noqa: F401
    from transformers import (  # noqa: F401
        DeepseekV3Config,
        GptOssConfig,
        LlamaConfig,
        MistralConfig,
        Qwen2Config,
        Qwen3Config,
        Qwen3MoeConfig,
    )

    import nemo_rl_lite.worker.worker  # noqa: F401
    from tests import ranks, tiny  # noqa: F401
