"""Which of Hugging Face's tensors lie where in a rank's parameters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from megatron.core import parallel_state

from nemo_rl_lite.models.architecture import Architecture, Block
from nemo_rl_lite.models.score_head import SCORE_WEIGHT
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron import recurrent_layout
from nemo_rl_lite.worker.megatron.layers import fuses_norms, stage_layers

HF_MODULES = {
    Block.ATTENTION: ("input_layernorm", "self_attn"),
    Block.RECURRENT: ("input_layernorm", "linear_attn"),
    Block.MLP: ("post_attention_layernorm", "mlp"),
    Block.EXPERTS: ("post_attention_layernorm", "mlp"),
}
"""Each block's norm and module, in a layer of two blocks."""
FIRST_LINEARS = {Block.ATTENTION: "linear_qkv", Block.RECURRENT: "in_proj", Block.MLP: "linear_fc1"}
"""The layers into which Transformer Engine fuses their block's norm."""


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
        self.fc1_projections = ["gate", "up"] if plan.model.gated_mlp else ["up"]
        self.tp = plan.layout.tp
        self.tp_rank = parallel_state.get_tensor_model_parallel_rank()

    def stage(self, layers: range) -> Iterator[ShardSpec]:
        model = self.model
        names = model.names
        embedding = ShardSpec(
            name=names.embedding_weight,
            shape=(model.vocab_size, self.hidden),
            parameter="embedding.word_embeddings.weight",
            slices=self._local_slices([Slice(0, 0, model.vocab_size)], self.plan.vocab_shard),
        )
        if layers.start == 0:
            yield embedding
        blocks = [(layer, block) for layer in layers for block in model.blocks[layer]]
        for index, (layer, block) in enumerate(blocks):
            yield from self._block(block, f"{names.prefix}layers.{layer}.", f"decoder.layers.{index}.")
        if layers.stop == model.layers:
            yield _replicated(f"{names.prefix}{names.final_norm}.weight", "decoder.final_norm.weight", (self.hidden,))
            if model.score_head:
                yield _replicated(SCORE_WEIGHT, "output_layer.weight", (1, self.hidden))
            elif not model.tied_head:
                yield replace(embedding, name="lm_head.weight", parameter="output_layer.weight")
            elif layers.start:
                yield replace(embedding, parameter="output_layer.weight", is_tied_copy=True)

    def _block(self, block: Block, hf: str, ours: str) -> Iterator[ShardSpec]:
        model = self.model
        hf_norm, hf_module = ("norm", "mixer") if model.single_blocks else HF_MODULES[block]
        is_mixer = block in (Block.ATTENTION, Block.RECURRENT)
        module = "self_attention" if is_mixer else "mlp"
        norm = "input_layernorm.weight" if is_mixer else "pre_mlp_layernorm.weight"
        is_mla = block is Block.ATTENTION and model.latent
        if fuses_norms(self.plan) and block in FIRST_LINEARS and not is_mla:
            norm = f"{module}.{FIRST_LINEARS[block]}.layer_norm_weight"
        yield _replicated(f"{hf}{hf_norm}.weight", f"{ours}{norm}", (self.hidden,))
        specs_of = {
            Block.ATTENTION: self._mla if is_mla else self._attention,
            Block.RECURRENT: self._recurrent,
            Block.MLP: lambda hf, ours: self._mlp(hf, ours, model.mlp_size),
            Block.EXPERTS: self._moe,
        }
        yield from specs_of[block](f"{hf}{hf_module}.", f"{ours}{module}.")

    def _attention(self, hf: str, ours: str) -> Iterator[ShardSpec]:
        model = self.model
        head_size = model.head_size
        for projection, unsharded in _qkv_slices(model).items():
            slices = self._local_slices(unsharded, model.qkv_size // self.tp)
            outputs = sum(length for _, _, length in unsharded)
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

    def _recurrent(self, hf: str, ours: str) -> Iterator[ShardSpec]:
        shape = self.model.recurrent
        assert shape
        for module, parts in recurrent_layout.input_projections(shape).items():
            outputs, slices = self._recurrent_slices(parts)
            yield ShardSpec(f"{hf}{module}.weight", (outputs, self.hidden), f"{ours}in_proj.weight", slices)
        channels, slices = self._recurrent_slices(recurrent_layout.convolution(shape))
        yield ShardSpec(f"{hf}conv1d.weight", (channels, 1, shape.conv_width), f"{ours}conv_weight", slices)
        if shape.conv_bias:
            yield ShardSpec(f"{hf}conv1d.bias", (channels,), f"{ours}conv_bias", slices)
        for name in ("A_log", "dt_bias"):
            yield self._sharded(f"{hf}{name}", f"{ours}{name}", (shape.heads,))
        if shape.kind == "mamba":
            yield self._sharded(f"{hf}D", f"{ours}D", (shape.heads,))
            yield self._sharded(f"{hf}norm.weight", f"{ours}norm_weight", (shape.values,))
        else:
            yield _replicated(f"{hf}norm.weight", f"{ours}norm_weight", (shape.value_size,))
        yield self._sharded(f"{hf}out_proj.weight", f"{ours}out_proj.weight", (self.hidden, shape.values), dim=1)

    def _recurrent_slices(self, parts: recurrent_layout.Parts) -> tuple[int, list[Slice]]:
        assert self.model.recurrent
        rows, slices = recurrent_layout.local_rows(self.model.recurrent, parts, self.tp, self.tp_rank)
        return rows, [Slice(*numbers) for numbers in slices]

    def _mlp(self, hf: str, ours: str, size: int) -> Iterator[ShardSpec]:
        for index, projection in enumerate(self.fc1_projections):
            module = f"{hf}{projection}_proj"
            local_start = index * size // self.tp
            yield self._sharded(f"{module}.weight", f"{ours}linear_fc1.weight", (size, self.hidden), 0, local_start)
            if self.model.other_biases:
                yield self._sharded(f"{module}.bias", f"{ours}linear_fc1.bias", (size,), 0, local_start)
        yield self._sharded(f"{hf}down_proj.weight", f"{ours}linear_fc2.weight", (self.hidden, size), dim=1)
        if self.model.other_biases:
            yield _replicated(f"{hf}down_proj.bias", f"{ours}linear_fc2.bias", (self.hidden,))

    def _moe(self, hf: str, ours: str) -> Iterator[ShardSpec]:
        experts = self.model.experts
        assert experts
        linear_tensors = ["weight", "bias"] if self.model.other_biases else ["weight"]
        router_tensors = [*linear_tensors, "e_score_correction_bias"] if experts.groups else linear_tensors
        for tensor in router_tensors:
            shape = (experts.count, self.hidden) if tensor == "weight" else (experts.count,)
            yield _replicated(f"{hf}{experts.router_name}.{tensor}", f"{ours}router.{tensor}", shape)
        if experts.shared_size:
            yield from self._mlp(f"{hf}{experts.shared_name}.", f"{ours}shared_experts.", experts.shared_size)
            if experts.shared_gate:
                gate = f"{hf}{experts.shared_name}_gate.weight"
                yield _replicated(gate, f"{ours}shared_experts.gate_weight", (1, self.hidden))
        projections = [  # each with its layer, its start among that layer's outputs, its outputs and its inputs
            (projection, "linear_fc1", index * experts.size, experts.size, self.hidden)
            for index, projection in enumerate(self.fc1_projections)
        ]
        projections.append(("down", "linear_fc2", 0, self.hidden, experts.size))
        layer_outputs = {"linear_fc1": len(self.fc1_projections) * experts.size, "linear_fc2": self.hidden}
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


def _qkv_slices(model: Architecture) -> dict[str, list[Slice]]:
    """Megatron stores each KV head's queries, gates, key and value together, and cuts that matrix evenly."""
    size = model.head_size
    group_heads = model.heads // model.kv_heads
    group_size = model.qkv_size // model.kv_heads
    groups = range(model.kv_heads)
    if model.output_gate:  # Hugging Face has each head's gate after its query
        places = product(groups, range(group_heads), (0, group_heads))
        starts = [group * group_size + (head + offset) * size for group, head, offset in places]
        query = [Slice(index * size, start, size) for index, start in enumerate(starts)]
    else:
        query = [Slice(group * group_heads * size, group * group_size, group_heads * size) for group in groups]
    return {
        "q": query,
        "k": [Slice(group * size, (group + 1) * group_size - 2 * size, size) for group in groups],
        "v": [Slice(group * size, (group + 1) * group_size - size, size) for group in groups],
    }


def _replicated(name: str, parameter: str, shape: tuple[int, ...]) -> ShardSpec:
    return ShardSpec(name, shape, parameter, [Slice(0, 0, shape[0])], replicated=True)
