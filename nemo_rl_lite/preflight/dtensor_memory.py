"""The bytes of the tensors that one of the DTensor backend's workers holds at its peak.

Parameters are counted, and what a token saves is measured on the model's own code, by `hf_modules/footprint.py`.
"""

from dataclasses import dataclass

from nemo_rl_lite.models.traced import TracedModel
from nemo_rl_lite.planning.plan import FLOAT32_BYTES, Plan

LAYERS_IN_FLIGHT = 2
"""FSDP gathers the next layer while it computes one."""


@dataclass(frozen=True)
class FsdpWorker:
    """The memory estimate for a worker. It answers as `memory_model.Stage` does."""

    plan: Plan
    model: TracedModel
    bytes_per_state = 0

    def training(self) -> dict[str, int]:
        parts = self._resident() | {"gradients": self._sharded_gradients + self._gathered_gradients}
        parts["weights"] += self._gathered_weights
        if self.plan.keeps_cache:
            parts["weights"] += self._sampling_weights
            parts["KV cache"] = self.plan.kv_cache_tokens * self.cache_bytes_per_token
        return parts | {"activations": self._training_activations}

    def sampling(self) -> dict[str, int]:
        plan = self.plan
        parts = self._resident()
        parts["weights"] += self._sampling_weights
        parts["KV cache"] = plan.kv_cache_tokens * self.cache_bytes_per_token
        tokens = max(plan.prefill_tokens, min(self._tokens, plan.longest_row_tokens))
        logits = plan.concurrent_sequences * plan.layout.padded_vocab_size(self.model.vocab_size)
        return parts | {"activations": max(tokens * self._saved_in_a_layer, logits * 2 * plan.dtype_bytes)}

    def scoring(self) -> dict[str, int]:
        weights = self._resident()["weights"] + self._gathered_weights
        return {"weights": weights, "activations": max(self._tokens * self._saved_in_a_layer, self._head_bytes)}

    def state(self) -> int:
        """Returns the bytes that no shorter sequence and no smaller microbatch would save."""
        return sum(self._resident().values()) + self._sharded_gradients

    def host(self) -> dict[str, int]:
        plan = self.plan
        parts = {}
        if plan.trains and plan.settings.checkpointing.enabled:
            parts["checkpoint"] = 3 * FLOAT32_BYTES * self._trained_shard
        if plan.device == "cuda" and self._reference:
            parts["reference"] = self._reference
        if self._is_offloaded:
            parts["offload"] = self._sharded_weights + 3 * FLOAT32_BYTES * self._trained_shard
        return parts

    @property
    def cache_bytes_per_token(self) -> int:
        shapes = (self.model.attention_shape(layer, self.plan.layout.tp) for layer in range(self.model.layers))
        return self.plan.dtype_bytes * sum(shape.cached_numbers for shape in shapes)

    def _resident(self) -> dict[str, int]:
        if self._is_offloaded:
            return {"weights": 0, "optimizer": 0}
        resident = {"weights": self._sharded_weights, "optimizer": 2 * FLOAT32_BYTES * self._trained_shard}
        if self.plan.device == "cpu" and self._reference:
            resident["reference"] = self._reference
        return resident

    @property
    def _is_offloaded(self) -> bool:
        return self.plan.offloads and self.plan.device == "cuda"

    @property
    def _tokens(self) -> int:
        return self.plan.largest_microbatch // self.plan.layout.cp

    @property
    def _parameters(self) -> int:
        """Those of a TP rank, which FSDP shards among the replicas."""
        return self.model.footprint.parameters.on_one_rank(self.plan.layout.tp)

    @property
    def _outside_layers(self) -> int:
        return self._parameters - self.model.footprint.in_layers.on_one_rank(self.plan.layout.tp)

    @property
    def _largest_layer(self) -> int:
        return self.model.footprint.largest_layer.on_one_rank(self.plan.layout.tp)

    @property
    def _trains_all(self) -> bool:
        return self.plan.trains and not self.plan.uses_lora

    @property
    def _trained(self) -> int:
        if self.plan.trains and self.plan.uses_lora:
            return self.plan.settings.policy.lora.dim * self.model.footprint.adapters_per_rank
        return self._parameters if self.plan.trains else 0

    @property
    def _trained_shard(self) -> int:
        return self._trained // self.plan.layout.replicas

    @property
    def _sharded_weights(self) -> int:
        """What is trained has float32 master weights."""
        frozen = 0 if self._trains_all else self._parameters // self.plan.layout.replicas
        return FLOAT32_BYTES * self._trained_shard + self.plan.dtype_bytes * frozen

    @property
    def _sharded_gradients(self) -> int:
        return 0 if self._is_offloaded else FLOAT32_BYTES * self._trained_shard

    @property
    def _reference(self) -> int:
        return self.plan.dtype_bytes * self._trained_shard if self._trains_all and self.plan.keeps_reference else 0

    @property
    def _gathered_weights(self) -> int:
        if self.plan.keeps_layers_gathered:
            return self.plan.dtype_bytes * self._parameters
        return self.plan.dtype_bytes * (self._outside_layers + LAYERS_IN_FLIGHT * self._largest_layer)

    @property
    def _gathered_gradients(self) -> int:
        """A gradient is made in the weights' precision, and copied to float32 to be reduced."""
        if not self._trains_all:
            return FLOAT32_BYTES * self._trained
        passing = (self.plan.dtype_bytes + FLOAT32_BYTES) * self._largest_layer
        head = FLOAT32_BYTES * self.plan.head_shard * self.model.hidden_size
        if self.plan.keeps_layers_gathered:  # the sharded gradient comes as this one goes
            return passing + head + FLOAT32_BYTES * (self._trained - self._trained_shard)
        return passing + head

    @property
    def _sampling_weights(self) -> int:
        is_the_trainers = self.plan.layout.replicas == 1 and not self._is_offloaded
        if is_the_trainers and (self.plan.precision == "float32" or not self._trains_all):
            return 0
        return self.plan.dtype_bytes * self._parameters

    @property
    def _saved_in_a_layer(self) -> int:
        """For one token. Under SP, the tensors as wide as the hidden states are taken to stay whole."""
        footprint = self.model.footprint
        inner = footprint.saved_inner // (self.plan.layout.tp if footprint.tp_splits_inner else 1)
        scores = footprint.saved_scores * self.plan.max_length
        return (footprint.saved_whole + inner + scores) // len(self.model.decoder_layers)

    @property
    def _head_bytes(self) -> int:
        plan = self.plan
        logit_bytes = plan.dtype_bytes * (2 if self.model.logit_soft_cap else 1)
        if plan.device == "cpu":
            logit_bytes += FLOAT32_BYTES
        return min(self._tokens, plan.head_chunk_tokens) * plan.head_shard * logit_bytes

    @property
    def _training_activations(self) -> int:
        plan = self.plan
        layers = len(self.model.decoder_layers)
        hidden = plan.dtype_bytes * self.model.hidden_size
        saved = layers * self._saved_in_a_layer
        if plan.recomputes:
            saved = layers * hidden // plan.layout.sequence_shards + self._saved_in_a_layer
        passing = max(self._head_bytes, self._tokens * self._saved_in_a_layer // 2, self._keys_under_cp)
        # The embedding's gradient comes last, when the rest is freed.
        at_the_end = (plan.dtype_bytes + FLOAT32_BYTES) * self._outside_layers if self._trains_all else 0
        return max(self._tokens * (saved + 3 * hidden) + passing, at_the_end)

    @property
    def _keys_under_cp(self) -> int:
        """Attention's backward pass gathers all keys and values, copies them, and sums their gradients in float32."""
        if self.plan.layout.cp == 1:
            return 0
        numbers = self.cache_bytes_per_token // self.plan.dtype_bytes // self.model.layers
        return self.plan.largest_microbatch * numbers * (3 * self.plan.dtype_bytes + 2 * FLOAT32_BYTES)
