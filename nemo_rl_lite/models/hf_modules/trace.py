"""Describes a model by running its own code on stand-in weights. That takes seconds, and needs only its config."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, Literal

import torch
from torch import nn

from nemo_rl_lite.errors import UnsupportedModel, UserError
from nemo_rl_lite.hidden_modules import hiding_modules
from nemo_rl_lite.models.family import length_with_yarn
from nemo_rl_lite.models.hf_modules import compat, tp_plan
from nemo_rl_lite.models.hf_modules.footprint import MeasuredPass, footprint_of
from nemo_rl_lite.models.hf_modules.language_model import LanguageModel
from nemo_rl_lite.models.hf_modules.probe import NeedsPlainWay, Probe, SpanResult, describe
from nemo_rl_lite.models.hf_modules.skeleton import (
    LINEAR_CLASSES,
    ModelSource,
    build_skeleton,
    main_names,
    stored_tensors,
)
from nemo_rl_lite.models.hf_modules.stand_ins import StandIns
from nemo_rl_lite.models.traced import TracedAttention, TracedModel

NO_LIMIT = 2**20
"""The length of a model that states none."""
ROUTERS = ("gate", "router", "shared_expert_gate")
SCAN_CHUNK_KEYS = ("chunk_size", "mamba_chunk_size")
SCAN_CHUNK = 24
"""Mamba's chunk size changes no result, and the probe's few tokens would be padded to hundreds."""
GPU_LIBRARIES = ("fla", "causal_conv1d", "mamba_ssm")
"""transformers calls their kernels wherever they are installed, and the probe runs on CPU."""


def trace(source: ModelSource, precision: str, wanted_length: int, tries_spans: bool) -> TracedModel:
    """`wanted_length` is the longest sequence of the run, unless the model's limit is less."""
    config_text = (source.folder / "config.json").read_bytes()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other make it several times as slow
    try:
        return _trace(source, precision, wanted_length, tries_spans, config_text)
    except UserError:
        raise
    except Exception as error:  # the model's code may fail in any way
        raise UnsupportedModel(f"transformers could not build this model and run it: {describe(error)}") from None
    finally:
        torch.set_num_threads(threads)


@cache
def _trace(source: ModelSource, precision: str, wanted_length: int, tries_spans: bool, _: bytes) -> TracedModel:
    model, stand_ins = _with_stand_ins(source, torch.float32, "eager")
    config = model.model.config
    limit = length_limit(config.get_text_config())
    length = min(wanted_length, limit)
    vocab_size = model.vocab_size
    with stand_ins, torch.no_grad():
        with _noting_calls(model.model) as called:
            probe = Probe(model, stand_ins, vocab_size, length)
        if stand_ins.have_changed():
            raise UnsupportedModel("The model's forward pass changes its weights in evaluation mode.")
        probe.check_causality()
        logit_scale, logit_soft_cap = (1.0, None) if model.has_score_head else probe.head_function()
        steady_length = probe.longest_steady_length()
        spans, why_plain = _try_spans(probe)
        if not tries_spans:
            spans = SpanResult([], [])
            why_plain = "policy.dtensor_cfg.span_attention is false"
        own_cache = probe.own_cache(precision) if why_plain and not model.has_score_head else None
    layers = _decoder_layers(model.model, called)
    loaded = _loaded(model, stand_ins, layers)
    adapted = _adapted(model.model, layers, called)
    styles, why_no_tp = _tp_styles(model.model, layers)
    attention = _with_splits(model.model, spans, styles)
    if why_plain:
        _check_backward_pass(model, stand_ins, probe.rows)
    if source.runs_remote_code:
        _check_gradients_without_training_mode(model, stand_ins, probe.rows)

    own_attention: Literal["sdpa", "eager"] = "sdpa" if why_plain and _takes_sdpa(source, probe) else "eager"
    if precision != "float32" or own_attention != "eager":
        model, stand_ins = _with_stand_ins(source, getattr(torch, precision), own_attention)
    measured = MeasuredPass(model, stand_ins, takes_spans=not why_plain)
    experts: list[Any] = list(filter(compat.uses_experts_interface, model.modules()))
    first = attention[0] if attention else TracedAttention(1, 1, measured.hidden_size, scale=1.0)
    return TracedModel(
        family=config.model_type,
        transformers_type=config.model_type,
        layers=len(attention or layers),
        hidden_size=measured.hidden_size,
        mlp_size=0,
        heads=first.heads,
        kv_heads=first.kv_heads,
        head_size=first.head_size,
        vocab_size=vocab_size,
        tied_head=model.head.weight is getattr(model.model.get_input_embeddings(), "weight", None),
        norm_epsilon=0.0,
        max_length=steady_length if steady_length < length else limit,
        changes_with_length=steady_length < length,
        rope_share=0.0,  # the model turns its queries and keys itself
        attention_scale=first.scale,
        attention_soft_cap=first.soft_cap,
        sliding_window=next((call.window for call in attention if call.window), None),
        score_head=source.score_head() if source.with_score_head else None,
        runs_remote_code=source.runs_remote_code,
        loaded=loaded,
        decoder_layers=layers,
        adapted=adapted,
        attention=attention,
        why_plain=why_plain,
        own_attention=own_attention,
        own_cache=own_cache,
        logit_scale=logit_scale,
        logit_soft_cap=logit_soft_cap,
        has_experts_interface=bool(experts),
        groups_experts=all(side % 8 == 0 for module in experts for side in module.down_proj.shape[1:]),
        waits_for_host=measured.waits_for_host or bool(experts),  # before Hopper, the grouped product waits too
        tp_styles=styles,
        tp_counts=_tp_counts(model.model, styles, attention),
        why_no_tp=why_no_tp,
        footprint=footprint_of(model.model, measured, loaded, layers, adapted, styles),
    )


