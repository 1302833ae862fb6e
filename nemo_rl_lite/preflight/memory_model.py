"""The bytes of the tensors that one worker holds at its peak. Experts are taken to be evenly loaded."""

from dataclasses import dataclass
from functools import cached_property

from nemo_rl_lite.planning.plan import Plan


def sampled_rows(plan: Plan) -> int:
    """At once, on one worker."""
    rollout = plan.settings.rollout
    assert rollout
    return min(plan.decode_rows, -(-rollout.samples_per_step // plan.layout.replicas))


def stages_of(plan: Plan) -> list["Stage"]:
    return [Stage(plan, at, layers) for at, layers in enumerate(plan.layout.stages(plan.model.layers))]


@dataclass(frozen=True)
class Stage:
    plan: Plan
    index: int
    layers: range

    def training(self) -> dict[str, int]:
        return self._resident() | {
            "gradients": 4 * sum(self._trained()),
            **({"KV cache": self.plan.kv_cache_tokens * self.cache_token} if self.plan.keeps_cache else {}),
            "activations": self._training_activations(),
        }

    def sampling(self) -> dict[str, int]:
        plan = self.plan
        tokens = max(plan.prefill_tokens, min(self._tokens, plan.longest_row_tokens))
        prefill = tokens * self._width * (5 * max(map(self._mlp_units, self.layers)) + self._routed_inputs)
        logits = sampled_rows(plan) * self._vocabulary * plan.layout.tp * 2 * self._width * self._is_last
        return self._resident() | {
            **({} if plan.frees_gradients else {"gradients": 4 * sum(self._trained())}),
            "KV cache": plan.kv_cache_tokens * self.cache_token,
            "activations": max(prefill, logits, self._decoding_experts()),
        }

    def state(self) -> int:
        """What no shorter row and no smaller microbatch would save."""
        return sum(self._resident().values()) + 4 * sum(self._trained())

    def host(self) -> dict[str, int]:
        """In host memory, beside what `training` and `sampling` count."""
        plan, parts = self.plan, {}
        if plan.trains and plan.settings.checkpointing.enabled:
            parts["checkpoint"] = 3 * 4 * self._shard  # float32 weights and two moments, while they are written
        if plan.trains and plan.keeps_reference and plan.device == "cuda" and not plan.uses_lora:
            parts["reference"] = self._width * self._shard
        return parts

    @property
    def cache_token(self) -> int:
        planes, heads, size = self.plan.model.cache_shape(self.plan.layout.tp)
        return len(self.layers) * planes * heads * size * self._width

    @property
    def _width(self) -> int:
        return 2 if self.plan.precision == "bfloat16" else 4

    @property
    def _is_last(self) -> bool:
        return self.index == self.plan.layout.pp - 1

    @property
    def _tokens(self) -> int:
        return self.plan.largest_microbatch // self.plan.layout.cp

    @property
    def _vocabulary(self) -> int:
        return self.plan.layout.padded_vocab_size(self.plan.model.vocab_size) // self.plan.layout.tp

    @property
    def _routed_inputs(self) -> int:
        """The copies of a token on their way to its experts and back."""
        model = self.plan.model
        return 3 * model.experts.top_k * model.hidden_size // self.plan.layout.tp if model.experts else 0

    def _decoding_experts(self) -> int:
        """A decode step makes room for every choice of every row in the EP group."""
        plan, experts = self.plan, self.plan.model.experts
        if not experts:
            return 0
        rows = sampled_rows(plan) * plan.layout.ep // (plan.layout.tp * plan.layout.pp)
        return rows * experts.top_k * (3 * experts.size + plan.model.hidden_size) * self._width

    def _mlp_units(self, layer: int) -> int:
        model, experts = self.plan.model, self.plan.model.experts
        routed = experts and model.has_experts(layer) and experts.top_k * experts.size + experts.shared_size
        return (routed or model.mlp_size) // self.plan.layout.tp

    @cached_property
    def _parameters(self) -> tuple[int, int]:
        """Those that DP and CP repeat, and the experts'."""
        model, layout = self.plan.model, self.plan.layout
        tables = (self.index == 0) + (self._is_last and (layout.pp > 1 or not model.tied_head))
        dense = sum(model.dense_parameters(layer, layout.tp) for layer in self.layers)
        experts = sum(map(model.expert_parameters, self.layers)) // layout.ep
        return dense + tables * self._vocabulary * model.hidden_size, experts

    def _trained(self) -> tuple[int, int]:
        plan, model = self.plan, self.plan.model
        if not plan.uses_lora:
            return self._parameters if plan.trains else (0, 0)
        dense, experts, hidden = 0, 0, model.hidden_size
        for layer in self.layers:
            mlp = model.mlp_size
            if model.experts and model.has_experts(layer):
                mlp = model.experts.shared_size
                experts += 3 * (hidden + model.experts.size) * model.experts.count // plan.layout.ep
            split = model.qkv_size + model.heads * model.head_size + 3 * mlp  # too many with latent attention
            dense += (7 if mlp else 4) * hidden + split // plan.layout.tp
        rank = plan.settings.policy.megatron_cfg.peft.dim
        return rank * dense, rank * experts

    @property
    def _shard(self) -> int:
        """The parameters whose optimizer state this worker holds."""
        layout, (dense, experts) = self.plan.layout, self._trained()
        return dense // (layout.dp * layout.cp) + experts * layout.ep // layout.stage_size

    def _resident(self) -> dict[str, int]:
        plan, shard = self.plan, self._shard
        master = 4 if plan.precision == "bfloat16" else 0
        resident = {"weights": self._width * sum(self._parameters), "optimizer": (8 + master) * shard}
        if plan.keeps_reference and plan.device == "cpu" and not plan.uses_lora:
            resident["reference"] = self._width * shard
        return resident

    def _kept(self, layer: int) -> int:
        """Of one token: each norm's input and output, attention's inputs and output, and the MLP's insides."""
        plan, model, tp, width = self.plan, self.plan.model, self.plan.layout.tp, self._width
        hidden = model.hidden_size // plan.layout.sequence_shards
        queries, keys = model.heads * model.head_size // tp, max(1, model.kv_heads // tp) * model.head_size
        norm = 2 * width if plan.device == "cuda" else 8 + width  # on CPU, PyTorch's keeps two float32 tensors
        mlp = (3 if plan.device == "cuda" and plan.kernels.fused_layers else 5) * self._mlp_units(layer)
        kept = 2 * hidden * norm + width * (2 * queries + 2 * keys + mlp) + model.qk_norm * (queries + keys) * norm
        if model.latent:
            kept += norm * (model.latent.rank + (model.latent.query_rank or 0)) // tp + width * queries
        if model.experts and model.has_experts(layer):
            kept += width * (model.experts.top_k * hidden + self._mlp_units(layer)) + (width < 4) * 4 * hidden
        return kept

    def _training_activations(self) -> int:
        plan, model, width, tokens = self.plan, self.plan.model, self._width, self._tokens
        under_way, layers = plan.layout.pp - self.index, list(map(self._kept, self.layers))
        kept = under_way * sum(layers)
        if plan.settings.policy.megatron_cfg.activation_checkpointing:
            kept = under_way * len(layers) * model.hidden_size // plan.layout.sequence_shards * width + max(layers)
        logit = width if plan.device == "cuda" else width + 4
        head = min(tokens, plan.head_chunk_tokens) * self._vocabulary * logit * self._is_last
        mlp = max(map(self._mlp_units, self.layers))
        backward = width * (tokens * (3 * mlp + self._routed_inputs) + 2 * mlp * model.hidden_size)
        at_the_head = tokens * (kept + 3 * width * model.hidden_size) + max(head, backward, self._attention_backward())
        return max(at_the_head, width * self._vocabulary * model.hidden_size)  # the embedding's gradient comes last

    def _attention_backward(self) -> int:
        """Under CP it gathers the whole microbatch's keys and values, and sums their gradients in float32."""
        plan, model, width = self.plan, self.plan.model, self._width
        if plan.layout.cp == 1:
            return 0
        queries = model.heads * model.head_size // plan.layout.tp
        keys = max(1, model.kv_heads // plan.layout.tp) * model.head_size
        gathered = 2 * keys * (width + 4)
        # The kernel takes its own copy of both and returns their gradients, of which one at a time is widened.
        in_kernel = 2 * keys * 2 * width + 4 * keys
        if plan.device == "cuda" and queries > keys:  # FlashAttention first gives them for each query head
            in_kernel += 2 * queries * width
        return plan.largest_microbatch * (gathered + in_kernel)
