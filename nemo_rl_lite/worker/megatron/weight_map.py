"""Which of Hugging Face's tensors lie where in a rank's parameters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from megatron.core import parallel_state

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.layers import own_layers


@dataclass(frozen=True)
class ShardSpec:
    """A Hugging Face tensor, and the runs of it along `dim` that one of this rank's parameters holds."""

    name: str
    shape: tuple[int, ...]
    parameter: str
    runs: list[tuple[int, int, int]]
    """Start in the whole tensor, start in the parameter, length."""
    dim: int = 0
    replicated: bool = False
    """Every TP rank holds all of it."""
    of_expert: bool = False
    is_copy: bool = False
    """A tied head on another stage than the embedding."""


def own_mapping(plan: Plan) -> list[ShardSpec]:
    each = plan.model.experts.count // plan.layout.ep if plan.model.experts else 0
    first = each * parallel_state.get_expert_model_parallel_rank()
    return list(_Mapper(plan, range(first, first + each)).stage(own_layers(plan)))


def all_names(plan: Plan) -> set[str]:
    experts = range(plan.model.experts.count if plan.model.experts else 0)
    return {mapped.name for mapped in _Mapper(plan, experts).stage(range(plan.model.layers))}


class _Mapper:
    def __init__(self, plan: Plan, experts: range) -> None:
        self.plan, self.model, self.experts, self.hidden = plan, plan.model, experts, plan.model.hidden_size
        self.tp, self.rank = plan.layout.tp, parallel_state.get_tensor_model_parallel_rank()
        # Transformer Engine keeps a norm's weight in the linear layer that follows it.
        self.fused_norms = plan.transformer_engine and not plan.uses_lora

    def stage(self, layers: range) -> Iterator[ShardSpec]:
        model, rows = self.model, self.plan.layout.padded_vocab_size(self.model.vocab_size) // self.tp
        runs = self._own([(0, 0, model.vocab_size)], rows)
        table = ShardSpec(
            "model.embed_tokens.weight", (model.vocab_size, self.hidden), "embedding.word_embeddings.weight", runs
        )
        if layers.start == 0:
            yield table
        for at, layer in enumerate(layers):
            source, first, second = (
                f"model.layers.{layer}.",
                f"decoder.layers.{2 * at}.",
                f"decoder.layers.{2 * at + 1}.",
            )
            fused = self.fused_norms and not model.latent
            norm = "self_attention.linear_qkv.layer_norm_" if fused else "input_layernorm."
            yield _whole(f"{source}input_layernorm.weight", f"{first}{norm}weight", self.hidden)
            yield from (self._latent if model.latent else self._attention)(
                f"{source}self_attn.", f"{first}self_attention."
            )
            norm = (
                "mlp.linear_fc1.layer_norm_"
                if self.fused_norms and not model.has_experts(layer)
                else "pre_mlp_layernorm."
            )
            yield _whole(f"{source}post_attention_layernorm.weight", f"{second}{norm}weight", self.hidden)
            pair = f"{source}mlp.", f"{second}mlp."
            yield from self._moe(*pair) if model.has_experts(layer) else self._mlp(*pair, model.mlp_size)
        if layers.stop == model.layers:
            yield _whole("model.norm.weight", "decoder.final_norm.weight", self.hidden)
            if not model.tied_head:
                yield replace(table, name="lm_head.weight", parameter="output_layer.weight")
            elif layers.start:
                yield replace(table, parameter="output_layer.weight", is_copy=True)

    def _attention(self, source: str, target: str) -> Iterator[ShardSpec]:
        model, size = self.model, self.model.head_size
        # Megatron stores each KV head's queries, key and value together, and cuts that run of rows evenly.
        queries = model.heads // model.kv_heads * size
        for part, offset, rows in (("q", 0, queries), ("k", queries, size), ("v", queries + size, size)):
            whole = [(head * rows, head * (queries + 2 * size) + offset, rows) for head in range(model.kv_heads)]
            runs, height = self._own(whole, model.qkv_size // self.tp), model.kv_heads * rows
            yield ShardSpec(f"{source}{part}_proj.weight", (height, self.hidden), f"{target}linear_qkv.weight", runs)
            if model.qkv_bias:
                yield ShardSpec(f"{source}{part}_proj.bias", (height,), f"{target}linear_qkv.bias", runs)
        if model.qk_norm:
            yield from (_whole(f"{source}{x}_norm.weight", f"{target}{x}_layernorm.weight", size) for x in "qk")
        if model.sinks:
            yield self._split(f"{source}sinks", f"{target}core_attention.sinks", (model.heads,))
        yield self._split(f"{source}o_proj.weight", f"{target}linear_proj.weight", (self.hidden, model.heads * size), 1)
        if model.other_biases:
            yield _whole(f"{source}o_proj.bias", f"{target}linear_proj.bias", self.hidden)

    def _latent(self, source: str, target: str) -> Iterator[ShardSpec]:
        def names(part: str) -> tuple[str, str]:
            return f"{source}{part}.weight", f"{target}{part}.weight"

        heads, size, latent = self.model.heads, self.model.head_size, self.model.latent
        assert latent
        if latent.query_rank:
            yield _whole(*names("q_a_proj"), latent.query_rank, self.hidden)
            yield _whole(*names("q_a_layernorm"), latent.query_rank)
            yield self._split(*names("q_b_proj"), (heads * size, latent.query_rank))
        else:
            yield self._split(*names("q_proj"), (heads * size, self.hidden))
        yield _whole(*names("kv_a_proj_with_mqa"), latent.rank + latent.rope_size, self.hidden)
        yield _whole(*names("kv_a_layernorm"), latent.rank)
        yield self._split(*names("kv_b_proj"), (heads * (size - latent.rope_size + latent.value_size), latent.rank))
        yield self._split(*names("o_proj"), (self.hidden, heads * latent.value_size), 1)

    def _mlp(self, source: str, target: str, size: int) -> Iterator[ShardSpec]:
        for place, part in enumerate(("gate", "up")):
            yield self._split(
                f"{source}{part}_proj.weight", f"{target}linear_fc1.weight", (size, self.hidden), 0, place
            )
        yield self._split(f"{source}down_proj.weight", f"{target}linear_fc2.weight", (self.hidden, size), 1)

    def _moe(self, source: str, target: str) -> Iterator[ShardSpec]:
        experts, kinds = self.model.experts, ["weight", "bias"][: 1 + self.model.other_biases]
        assert experts
        for kind in kinds + ["e_score_correction_bias"] * bool(experts.groups):
            shape = (experts.count, self.hidden) if kind == "weight" else (experts.count,)
            yield _whole(f"{source}{experts.router_name}.{kind}", f"{target}router.{kind}", *shape)
        if experts.shared_size:
            yield from self._mlp(f"{source}shared_experts.", f"{target}shared_experts.", experts.shared_size)
        wide = experts.size, self.hidden
        for local, expert in enumerate(self.experts):
            for part, linear, start, sides in (
                ("gate", 1, 0, wide),
                ("up", 1, experts.size, wide),
                ("down", 2, 0, wide[::-1]),
            ):
                for kind in kinds:
                    shape = sides if kind == "weight" else sides[:1]
                    parameter, offset = f"{target}experts.linear_fc{linear}.{kind}", start
                    if self.plan.groups_experts_in_engine:  # it has a parameter for each expert
                        parameter += str(local)
                    else:
                        offset += local * (2 * experts.size if linear == 1 else self.hidden)
                    name = f"{source}experts.{expert}.{part}_proj.{kind}"
                    yield ShardSpec(name, shape, parameter, [(0, offset, sides[0])], of_expert=True)

    def _split(self, name: str, parameter: str, shape: tuple[int, ...], dim: int = 0, place: int = 0) -> ShardSpec:
        share = shape[dim] // self.tp
        return ShardSpec(name, shape, parameter, [(self.rank * share, place * share, share)], dim)

    def _own(self, runs: list[tuple[int, int, int]], share: int) -> list[tuple[int, int, int]]:
        """The parts of runs over all ranks' rows that fall in this rank's share."""
        kept = []
        for start, place, length in runs:
            first, last = max(place, self.rank * share), min(place + length, (self.rank + 1) * share)
            if first < last:
                kept.append((start + first - place, first - self.rank * share, last - first))
        return kept


def _whole(name: str, parameter: str, *shape: int) -> ShardSpec:
    return ShardSpec(name, shape, parameter, [(0, 0, shape[0])], replicated=True)
