"""Writes weights and LoRA adapters as Hugging Face's libraries load them."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl_lite.errors import RunError
from nemo_rl_lite.models import hub
from nemo_rl_lite.models.architecture import Architecture
from nemo_rl_lite.models.families import gpt_oss
from nemo_rl_lite.storage.atomic_files import naming

FILE_BYTES, FILE_TENSORS, HEADER_BYTES = 5 * 2**30, 600, 2**17 - 8
DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16"}
type Tensors = Iterable[tuple[str, Tensor]]
type Part = dict[str, dict[str, int]]
"""One writer's files, each with the bytes of its tensors."""
_ADAPTER = re.compile(r"base_model\.model\.(.*)\.lora_[AB]\.weight")


def write_weights(model: Architecture, tensors: Tensors, folder: Path) -> None:
    join_parts([write_part(model, tensors, folder, writer=0)], folder)


def write_part(model: Architecture, tensors: Tensors, folder: Path, writer: int) -> Part:
    """Tensors that have the same `stored_name` must go to the same writer."""
    if model.family == "gpt_oss" and model.experts:
        tensors = gpt_oss.stacked(tensors, model.experts.count)
    part: Part = {}
    rest = iter(tensors)
    while sizes := _write_file(rest, file := folder / f"part-{writer}-{len(part)}"):
        part[file.name] = sizes
    file.unlink()
    return part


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


def stored_name(model: Architecture, name: str) -> str:
    """Of the tensor in the files that holds this one."""
    place = gpt_oss.stacked_place(name) if model.family == "gpt_oss" else None
    return place[0] if place else name


def adapter_name(weight: str, side: str) -> str:
    """`peft`'s name for side A or B of the adapter of a weight."""
    return f"base_model.model.{weight.removesuffix('.weight')}.lora_{side}.weight"


def adapted_weight(name: str) -> str | None:
    """The inverse of `adapter_name`. None for a tensor that is no adapter's."""
    match = _ADAPTER.fullmatch(name)
    return f"{match[1]}.weight" if match else None


def merged(base: Tensors, adapters: Mapping[str, Tensor], alpha: float) -> Iterator[tuple[str, Tensor]]:
    for name, weight in base:
        if (down := adapters.get(adapter_name(name, "A"))) is not None:
            change = adapters[adapter_name(name, "B")].float() @ down.float()
            weight = weight.float().add(change, alpha=alpha / len(down)).to(weight.dtype)
        yield name, weight


def write_adapted(
    model: Architecture, base: Tensors, adapters: Mapping[str, Tensor], alpha: float, model_name: str, folder: Path
) -> None:
    """The merged model, with the adapters alone in `adapter/`."""
    write_weights(model, merged(base, adapters, alpha), folder)
    write_adapters(model, adapters, alpha, model_name, folder)


def write_adapters(
    model: Architecture, adapters: Mapping[str, Tensor], alpha: float, model_name: str, folder: Path
) -> None:
    rank = min(len(tensor) for name, tensor in adapters.items() if "lora_A" in name)
    targets: dict[str, object] = {}
    if model.family == "gpt_oss" and model.experts:
        adapters = _with_stacked_experts(adapters, model.experts.layers, model.experts.count)
        targets = {
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
            "rank_pattern": {"gate_up_proj": 2 * rank},
            "alpha_pattern": {"gate_up_proj": 2 * alpha},
        }
    modules = {name.split(".")[-3] for name in adapters} - {"experts", "base_layer"}
    (folder / "adapter").mkdir()
    try:
        save_file(
            {name: tensor.cpu() for name, tensor in adapters.items()},
            file := folder / "adapter/adapter_model.safetensors",
        )
    except SafetensorError as error:
        raise RunError(f"Could not write the adapters to {folder}: {error}") from None
    file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private
    repository, revision = hub.split_revision(model_name)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": repository,
        "revision": revision,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(modules),
        **targets,
    }
    (folder / "adapter/adapter_config.json").write_text(json.dumps(config, indent=2))


def _with_stacked_experts(adapters: Mapping[str, Tensor], layers: Iterable[int], count: int) -> dict[str, Tensor]:
    """As `peft` holds the adapters of gpt-oss's stacked experts: gate's and up's make one of twice the rank."""
    result = dict(adapters)
    for layer in layers:
        experts = f"model.layers.{layer}.mlp.experts"

        def take(part: str, side: str, experts: str = experts) -> Tensor:
            names = (adapter_name(f"{experts}.{expert}.{part}_proj.weight", side) for expert in range(count))
            return torch.stack([result.pop(name) for name in names])

        gate, up = take("gate", "B"), take("up", "B")
        gate, up = torch.cat([gate, torch.zeros_like(up)], 2), torch.cat([torch.zeros_like(gate), up], 2)
        interleaved = torch.stack([gate, up], 2).flatten(1, 2)
        for module, side_a, side_b in (
            (f"{experts}.base_layer", torch.cat([take("gate", "A"), take("up", "A")], 1), interleaved),
            (experts, take("down", "A"), take("down", "B")),
        ):
            result[adapter_name(module, "A")] = side_a.flatten(0, 1)
            result[adapter_name(module, "B")] = side_b.permute(1, 2, 0).flatten(1).contiguous()
    return result


def _write_file(tensors: Tensors, file: Path) -> dict[str, int]:
    """Takes tensors until the file is full, and returns their sizes.

    `safetensors` would need them all at once. Its format lets the header be padded, so that is filled in last.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    sizes, end = {}, 0
    with naming(file.parent), file.open("wb") as stream:
        stream.seek(8 + HEADER_BYTES)
        for name, tensor in tensors:
            sizes[name] = stream.write(tensor.cpu().flatten().view(torch.uint8).numpy().data)
            offsets = [end, end := end + sizes[name]]
            header[name] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
            if end >= FILE_BYTES or len(sizes) == FILE_TENSORS:
                break
        text = json.dumps(header, separators=(",", ":")).encode().ljust(HEADER_BYTES)
        assert len(text) == HEADER_BYTES
        stream.seek(0)
        stream.write(HEADER_BYTES.to_bytes(8, "little") + text)
    return sizes
