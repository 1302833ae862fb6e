"""All that a rank imports, so that none of those forked from here has to."""

import gc
import warnings

from nemo_rl_lite.garbage_collector import exempt_from_collection
from nemo_rl_lite.hidden_modules import UNUSED_BY_WORKERS, hiding_modules
from tests.huge_pages import move_to_huge_pages

with warnings.catch_warnings(action="ignore"), exempt_from_collection(), hiding_modules(UNUSED_BY_WORKERS):
    import megatron.core.dist_checkpointing.strategies.fully_parallel
    import megatron.core.models.gpt.experimental_attention_variant_module_specs
    import megatron.core.models.mimo  # noqa: F401
    import torch.utils.serialization  # noqa: F401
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
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    import nemo_rl_lite.worker.dtensor.backend
    import nemo_rl_lite.worker.megatron.backend
    import nemo_rl_lite.worker.worker  # noqa: F401
    from tests import jobs, ranks, tiny  # noqa: F401

    get_checkpoint_conversion_mapping("llama")  # its first call compiles the patterns of every model
gc.set_threshold(100_000)
move_to_huge_pages()
