"""All that a rank imports, so that none of those forked from here has to."""

import gc
import warnings

gc.disable()
with warnings.catch_warnings(action="ignore"):
    import megatron.core.dist_checkpointing.strategies.fully_parallel
    import megatron.core.models.gpt.experimental_attention_variant_module_specs
    import megatron.core.models.mimo  # noqa: F401
    from transformers import (  # noqa: F401
        DeepseekV3Config,
        GptOssConfig,
        LlamaForCausalLM,
        MistralConfig,
        Qwen2ForCausalLM,
        Qwen3_5Config,
        Qwen3Config,
        Qwen3MoeConfig,
    )

    import nemo_rl_lite.worker.dtensor.backend
    import nemo_rl_lite.worker.megatron.backend
    import nemo_rl_lite.worker.worker  # noqa: F401
    from tests import jobs, ranks, tiny  # noqa: F401
gc.freeze()  # a collection in a fork would copy every page that it visits
gc.set_threshold(100_000)
gc.enable()
