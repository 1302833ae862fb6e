"""Which of Hugging Face's tensors lie where in a rank's parameters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from megatron.core import parallel_state

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.layers import fuses_norms, stage_layers


class Slice(NamedTuple):
    """A stretch of a Hugging Face tensor along one dimension, and where it starts in a parameter."""

    hf_start: int
    local_start: int
    length: int


@dataclass(frozen=True)
class ShardSpec:
    """A Hugging Face tensor, and the slices of it along `dim` that one of this rank's parameters holds."""

    name: str
    shape: tuple[int, ...]
    parameter: str
    slices: list[Slice]
    dim: int = 0
    replicated: bool = False
    """Whether every TP rank holds all of the tensor."""
    is_expert: bool = False
    is_tied_copy: bool = False
    """Whether this is a tied head on another stage than the embedding."""


def local_weight_map(plan: Plan) -> list[ShardSpec]:
    """Returns the specs of all tensors that this rank holds a shard of."""
    local_experts = plan.model.experts.count // plan.layout.ep if plan.model.experts else 0
    first_expert = local_experts * parallel_state.get_expert_model_parallel_rank()
    return list(_Mapper(plan, range(first_expert, first_expert + local_experts)).stage(stage_layers(plan)))


def all_hf_names(plan: Plan) -> set[str]:
    experts = range(plan.model.experts.count if plan.model.experts else 0)
    return {spec.name for spec in _Mapper(plan, experts).stage(range(plan.model.layers))}


