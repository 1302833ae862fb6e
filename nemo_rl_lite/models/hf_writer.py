"""Writes weights and LoRA adapters as Hugging Face's libraries load them."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl_lite.errors import RunError
from nemo_rl_lite.models import hub, stacked_experts
from nemo_rl_lite.models.architecture import Architecture
from nemo_rl_lite.models.score_head import SAVED_SCORE_WEIGHT, SCORE_WEIGHT
from nemo_rl_lite.storage.atomic_files import naming

FILE_BYTES = 5 * 2**30
FILE_TENSORS = 600
"""A file ends at either limit. This one keeps its header within `HEADER_BYTES`."""
HEADER_BYTES = 2**17 - 8
DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
DTYPES |= {torch.int64: "I64", torch.int32: "I32", torch.uint8: "U8", torch.bool: "BOOL"}  # of tensors that are carried
SCORE_DEVIATION = 0.02
"""Of a new score head's weights. It is the usual `initializer_range`."""
type Tensors = Iterable[tuple[str, Tensor]]
type Part = dict[str, dict[str, int]]
"""One writer's files, each with the bytes of its tensors."""
_ADAPTER = re.compile(r"base_model\.model\.(.*)\.lora_[AB]\.weight")


def write_weights(model: Architecture, tensors: Tensors, folder: Path) -> None:
    write_as_stored(stacked_experts.as_stored(model, tensors), folder)


def write_as_stored(tensors: Tensors, folder: Path) -> None:
    join_parts([_write_files(iter(tensors), folder, writer=0)], folder)


def write_part(model: Architecture, tensors: Tensors, folder: Path, writer: int) -> Part:
    """Writes one writer's files. Tensors with the same `stacked_experts.stored_name` must go to the same writer."""
    return _write_files(stacked_experts.as_stored(model, tensors), folder, writer)


def _write_files(remaining: Iterator[tuple[str, Tensor]], folder: Path, writer: int) -> Part:
    part: Part = {}
    while True:
        file = folder / f"part-{writer}-{len(part)}"
        sizes = _write_file(remaining, file)
        if not sizes:
            file.unlink()
            return part
        part[file.name] = sizes


def join_parts(parts: Iterable[Part], folder: Path) -> None:
    """Gives the files their names and, if there are several, their index."""
    files = {folder / name: sizes for part in parts for name, sizes in part.items()}
    if len(files) == 1:
        next(iter(files)).rename(folder / hub.WEIGHTS)
        return
    weight_map: dict[str, str] = {}
    for number, (file, sizes) in enumerate(files.items(), 1):
        named = file.rename(folder / f"model-{number:05}-of-{len(files):05}.safetensors")
        weight_map |= dict.fromkeys(sizes, named.name)
    total = sum(sum(sizes.values()) for sizes in files.values())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    with naming(folder / hub.WEIGHTS_INDEX):
        (folder / hub.WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))


def adapter_name(weight: str, side: str) -> str:
    """Returns `peft`'s name for side A or B of the adapter of a weight."""
    return f"base_model.model.{weight.removesuffix('.weight')}.lora_{side}.weight"


def first_adapter(weight: str, shape: tuple[int, ...], seed: int, method: str) -> Tensor:
    """Returns the first values of a weight's matrix A. They depend on no layout and no backend."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {weight}".encode()))
    if method == "xavier":
        return torch.nn.init.xavier_normal_(torch.empty(shape), generator=generator)
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def first_score_weight(hidden_size: int, seed: int) -> Tensor:
    """Returns the first values of a new score head. They depend on no layout and no backend."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {SCORE_WEIGHT}".encode()))
    return torch.empty(1, hidden_size).normal_(0, SCORE_DEVIATION, generator=generator)


def adapted_weight(name: str) -> str | None:
    """Returns the name of the weight that an adapter's tensor belongs to, and None for any other tensor."""
    if name == SAVED_SCORE_WEIGHT:
        return SCORE_WEIGHT
    match = _ADAPTER.fullmatch(name)
    return f"{match[1]}.weight" if match else None


def merged(base: Tensors, adapters: Mapping[str, Tensor], alpha: float) -> Iterator[tuple[str, Tensor]]:
    """Yields each base weight with its adapter, if it has one, added in."""
    for name, weight in base:
        lora_a = adapters.get(adapter_name(name, "A"))
        if lora_a is not None:
            change = adapters[adapter_name(name, "B")].float() @ lora_a.float()
            weight = weight.float().add(change, alpha=alpha / len(lora_a)).to(weight.dtype)
        yield name, weight


def write_adapted(
    model: Architecture, base: Tensors, adapters: Mapping[str, Tensor], alpha: float, model_name: str, folder: Path
) -> None:
    """Writes the merged model, with the adapters alone in `adapter/`."""
    if model.score_head:  # the starting model may have none
        others = ((name, tensor) for name, tensor in base if name != SCORE_WEIGHT)
        base = chain(others, [(SCORE_WEIGHT, adapters[SAVED_SCORE_WEIGHT])])
    write_weights(model, merged(base, adapters, alpha), folder)
    write_adapters(model, adapters, alpha, model_name, folder)


