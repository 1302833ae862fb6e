"""The bytes of the tensors that one of Megatron's workers holds at its peak. Experts are taken to be evenly loaded."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from nemo_rl_lite.models.architecture import Block
from nemo_rl_lite.planning.plan import FLOAT32_BYTES, OFFLOAD_PIECE_NUMBERS, Plan
from nemo_rl_lite.preflight import recurrent_memory


class ParameterCounts(NamedTuple):
    """The parameters on one worker."""

    dense: int
    """Those that DP and CP replicate."""
    experts: int


@dataclass(frozen=True)
class Stage:
    """The memory estimate for a worker of one pipeline stage. Each phase gives its bytes by purpose."""

    plan: Plan
    index: int
    layers: range

    def training(self) -> dict[str, int]:
        parts = self._resident()
        parts["gradients"] = self._gradient_bytes
        if self.plan.keeps_cache:
            parts |= self._caches()
        parts["activations"] = self._training_activations()
        return parts

    def sampling(self) -> dict[str, int]:
        plan = self.plan
        tokens = max(plan.prefill_tokens, min(self._tokens, plan.longest_row_tokens))
        prefill = tokens * plan.dtype_bytes * (5 * max(map(self._mlp_units, self.layers)) + self._routed_inputs)
        prefill = max(prefill, tokens * self._scan_bytes_per_token)
        logits = 0
        if self._is_last:
            logits = plan.concurrent_sequences * plan.vocab_shard * plan.layout.tp * 2 * plan.dtype_bytes
        parts = self._resident()
        if not plan.frees_gradients:
            parts["gradients"] = self._gradient_bytes
        parts |= self._caches()
        parts["activations"] = max(prefill, logits, self._decoding_experts())
        return parts

    def scoring(self) -> dict[str, int]:
        """For a scorer, whose passes keep nothing."""
        plan = self.plan
        per_token = plan.dtype_bytes * (5 * max(map(self._mlp_units, self.layers)) + self._routed_inputs)
        passing = max(self._tokens * max(per_token, self._scan_bytes_per_token), self._head_bytes)
        hidden_states = self._tokens * 3 * plan.dtype_bytes * plan.model.hidden_size
        return {"weights": self._resident()["weights"], "activations": passing + hidden_states}

    def state(self) -> int:
        """Returns the bytes that no shorter sequence and no smaller microbatch would save."""
        return sum(self._resident().values()) + self._gradient_bytes

    def host(self) -> dict[str, int]:
        """Returns the bytes in host memory, beside what `training` and `sampling` count."""
        plan = self.plan
        parts = {}
        if plan.trains and plan.settings.checkpointing.enabled:
            parts["checkpoint"] = 3 * FLOAT32_BYTES * self._optimizer_shard  # weights and two moments, during a save
        if plan.trains and plan.keeps_reference and plan.device == "cuda" and not plan.uses_lora:
            parts["reference"] = plan.dtype_bytes * self._optimizer_shard
        if plan.offloads_moments:
            parts["offload"] = 2 * FLOAT32_BYTES * self._optimizer_shard
        return parts

    @property
    def cache_bytes_per_token(self) -> int:
        shape = self.plan.model.attention_shape(0, self.plan.layout.tp)
        return self._counts[Block.ATTENTION] * shape.cached_numbers * self.plan.dtype_bytes

    @property
    def bytes_per_state(self) -> int:
        recurrent = self.plan.model.recurrent
        if not recurrent:
            return 0
        return self._counts[Block.RECURRENT] * recurrent.shard(self.plan.layout.tp).state_size * FLOAT32_BYTES

    def _caches(self) -> dict[str, int]:
        plan = self.plan
        caches = {"KV cache": plan.kv_cache_tokens * self.cache_bytes_per_token}
        if plan.model.recurrent:
            caches["states"] = plan.state_slots * self.bytes_per_state
        return caches

    @cached_property
    def _counts(self) -> Counter[Block]:
        return Counter(block for layer in self.layers for block in self.plan.model.blocks[layer])

    @property
    def _scan_bytes_per_token(self) -> int:
        return recurrent_memory.working_per_token(self.plan) if self._counts[Block.RECURRENT] else 0

    @property
    def _is_last(self) -> bool:
        return self.index == self.plan.layout.pp - 1

    @property
    def _tokens(self) -> int:
        return self.plan.largest_microbatch // self.plan.layout.cp

    @property
    def _routed_inputs(self) -> int:
        """The copies of a token on their way to its experts and back."""
        model = self.plan.model
        return 3 * model.experts.top_k * model.hidden_size // self.plan.layout.tp if model.experts else 0

    @property
    def _head_bytes(self) -> int:
        plan = self.plan
        logit_bytes = plan.dtype_bytes if plan.device == "cuda" else plan.dtype_bytes + FLOAT32_BYTES
        return min(self._tokens, plan.head_chunk_tokens) * plan.head_shard * logit_bytes if self._is_last else 0

    @property
    def _gradient_bytes(self) -> int:
        return FLOAT32_BYTES * sum(self._trained())

    def _decoding_experts(self) -> int:
        """A decode step makes room for every choice of every sequence in the EP group."""
        plan = self.plan
        experts = plan.model.experts
        if not experts:
            return 0
        sequences = plan.concurrent_sequences * plan.layout.ep // (plan.layout.tp * plan.layout.pp)
        return sequences * experts.top_k * (3 * experts.size + plan.model.hidden_size) * plan.dtype_bytes

    def _mlp_units(self, layer: int) -> int:
        """Returns the MLP units that one token uses on this TP rank."""
        model = self.plan.model
        return self._expert_units if model.has_experts(layer) else model.mlp_size // self.plan.layout.tp

    @property
    def _expert_units(self) -> int:
        experts = self.plan.model.experts
        assert experts
        return (experts.top_k * experts.size + experts.shared_size) // self.plan.layout.tp

    @cached_property
    def _parameters(self) -> ParameterCounts:
        model = self.plan.model
        layout = self.plan.layout
        dense = sum(model.dense_parameters(layer, layout.tp) for layer in self.layers)
        if self.index == 0:
            dense += self.plan.vocab_shard * model.hidden_size
        if self._is_last and (layout.pp > 1 or not model.tied_head):
            dense += self.plan.head_shard * model.hidden_size
        experts = sum(map(model.expert_parameters, self.layers)) // layout.ep
        return ParameterCounts(dense, experts)

    def _trained(self) -> ParameterCounts:
        if self.plan.uses_lora:
            return self._lora_parameters()
        return self._parameters if self.plan.trains else ParameterCounts(0, 0)

    def _lora_parameters(self) -> ParameterCounts:
        plan = self.plan
        model = plan.model
        matrices = model.mlp_matrices
        # For each block, its projections, and the sum of their sides that TP splits. That is too much for MLA.
        sizes = {
            Block.ATTENTION: (4, model.qkv_size + model.heads * model.head_size),
            Block.MLP: (matrices, matrices * model.mlp_size),
        }
        experts = 0
        if model.experts:
            shared = model.experts.shared_size
            sizes[Block.EXPERTS] = (matrices if shared else 0, matrices * shared)
            local_experts = self._counts[Block.EXPERTS] * model.experts.count // plan.layout.ep
            experts = local_experts * matrices * (model.hidden_size + model.experts.size)
        if model.recurrent:
            sizes[Block.RECURRENT] = (5, model.recurrent.projection_size + model.recurrent.values)  # at most
        dense = 0
        for block, (projections, split_by_tp) in sizes.items():
            dense += self._counts[block] * (projections * model.hidden_size + split_by_tp // plan.layout.tp)
        lora_rank = plan.settings.policy.lora.dim
        return ParameterCounts(lora_rank * dense, lora_rank * experts)

    @property
    def _optimizer_shard(self) -> int:
        """The number of parameters whose optimizer state this worker holds."""
        layout = self.plan.layout
        trained = self._trained()
        return trained.dense // (layout.dp * layout.cp) + trained.experts * layout.ep // layout.stage_size

    def _resident(self) -> dict[str, int]:
        plan = self.plan
        shard = self._optimizer_shard
        copies = 3 if plan.precision == "bfloat16" else 2  # Adam's two moments, and master weights
        resident = {"weights": plan.dtype_bytes * sum(self._parameters), "optimizer": copies * FLOAT32_BYTES * shard}
        if plan.offloads_moments:
            resident["optimizer"] -= 2 * FLOAT32_BYTES * max(0, shard - OFFLOAD_PIECE_NUMBERS)
        if plan.keeps_reference and plan.device == "cpu" and not plan.uses_lora:
            resident["reference"] = plan.dtype_bytes * shard
        return resident

    def _saved_per_token(self, layer: int) -> int:
        """Returns the bytes that a layer saves for the backward pass."""
        return sum(self._saved_by_block[block] for block in self.plan.model.blocks[layer])

    @cached_property
    def _saved_by_block(self) -> dict[Block, int]:
        """For one token: the inputs and outputs of a block's norms and attention, and those of its activation."""
        plan = self.plan
        model = plan.model
        tp = plan.layout.tp
        dtype_bytes = plan.dtype_bytes
        hidden = model.hidden_size // plan.layout.sequence_shards
        queries = model.heads * model.head_size // tp
        keys = max(1, model.kv_heads // tp) * model.head_size
        # On CPU, PyTorch's norm keeps two float32 tensors.
        norm = 2 * dtype_bytes if plan.device == "cuda" else 2 * FLOAT32_BYTES + dtype_bytes
        if model.zero_centered_norms and plan.device == "cuda" and not plan.transformer_engine:
            norm = FLOAT32_BYTES + dtype_bytes

        attention = dtype_bytes * (2 * queries + 2 * keys)
        if model.qk_norm:
            attention += (queries + keys) * norm
        if model.output_gate:
            attention += (FLOAT32_BYTES + dtype_bytes) * queries
        if model.latent:
            attention += norm * (model.latent.rank + (model.latent.query_rank or 0)) // tp + dtype_bytes * queries
        mlp_tensors = 3 if plan.device == "cuda" and plan.kernels.fused_layers else 5
        if not model.gated_mlp:
            mlp_tensors = 2
        saved = {Block.ATTENTION: attention, Block.MLP: dtype_bytes * mlp_tensors * (model.mlp_size // tp)}
        if model.experts:
            units = self._expert_units
            saved[Block.EXPERTS] = dtype_bytes * ((mlp_tensors + 1) * units + model.experts.top_k * hidden)
            if plan.precision == "bfloat16":
                saved[Block.EXPERTS] += FLOAT32_BYTES * hidden  # the router's input
        if model.recurrent:
            saved[Block.RECURRENT] = recurrent_memory.saved_per_token(plan)
        return {block: hidden * norm + size for block, size in saved.items()}

    def _training_activations(self) -> int:
        plan = self.plan
        hidden = plan.model.hidden_size
        dtype_bytes = plan.dtype_bytes
        tokens = self._tokens
        microbatches_in_flight = plan.layout.pp - self.index
        by_layer = [self._saved_per_token(layer) for layer in self.layers]
        if plan.recomputes:
            layer_inputs = microbatches_in_flight * len(by_layer) * hidden // plan.layout.sequence_shards
            saved = layer_inputs * dtype_bytes + max(by_layer)
        else:
            saved = microbatches_in_flight * sum(by_layer)
        mlp = max(map(self._mlp_units, self.layers))
        mlp_backward = dtype_bytes * (tokens * (3 * mlp + self._routed_inputs) + 2 * mlp * hidden)
        passing = max(self._head_bytes, mlp_backward, self._attention_backward(), tokens * self._scan_bytes_per_token)
        at_the_head = tokens * (saved + 3 * dtype_bytes * hidden) + passing
        embedding_gradient = dtype_bytes * plan.vocab_shard * hidden  # it comes last, when the rest is freed
        return max(at_the_head, embedding_gradient)

    def _attention_backward(self) -> int:
        """Under CP it gathers the whole microbatch's keys and values, and sums their gradients in float32."""
        plan = self.plan
        model = plan.model
        dtype_bytes = plan.dtype_bytes
        if plan.layout.cp == 1:
            return 0
        queries = model.heads * model.head_size // plan.layout.tp
        keys = max(1, model.kv_heads // plan.layout.tp) * model.head_size
        gathered = 2 * keys * (dtype_bytes + FLOAT32_BYTES)
        # The kernel takes its own copy of both and returns their gradients, of which one at a time is widened.
        in_kernel = 2 * keys * 2 * dtype_bytes + FLOAT32_BYTES * keys
        if plan.device == "cuda" and queries > keys:  # FlashAttention first gives them for each query head
            in_kernel += 2 * queries * dtype_bytes
        return plan.largest_microbatch * (gathered + in_kernel)