class _Mapper:
    """Lists this TP rank's specs. In its methods, `hf` and `ours` are a module's prefixes in the two namings."""

    def __init__(self, plan: Plan, local_experts: range) -> None:
        self.plan = plan
        self.model = plan.model
        self.local_experts = local_experts
        self.hidden = plan.model.hidden_size
        self.tp = plan.layout.tp
        self.tp_rank = parallel_state.get_tensor_model_parallel_rank()

    def stage(self, layers: range) -> Iterator[ShardSpec]:
        model = self.model
        vocab_shard = self.plan.layout.padded_vocab_size(model.vocab_size) // self.tp
        embedding = ShardSpec(
            name="model.embed_tokens.weight",
            shape=(model.vocab_size, self.hidden),
            parameter="embedding.word_embeddings.weight",
            slices=self._local_slices([Slice(0, 0, model.vocab_size)], vocab_shard),
        )
        if layers.start == 0:
            yield embedding
        for index, layer in enumerate(layers):
            hf = f"model.layers.{layer}."
            yield from self._attention_layer(hf, f"decoder.layers.{2 * index}.")
            yield from self._mlp_layer(hf, f"decoder.layers.{2 * index + 1}.", model.has_experts(layer))
        if layers.stop == model.layers:
            yield _replicated("model.norm.weight", "decoder.final_norm.weight", (self.hidden,))
            if not model.tied_head:
                yield replace(embedding, name="lm_head.weight", parameter="output_layer.weight")
            elif layers.start:
                yield replace(embedding, parameter="output_layer.weight", is_tied_copy=True)

    def _attention_layer(self, hf: str, ours: str) -> Iterator[ShardSpec]:
        is_fused = fuses_norms(self.plan) and not self.model.latent
        norm = "self_attention.linear_qkv.layer_norm_weight" if is_fused else "input_layernorm.weight"
        yield _replicated(f"{hf}input_layernorm.weight", f"{ours}{norm}", (self.hidden,))
        attention = self._mla if self.model.latent else self._attention
        yield from attention(f"{hf}self_attn.", f"{ours}self_attention.")

    def _mlp_layer(self, hf: str, ours: str, is_moe: bool) -> Iterator[ShardSpec]:
        is_fused = fuses_norms(self.plan) and not is_moe
        norm = "mlp.linear_fc1.layer_norm_weight" if is_fused else "pre_mlp_layernorm.weight"
        yield _replicated(f"{hf}post_attention_layernorm.weight", f"{ours}{norm}", (self.hidden,))
        if is_moe:
            yield from self._moe(f"{hf}mlp.", f"{ours}mlp.")
        else:
            yield from self._mlp(f"{hf}mlp.", f"{ours}mlp.", self.model.mlp_size)

    def _attention(self, hf: str, ours: str) -> Iterator[ShardSpec]:
        model = self.model
        head_size = model.head_size
        # Megatron stores each KV head's queries, key and value together, and cuts that matrix evenly.
        query_size = model.heads // model.kv_heads * head_size
        group_size = query_size + 2 * head_size
        projections = [("q", 0, query_size), ("k", query_size, head_size), ("v", query_size + head_size, head_size)]
        for projection, offset, size in projections:
            unsharded = [Slice(head * size, head * group_size + offset, size) for head in range(model.kv_heads)]
            slices = self._local_slices(unsharded, model.qkv_size // self.tp)
            outputs = model.kv_heads * size
            yield ShardSpec(f"{hf}{projection}_proj.weight", (outputs, self.hidden), f"{ours}linear_qkv.weight", slices)
            if model.qkv_bias:
                yield ShardSpec(f"{hf}{projection}_proj.bias", (outputs,), f"{ours}linear_qkv.bias", slices)
        if model.qk_norm:
            yield _replicated(f"{hf}q_norm.weight", f"{ours}q_layernorm.weight", (head_size,))
            yield _replicated(f"{hf}k_norm.weight", f"{ours}k_layernorm.weight", (head_size,))
        if model.sinks:
            yield self._sharded(f"{hf}sinks", f"{ours}core_attention.sinks", (model.heads,))
        output_shape = (self.hidden, model.heads * head_size)
        yield self._sharded(f"{hf}o_proj.weight", f"{ours}linear_proj.weight", output_shape, dim=1)
        if model.other_biases:
            yield _replicated(f"{hf}o_proj.bias", f"{ours}linear_proj.bias", (self.hidden,))

    def _mla(self, hf: str, ours: str) -> Iterator[ShardSpec]:
        def replicated(module: str, shape: tuple[int, ...]) -> ShardSpec:
            return _replicated(f"{hf}{module}.weight", f"{ours}{module}.weight", shape)

        def sharded(module: str, shape: tuple[int, ...], dim: int = 0) -> ShardSpec:
            return self._sharded(f"{hf}{module}.weight", f"{ours}{module}.weight", shape, dim)

        heads = self.model.heads
        head_size = self.model.head_size
        mla = self.model.latent
        assert mla
        if mla.query_rank:
            yield replicated("q_a_proj", (mla.query_rank, self.hidden))
            yield replicated("q_a_layernorm", (mla.query_rank,))
            yield sharded("q_b_proj", (heads * head_size, mla.query_rank))
        else:
            yield sharded("q_proj", (heads * head_size, self.hidden))
        yield replicated("kv_a_proj_with_mqa", (mla.rank + mla.rope_size, self.hidden))
        yield replicated("kv_a_layernorm", (mla.rank,))
        yield sharded("kv_b_proj", (heads * (head_size - mla.rope_size + mla.value_size), mla.rank))
        yield sharded("o_proj", (self.hidden, heads * mla.value_size), dim=1)

    def _mlp(self, hf: str, ours: str, size: int) -> Iterator[ShardSpec]:
        gate_up = f"{ours}linear_fc1.weight"
        yield self._sharded(f"{hf}gate_proj.weight", gate_up, (size, self.hidden))
        yield self._sharded(f"{hf}up_proj.weight", gate_up, (size, self.hidden), local_start=size // self.tp)
        yield self._sharded(f"{hf}down_proj.weight", f"{ours}linear_fc2.weight", (self.hidden, size), dim=1)

    def _moe(self, hf: str, ours: str) -> Iterator[ShardSpec]:
        experts = self.model.experts
        assert experts
        linear_tensors = ["weight", "bias"] if self.model.other_biases else ["weight"]
        router_tensors = [*linear_tensors, "e_score_correction_bias"] if experts.groups else linear_tensors
        for tensor in router_tensors:
            shape = (experts.count, self.hidden) if tensor == "weight" else (experts.count,)
            yield _replicated(f"{hf}{experts.router_name}.{tensor}", f"{ours}router.{tensor}", shape)
        if experts.shared_size:
            yield from self._mlp(f"{hf}shared_experts.", f"{ours}shared_experts.", experts.shared_size)
        projections = [  # each with its layer, its start among that layer's outputs, its outputs and its inputs
            ("gate", "linear_fc1", 0, experts.size, self.hidden),
            ("up", "linear_fc1", experts.size, experts.size, self.hidden),
            ("down", "linear_fc2", 0, self.hidden, experts.size),
        ]
        layer_outputs = {"linear_fc1": 2 * experts.size, "linear_fc2": self.hidden}
        for local_index, expert in enumerate(self.local_experts):
            for projection, layer, start, outputs, inputs in projections:
                for tensor in linear_tensors:
                    parameter = f"{ours}experts.{layer}.{tensor}"
                    local_start = start
                    if self.plan.groups_experts_in_engine:  # Transformer Engine has a parameter for each expert
                        parameter += str(local_index)
                    else:
                        local_start += local_index * layer_outputs[layer]
                    yield ShardSpec(
                        name=f"{hf}experts.{expert}.{projection}_proj.{tensor}",
                        shape=(outputs, inputs) if tensor == "weight" else (outputs,),
                        parameter=parameter,
                        slices=[Slice(0, local_start, outputs)],
                        is_expert=True,
                    )

    def _sharded(
        self, name: str, parameter: str, shape: tuple[int, ...], dim: int = 0, local_start: int = 0
    ) -> ShardSpec:
        shard_size = shape[dim] // self.tp
        return ShardSpec(name, shape, parameter, [Slice(self.tp_rank * shard_size, local_start, shard_size)], dim)

    def _local_slices(self, unsharded: list[Slice], shard_size: int) -> list[Slice]:
        """Returns the parts of an unsharded parameter's slices that fall in this rank's shard."""
        shard_start = self.tp_rank * shard_size
        slices = []
        for hf_start, unsharded_start, length in unsharded:
            start = max(unsharded_start, shard_start)
            stop = min(unsharded_start + length, shard_start + shard_size)
            if start < stop:
                slices.append(Slice(hf_start + start - unsharded_start, start - shard_start, stop - start))
        return slices


def _replicated(name: str, parameter: str, shape: tuple[int, ...]) -> ShardSpec:
    return ShardSpec(name, shape, parameter, [Slice(0, 0, shape[0])], replicated=True)
