"""Builds a model's modules from its config. Parameters stay on the meta device, and so take no memory."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from nemo_rl_lite.errors import UnsupportedModel, UserError
from nemo_rl_lite.models import hub
from nemo_rl_lite.models.families import read_json
from nemo_rl_lite.models.score_head import ScoreHead

LINEAR_CLASSES = (nn.Linear, Conv1D)
"""GPT-2's `Conv1D` is a linear layer whose weight is [inputs, outputs]."""
LARGE_TENSOR = 2**26


@dataclass(frozen=True)
class ModelSource:
    """Where a model's config and code are."""

    name: str
    """A folder or a hub id."""
    folder: Path
    trust_remote_code: bool
    with_score_head: bool = False

    @property
    def auto_class(self) -> Any:
        return AutoModelForSequenceClassification if self.with_score_head else AutoModelForCausalLM

    @property
    def brings_code(self) -> bool:
        return self.auto_class.__name__ in self.written_config().get("auto_map", {})

    @property
    def runs_remote_code(self) -> bool:
        return self.trust_remote_code and self.brings_code

    def score_head(self) -> ScoreHead:
        written = self.written_config()
        if self.runs_remote_code:
            return ScoreHead.of(written, written["auto_map"][self.auto_class.__name__].rpartition(".")[2])
        classes = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
        return ScoreHead.of(written, classes.get(self.config().model_type))

    def written_config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    def config(self) -> Any:
        transformers.logging.set_verbosity_error()
        written = self.written_config()
        if written.get("quantization_config"):
            raise UnsupportedModel("The model's weights are quantised, and the DTensor backend reads plain ones only.")
        model_type = written.get("model_type")
        if model_type not in transformers.CONFIG_MAPPING and not self.runs_remote_code:
            unknown = f"transformers {transformers.__version__} has no model type {model_type!r}."
            if self.brings_code:
                unknown += " The model brings code of its own, which runs only with policy.trust_remote_code=true."
            raise UnsupportedModel(unknown)
        if not self.runs_remote_code:
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        if Path(self.name).is_dir():
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=True)
        repository, _ = hub.split_revision(self.name)  # transformers fetches the code, from the folder's commit
        return AutoConfig.from_pretrained(repository, revision=self.folder.name, trust_remote_code=True)


def build_skeleton(source: ModelSource, dtype: torch.dtype, attention: str = "eager", config: Any = None) -> Any:
    """Returns the model in evaluation mode, so with no dropout. Buffers that no file holds have their values."""
    config = config or source.config()
    options = {"attn_implementation": attention}
    if source.runs_remote_code and not Path(source.name).is_dir():
        options["code_revision"] = source.folder.name
    auto_class = _auto_class(source, config)
    if source.with_score_head:
        config.num_labels = 1
    with _parameters_on_meta():
        model = auto_class.from_config(config, dtype=dtype, trust_remote_code=source.runs_remote_code, **options)
    if source.with_score_head and getattr(config.get_text_config(), "pad_token_id", None) is None:
        config.get_text_config().pad_token_id = -1  # or it would refuse several rows, though we never use its pooling
    _turn_frozen_parameters_into_buffers(model)
    return model.eval()


def has_score_head(model: nn.Module) -> bool:
    return type(model).__name__.endswith("ForSequenceClassification")


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and buffers that files hold. Tied ones come under each of their names."""
    return dict(model.state_dict(keep_vars=True))


def main_names(model: Any) -> dict[str, str]:
    """Returns, for each name of `stored_tensors`, the one under which its tensor is saved."""
    tensors = stored_tensors(model)
    main: dict[int, str] = {}
    for name in sorted(tensors, key=lambda name: name in model.all_tied_weights_keys):
        main.setdefault(id(tensors[name]), name)
    return {name: main[id(tensor)] for name, tensor in tensors.items()}


def set_tensor(model: nn.Module, name: str, tensor: Tensor | None) -> None:
    module, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module), attribute, tensor)


def _auto_class(source: ModelSource, config: Any) -> Any:
    """A model with a vision tower is built whole, so that its tensors have the names that its files give them."""
    is_stored_classifier = source.with_score_head and source.score_head().is_stored
    if source.runs_remote_code or is_stored_classifier:
        return source.auto_class
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    with_vision = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    stated = (config.architectures or [None])[0]
    if stated and stated not in (causal, with_vision) and hasattr(transformers, stated):
        raise UserError(f"The model is a {stated}, not a causal language model.")
    if config.is_encoder_decoder or not (causal or with_vision):
        raise UserError(f"A {config.model_type} model is not a causal language model.")
    is_built_whole = with_vision and stated != causal and not source.with_score_head
    return AutoModelForImageTextToText if is_built_whole else source.auto_class


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), _LargeTensorsOnMeta():
        yield


class _LargeTensorsOnMeta(TorchFunctionMode):
    """A constructor makes a tensor before it registers it, and a layer's experts may not fit even for that long."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = dict(kwargs or {})
        if func in (torch.empty, torch.zeros) and args:
            shape = args if isinstance(args[0], int) else args[0]
            if prod(shape) > LARGE_TENSOR:
                options["device"] = "meta"
        return func(*args, **options)


def _turn_frozen_parameters_into_buffers(model: nn.Module) -> None:
    """FSDP would round one, such as a router's bias, to the precision of the weights."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                delattr(module, name)
                module.register_buffer(name, parameter.data)