def _with_stand_ins(source: ModelSource, dtype: torch.dtype, attention: str) -> tuple[LanguageModel, StandIns]:
    config = source.config()
    for key in SCAN_CHUNK_KEYS:
        if hasattr(config.get_text_config(), key):
            setattr(config.get_text_config(), key, SCAN_CHUNK)
    with hiding_modules(GPU_LIBRARIES):
        skeleton = build_skeleton(source, dtype, attention, config)
    if any(parameter.ndim == 0 for parameter in skeleton.parameters()):
        raise UnsupportedModel("The model has a parameter without dimensions, which FSDP cannot shard.")
    return LanguageModel(skeleton), StandIns(skeleton)


def _takes_sdpa(source: ModelSource, probe: Probe) -> bool:
    """transformers' sdpa saves much memory. But it leaves out a soft cap, which small scores would not show."""
    if probe.has_soft_cap:
        return False
    try:
        model, stand_ins = _with_stand_ins(source, torch.float32, "sdpa")
    except ValueError:  # the model has none
        return False
    with stand_ins, torch.no_grad():
        return probe.is_like(model)


def length_limit(config: Any) -> int:
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or NO_LIMIT
    limit = length_with_yarn(stated, getattr(config, "rope_parameters", None) or {})
    return limit if limit > 0 else NO_LIMIT


def _try_spans(probe: Probe) -> tuple[SpanResult, str | None]:
    try:
        return probe.span_attention(), None
    except NeedsPlainWay as reason:
        return SpanResult([], []), str(reason)


@contextmanager
def _noting_calls(model: nn.Module) -> Iterator[set[nn.Module]]:
    called: set[nn.Module] = set()
    handles = [module.register_forward_pre_hook(lambda module, _: called.add(module)) for module in model.modules()]
    yield called
    for handle in handles:
        handle.remove()


def _decoder_layers(model: nn.Module, called: set[nn.Module]) -> tuple[str, ...]:
    """Returns the members of the outermost lists of modules that ran."""
    layers: list[str] = []
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not name.startswith(tuple(f"{layer}." for layer in layers)):
            layers += [f"{name}.{index}" for index, member in module.named_children() if member in called]
    if not layers:
        raise UnsupportedModel("The model has no list of decoder layers.")
    return tuple(layers)


def _loaded(model: LanguageModel, stand_ins: StandIns, layers: tuple[str, ...]) -> frozenset[str]:
    """All of a layer is loaded, since an expert that the probe's tokens missed is needed too."""
    prefixes = tuple(f"{layer}." for layer in layers)
    tensors = stored_tensors(model.model)
    head = {id(parameter) for parameter in model.head.parameters()}
    return frozenset(
        name
        for name, main in main_names(model.model).items()
        if main in stand_ins.used or main.startswith(prefixes) or id(tensors[name]) in head
    )


def _adapted(model: nn.Module, layers: tuple[str, ...], called: set[nn.Module]) -> tuple[str, ...]:
    """Returns the layers' linear modules, without routers and without those whose weight the model reads itself."""
    adapted = []
    for layer in layers:
        for name, module in model.get_submodule(layer).named_modules(prefix=layer):
            is_reached = module in called or ".experts." in name
            if type(module) in LINEAR_CLASSES and is_reached and not set(name.split(".")) & set(ROUTERS):
                adapted.append(name)
    return tuple(adapted)


def _tp_styles(model: Any, layers: tuple[str, ...]) -> tuple[dict[str, str], str | None]:
    styles = tp_plan.vocabulary_styles(model)
    try:
        return styles | tp_plan.layer_styles(model, layers), None
    except UnsupportedModel as reason:
        return styles, str(reason)


def _with_splits(model: nn.Module, spans: SpanResult, styles: Mapping[str, str]) -> tuple[TracedAttention, ...]:
    columns = {model.get_submodule(name) for name, style in styles.items() if style == tp_plan.COLUMNS}
    return tuple(
        replace(call, is_split=not columns.isdisjoint(module.modules()))
        for call, module in zip(spans.attention, spans.modules, strict=True)
    )


def _tp_counts(model: Any, styles: Mapping[str, str], attention: tuple[TracedAttention, ...]) -> dict[str, int]:
    descriptions = {call.kv_heads: "KV heads" for call in attention if call.is_split}
    tensors = stored_tensors(model)
    for name, split in tp_plan.splits_of(model, styles).items():
        if not split.is_vocabulary:
            descriptions.setdefault(tensors[name].shape[split.dim] // split.parts, f"units in {name}")
    return {f"{count} {description}": count for count, description in descriptions.items()}


def _check_backward_pass(model: LanguageModel, stand_ins: StandIns, tokens: torch.Tensor) -> None:
    """Only the embeddings' gradient is asked for, since a weight's would be as large as the real weight."""
    embedded: list[torch.Tensor] = []

    def note(_: nn.Module, __: object, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with stand_ins, torch.enable_grad(), model.model.get_input_embeddings().register_forward_hook(note):
        model(tokens[:1, :2]).sum().backward(inputs=embedded)


def _check_gradients_without_training_mode(model: LanguageModel, stand_ins: StandIns, tokens: torch.Tensor) -> None:
    """Models train in evaluation mode, to have no dropout. Some remote code then gives its experts no gradient."""
    with stand_ins, torch.enable_grad():
        model(tokens)
        without_gradient = stand_ins.used - stand_ins.used_with_gradient
        model.train()(tokens)
    only_in_training = without_gradient & stand_ins.used_with_gradient
    if only_in_training:
        name = min(only_in_training)
        raise UnsupportedModel(f"The model's code gives {name} no gradient in evaluation mode, in which it is trained.")