def write_adapters(
    model: Architecture, adapters: Mapping[str, Tensor], alpha: float, model_name: str, folder: Path
) -> None:
    """Writes `adapter/` as `peft` loads it."""
    lora_rank = min(len(tensor) for name, tensor in adapters.items() if "lora_A" in name)
    # peft stacks the adapters of separately stored experts itself, but only if they have a gate.
    if model.experts and (model.experts.stacked or not model.gated_mlp):
        adapters = _with_stacked_experts(adapters, model)
    targets = _peft_targets(model, adapters)
    if "target_parameters" in targets and model.gated_mlp:
        targets |= {"rank_pattern": {"gate_up_proj": 2 * lora_rank}, "alpha_pattern": {"gate_up_proj": 2 * alpha}}
    write_peft_folder(adapters, {"r": lora_rank, "lora_alpha": alpha, **targets}, model_name, folder)


def write_peft_folder(
    adapters: Mapping[str, Tensor], settings: Mapping[str, object], model_name: str, folder: Path
) -> None:
    """`settings` are those of peft's `LoraConfig`."""
    (folder / "adapter").mkdir()
    file = folder / "adapter/adapter_model.safetensors"
    try:
        save_file({name: tensor.cpu() for name, tensor in adapters.items()}, file)
    except SafetensorError as error:
        raise RunError(f"Could not write the adapters to {folder}: {error}") from None
    file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private
    repository, revision = hub.split_revision(model_name)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": repository,
        "revision": revision,
        **settings,
    }
    if SAVED_SCORE_WEIGHT in adapters:
        config |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(config, indent=2))


def _peft_targets(model: Architecture, adapters: Iterable[str]) -> dict[str, object]:
    """Returns the modules that have adapters, and the stacked experts' parameters that do."""
    modules = {weight.removesuffix(".weight") for weight in map(adapted_weight, adapters) if weight} - {"score"}
    stacks = {module for module in modules if module.endswith(".experts")}
    modules -= stacks | {f"{stack}.base_layer" for stack in stacks}
    projections = ["gate_up_proj" if model.gated_mlp else "up_proj", "down_proj"]
    # Inside a wrapper, whole names make peft refuse the bare language model, where it would load no adapter.
    if not model.names.is_wrapped:
        modules = {module.rpartition(".")[2] for module in modules}
        stacks = {stack.rpartition(".")[2] for stack in stacks}
    targets: dict[str, object] = {"target_modules": sorted(modules)}
    if stacks:
        targets["target_parameters"] = [f"{stack}.{name}" for stack in sorted(stacks) for name in projections]
    return targets


def _with_stacked_experts(adapters: Mapping[str, Tensor], model: Architecture) -> dict[str, Tensor]:
    """Returns the adapters as `peft` holds those of stacked experts: gate's and up's make one of twice the rank."""
    experts = model.experts
    assert experts
    result = dict(adapters)

    def pop_stack(module: str, projection: str, side: str) -> Tensor:
        weights = (f"{module}.{expert}.{projection}_proj.weight" for expert in range(experts.count))
        return torch.stack([result.pop(adapter_name(weight, side)) for weight in weights])

    def pop_gate_up(module: str) -> tuple[Tensor, Tensor]:
        gate_up_a = torch.cat([pop_stack(module, "gate", "A"), pop_stack(module, "up", "A")], 1)
        gate_b = pop_stack(module, "gate", "B")
        up_b = pop_stack(module, "up", "B")
        # Each reads only its own half of the doubled rank.
        padded_gate_b = torch.cat([gate_b, torch.zeros_like(up_b)], 2)
        padded_up_b = torch.cat([torch.zeros_like(gate_b), up_b], 2)
        gate_up_b = torch.stack([padded_gate_b, padded_up_b], 2 if experts.stacked == "interleaved" else 1)
        return gate_up_a, gate_up_b.flatten(1, 2)

    def put(module: str, lora_a: Tensor, lora_b: Tensor) -> None:
        """Stores an adapter, given as [experts, LoRA rank, inputs] and [experts, outputs, LoRA rank]."""
        result[adapter_name(module, "A")] = lora_a.flatten(0, 1)
        result[adapter_name(module, "B")] = lora_b.permute(1, 2, 0).flatten(1).contiguous()

    for layer in experts.layers:
        module = f"{model.names.prefix}layers.{layer}.{'mixer' if model.single_blocks else 'mlp'}.experts"
        if model.gated_mlp:
            put(f"{module}.base_layer", *pop_gate_up(module))
        else:
            put(f"{module}.base_layer", pop_stack(module, "up", "A"), pop_stack(module, "up", "B"))
        put(module, pop_stack(module, "down", "A"), pop_stack(module, "down", "B"))
    return result


def _write_file(tensors: Tensors, file: Path) -> dict[str, int]:
    """Takes tensors until the file is full, and returns their sizes.

    `safetensors` would need them all at once. Its format lets the header be padded, so that is filled in last.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    sizes = {}
    end = 0
    with naming(file.parent), file.open("wb") as stream:
        stream.seek(8 + HEADER_BYTES)
        for name, tensor in tensors:
            sizes[name] = stream.write(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
            offsets = [end, end + sizes[name]]
            end += sizes[name]
            header[name] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
            if end >= FILE_BYTES or len(sizes) == FILE_TENSORS:
                break
        text = json.dumps(header, separators=(",", ":")).encode().ljust(HEADER_BYTES)
        assert len(text) == HEADER_BYTES
        stream.seek(0)
        stream.write(HEADER_BYTES.to_bytes(8, "little") + text)
    return sizes
