"""The workloads of `benchmarks.speed`: random weights in a real model's shape, random prompts and random rewards.

As a command, it saves a workload's model. That runs in a process of its own, so that it leaves nothing on the GPU.
"""

import argparse
import json
import random
import string
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

MODEL_CONFIGS: dict[str, dict[str, Any]] = {
    "tiny": {
        "model_type": "qwen2",
        "vocab_size": 512,
        "num_hidden_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "intermediate_size": 64,
    },
    "135m": {
        "model_type": "qwen2",
        "vocab_size": 49152,
        "num_hidden_layers": 30,
        "hidden_size": 576,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "intermediate_size": 1536,
        "tie_word_embeddings": True,
    },
    "hybrid-135m": {  # Qwen3.5-0.8B's proportions, at SmolLM2's size and with its vocabulary
        "model_type": "qwen3_5_text",
        "vocab_size": 49152,
        "num_hidden_layers": 20,
        "hidden_size": 512,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "intermediate_size": 1792,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "qwen3.5-2b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "num_hidden_layers": 24,
        "hidden_size": 2048,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "intermediate_size": 6144,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "qwen2.5-1.5b": {
        "model_type": "qwen2",
        "vocab_size": 151936,
        "num_hidden_layers": 28,
        "hidden_size": 1536,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "intermediate_size": 8960,
        "tie_word_embeddings": True,
    },
    "qwen3-8b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 12288,
    },
    "qwen3-30b-a3b-quarter": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "num_hidden_layers": 12,  # of 48, so that one GPU still has room for the KV cache
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}
WARM_UP_NEW_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A workload is a model and the size of one step. Each step makes one update."""

    model: str
    """A key of `MODEL_CONFIGS`."""
    prompts: int
    min_prompt_tokens: int
    max_prompt_tokens: int
    group_size: int = 0
    """Completions for each prompt, or 0 for SFT and DPO."""
    reply_tokens: int = 0
    """For DPO: the length of each of a pair's two replies."""
    max_new_tokens: int = 0
    mean_new_tokens: int | None = None
    """If set, each token ends its completion with a chance of one in this. Otherwise all run to `max_new_tokens`."""
    peer_microbatch: int = 16
    """The largest microbatch that fits in TRL."""
    trains: bool = True
    """False for a model that one GPU can sample from but not train."""
    on_gpu: bool = True

    @property
    def is_sft(self) -> bool:
        return not self.group_size and not self.reply_tokens

    @property
    def max_length(self) -> int:
        return self.max_prompt_tokens + self.max_new_tokens + self.reply_tokens

    def max_new_tokens_in(self, step: int) -> int:
        """Returns the limit for a step, counted from 0. A workload that only samples gets a short warm-up step."""
        if step == 0 and not self.trains:
            return WARM_UP_NEW_TOKENS
        return self.max_new_tokens


WORKLOADS = {
    "math": Workload(
        model="qwen2.5-1.5b",
        prompts=32,
        min_prompt_tokens=128,
        max_prompt_tokens=128,
        group_size=16,
        max_new_tokens=384,
    ),
    "long-prompt": Workload(
        model="qwen2.5-1.5b",
        prompts=8,
        min_prompt_tokens=4096,
        max_prompt_tokens=4096,
        group_size=16,
        max_new_tokens=256,
        peer_microbatch=2,
    ),
    "ragged": Workload(
        model="qwen2.5-1.5b",
        prompts=32,
        min_prompt_tokens=64,
        max_prompt_tokens=512,
        group_size=16,
        max_new_tokens=2048,
        mean_new_tokens=640,  # one completion in 20 ends before 32 tokens, and one in 25 reaches 2,048
        peer_microbatch=4,
    ),
    "sft": Workload(
        model="qwen2.5-1.5b",
        prompts=16,
        min_prompt_tokens=4096,
        max_prompt_tokens=4096,
        peer_microbatch=4,
    ),
    "8b": Workload(
        model="qwen3-8b",
        prompts=8,
        min_prompt_tokens=256,
        max_prompt_tokens=256,
        group_size=8,
        max_new_tokens=2048,
        trains=False,
    ),
    "experts": Workload(
        model="qwen3-30b-a3b-quarter",
        prompts=16,
        min_prompt_tokens=256,
        max_prompt_tokens=256,
        group_size=8,
        max_new_tokens=1024,
        trains=False,
    ),
    "cpu": Workload(
        model="135m",
        prompts=4,
        min_prompt_tokens=64,
        max_prompt_tokens=64,
        group_size=8,
        max_new_tokens=16,
        peer_microbatch=32,
        on_gpu=False,
    ),
}
WORKLOADS["dpo"] = replace(WORKLOADS["sft"], reply_tokens=256, peer_microbatch=2)
WORKLOADS["cpu-dpo"] = Workload(
    model="135m",
    prompts=4,
    min_prompt_tokens=1024,
    max_prompt_tokens=1024,
    reply_tokens=64,
    peer_microbatch=1,
    on_gpu=False,
)
WORKLOADS["hybrid"] = replace(WORKLOADS["math"], model="qwen3.5-2b", peer_microbatch=8)
WORKLOADS["cpu-hybrid"] = replace(WORKLOADS["cpu"], model="hybrid-135m")


def random_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Gives different completions different rewards, so that no group is skipped for lack of an advantage."""
    return [random.Random(str(tokens)).random() for tokens in completion_ids]


def save_model(workload: Workload, folder: Path, device: str = "cpu") -> None:
    """Saves random weights, and a tokenizer that makes one token of each letter."""
    import torch
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Tokenizer

    config = AutoConfig.for_model(**MODEL_CONFIGS[workload.model], bos_token_id=None, pad_token_id=0, eos_token_id=1)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if workload.mean_new_tokens:
        model.generation_config.eos_token_id = list(range(1, config.vocab_size, workload.mean_new_tokens))
    model.save_pretrained(folder)

    tokens = ["<pad>", "<|endoftext|>", *sorted(ByteLevel.alphabet())]
    tokens += [f"t{index}" for index in range(len(tokens), config.vocab_size)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    Qwen2Tokenizer(vocabulary, [], pad_token="<pad>").save_pretrained(folder)


def save_rows(workload: Workload, steps: int, file: Path) -> None:
    rng = random.Random(0)
    column = "text" if workload.is_sft else "prompt"
    with file.open("w") as rows:
        for _ in range(workload.prompts * steps):
            length = rng.randint(workload.min_prompt_tokens, workload.max_prompt_tokens)
            if workload.is_sft:
                length -= 1  # SFT adds EOS
            lengths = {column: length}
            if workload.reply_tokens:
                lengths |= dict.fromkeys(("chosen", "rejected"), workload.reply_tokens - 1)  # and so does DPO
            row = {name: "".join(rng.choices(string.ascii_letters, k=count)) for name, count in lengths.items()}
            print(json.dumps(row), file=rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    workload = WORKLOADS[args.workload]
    save_model(workload, args.folder, "cuda" if workload.on_gpu else "cpu")


if __name__ == "__main__":
    main()
