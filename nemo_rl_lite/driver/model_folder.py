"""All of a Hugging Face model's folder but its weights, for exports and checkpoints."""

import json
import shutil
from pathlib import Path
from typing import Any

from nemo_rl_lite.data.tokenization.tokenizer import Tokenizer
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models import families, hub
from nemo_rl_lite.models.score_head import as_classifier
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.storage.manifest import json_object

PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
"""A server that loads a model with a vision tower needs these too."""


def refuse_starting_model(plan: Plan, folder: Path) -> None:
    """Refuses to write over the starting model, which resuming, the reference model and LoRA all need as it is."""
    for name in filter(None, (plan.model_name, plan.settings.policy.tokenizer.name)):
        if Path(name).exists() and Path(name).resolve() == folder.resolve():
            raise UserError(f"{folder} is in the way: it is the starting model. Choose another folder.")


def save_config_and_tokenizer(plan: Plan, tokenizer: Tokenizer, folder: Path) -> None:
    source = hub.small_files(plan.model_name)
    if plan.traced:  # its export holds all that the starting model did
        config = json.loads((source / "config.json").read_bytes())
        if plan.traced.runs_remote_code:
            for file in source.glob("*.py"):
                shutil.copyfile(file, folder / file.name)
    else:
        config = families.for_export(families.read_config(source / "config.json"))
    tokenizer.save(folder)
    head = plan.model.score_head
    if head:
        config = as_classifier(config, head, tokenizer.padding_for(head))
        _add_pad_token(tokenizer, tokenizer.padding_for(head), folder)
    else:
        _save_generation_config(tokenizer, source, folder)
    (folder / "config.json").write_text(json.dumps(_with_precision(config, plan.precision), indent=2))
    if "vision_config" in config:
        for file in filter(None, (hub.find_file(plan.model_name, name) for name in PROCESSOR_FILES)):
            shutil.copyfile(file, folder / file.name)


def _add_pad_token(tokenizer: Tokenizer, token_id: int | None, folder: Path) -> None:
    """A tokenizer without one cannot pad a batch for the score head."""
    if tokenizer.pad_token_id is None and token_id is not None:
        file = folder / "tokenizer_config.json"
        file.write_text(
            json.dumps(json_object(file) | {"pad_token": tokenizer.backend.id_to_token(token_id)}, indent=2)
        )


def _save_generation_config(tokenizer: Tokenizer, source: Path, folder: Path) -> None:
    generation_file = folder / "generation_config.json"
    generation = {}
    if (source / generation_file.name).is_file():
        shutil.copyfile(source / generation_file.name, generation_file)
        generation = json.loads(generation_file.read_bytes())
    generation.pop("_from_model_config", None)  # with it, config.json's stop tokens would win
    if tokenizer.stop_token_ids:
        generation["eos_token_id"] = sorted(tokenizer.stop_token_ids)
    generation_file.write_text(json.dumps(generation, indent=2))


def _with_precision(config: dict[str, Any], precision: str) -> dict[str, Any]:
    changes: dict[str, Any] = {"dtype": precision}
    if "torch_dtype" in config:
        changes["torch_dtype"] = precision
    if config.get("text_config"):
        changes["text_config"] = _with_precision(config["text_config"], precision)
    return config | changes
