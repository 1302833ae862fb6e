"""A model's safetensors files as the tensors of its modules, and the way back for an export."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models import hf_writer
from nemo_rl_lite.models.hf_modules import compat
from nemo_rl_lite.models.hf_modules.skeleton import has_score_head, main_names, stored_tensors
from nemo_rl_lite.models.hf_reader import open_weight_files
from nemo_rl_lite.models.score_head import SAVED_SCORE_WEIGHT, SCORE_WEIGHT


class ModelFiles:
    """Reads a folder's files for a whole skeleton. They stay open until `stack` closes.

    A unit is a set of stored tensors that become some of the model's, such as a layer's experts. It is named by the
    first that it gives. Only one unit is in memory at a time.
    """

    def __init__(self, skeleton: Any, folder: Path, stack: ExitStack) -> None:
        self.skeleton = skeleton
        self.folder = folder
        self._files = open_weight_files(folder, stack)
        self._conversions = compat.Conversions(skeleton, self._files)
        self._shapes = {name: tuple(tensor.shape) for name, tensor in stored_tensors(skeleton).items()}
        self._main_names = main_names(skeleton)
        self._targets: dict[str, list[str]] = {}
        """By unit."""
        self._places: dict[str, list[tuple[str, str]]] = {}
        """By a tensor's main name: the units that give it, each with its name there. A tied one may have several."""
        for unit, sources in self._conversions.sources.items():
            if unit in self._shapes:
                empty = {name: torch.empty(self._slice(name).get_shape(), device="meta") for name in sources}
                self._targets[unit] = list(self._conversions.convert(unit, empty))
                for name in self._targets[unit]:
                    self._places.setdefault(self._main_names[name], []).append((unit, name))
        self._has_new_head = has_score_head(skeleton) and SCORE_WEIGHT not in self._places

    def unexpected_names(self) -> list[str]:
        """Returns the stored tensors for which the model has no place, unless transformers expects that of them."""
        units = [unit for unit in self._kept_units() if unit not in self._shapes]
        return [
            name
            for unit in units
            for name in self._conversions.sources[unit]
            if not (
                compat.is_known_to_be_unread(self.skeleton, name) or compat.is_known_to_be_unread(self.skeleton, unit)
            )
        ]

    def read(self, name: str) -> Any:
        """Returns a tensor of the model or, where it is stored as it is, a lazy slice of one."""
        places = self._places.get(self._main_names[name])
        if not places:
            raise UserError(f"The weights in {self.folder} have no {name}.")
        first, *copies = (self._read_from(unit, target) for unit, target in places)
        if not all(copy[:1].equal(first[:1]) for copy in copies):
            raise UserError(f"config.json in {self.folder} ties {name} to another tensor, but the weights differ.")
        return first

    def read_head(self) -> Any:
        head = self.skeleton.get_output_embeddings().weight
        return self.read(next(name for name, tensor in stored_tensors(self.skeleton).items() if tensor is head))

    def export_order(self, changed: Collection[str]) -> list[str]:
        """Returns the changed tensors in the order in which `exported` asks for them."""
        names = (self._main_names[name] for targets in self._targets.values() for name in targets)
        return [name for name in names if name in changed] + [SCORE_WEIGHT] * self._has_new_head

    def exported(self, changed: Collection[str], fetch: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yields all stored tensors: the changed ones from `fetch`, by their main names, and the rest as they are."""
        for unit, sources in self._kept_units().items():
            names = {name: self._main_names[name] for name in self._targets.get(unit, ())}
            if not any(main in changed for main in names.values()):
                yield from ((name, self._slice(name)[...]) for name in sources)
            else:
                tensors = {
                    name: fetch(main) if main in changed else self.read(main)[...] for name, main in names.items()
                }
                yield from self._conversions.revert(unit, tensors).items()
        if self._has_new_head:
            yield SCORE_WEIGHT, fetch(SCORE_WEIGHT)

    def _kept_units(self) -> dict[str, dict[str, str | None]]:
        """A new score head takes the place of the language model's."""
        units = self._conversions.sources.items()
        return {unit: sources for unit, sources in units if not (self._has_new_head and "lm_head." in unit)}

    def _read_from(self, unit: str, name: str) -> Any:
        sources = self._conversions.sources[unit]
        if self._conversions.is_renamed_only(unit):
            tensor = self._slice(next(iter(sources)))
            shape = tuple(tensor.get_shape())
        else:
            tensor = self._conversions.convert(unit, {source: self._slice(source)[...] for source in sources})[name]
            shape = tuple(tensor.shape)
        if shape != self._shapes[name]:
            raise UserError(f"{name} in {self.folder} has shape {shape}, but config.json implies {self._shapes[name]}.")
        return tensor

    def _slice(self, name: str) -> Any:
        return self._files[name].get_slice(name)


def write_model(files: ModelFiles, trained: Collection[str], fetch: Callable[[str], Tensor], folder: Path) -> None:
    hf_writer.write_as_stored(files.exported(trained, fetch), folder)


def write_adapted_model(
    files: ModelFiles, adapters: dict[str, Tensor], alpha: float, base_model: str, folder: Path
) -> None:
    """Writes the model with its adapters merged in, and the adapters alone in `adapter/`."""
    weights = sorted({str(hf_writer.adapted_weight(name)) for name in adapters} - {SCORE_WEIGHT})
    modules = [weight.removesuffix(".weight") for weight in weights]
    transposed = {f"{name}.weight" for name in modules if isinstance(files.skeleton.get_submodule(name), Conv1D)}
    first_a = adapters[hf_writer.adapter_name(weights[0], "A")]

    def merged(name: str) -> Tensor:
        if name == SCORE_WEIGHT:
            return adapters[SAVED_SCORE_WEIGHT]
        weight = files.read(name)[...].to(first_a.dtype)
        [(_, result)] = hf_writer.merged([(name, weight.T if name in transposed else weight)], adapters, alpha)
        return result.T if name in transposed else result

    write_model(files, {*weights, SCORE_WEIGHT}, merged, folder)
    settings = {"r": len(first_a), "lora_alpha": alpha, "target_modules": modules, "fan_in_fan_out": bool(transposed)}
    hf_writer.write_peft_folder(adapters, settings, base_model, folder)
