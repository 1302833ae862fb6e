"""`output_dir` belongs to one run. This says which, and refuses any other."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nemo_rl_lite.algorithms.base import RowFormat
from nemo_rl_lite.config.recipe_text import as_recipe
from nemo_rl_lite.config.settings import MAY_CHANGE_ON_RESUME, is_under, leaves
from nemo_rl_lite.data.prepare import PreparedData
from nemo_rl_lite.driver import output_checks
from nemo_rl_lite.driver.tracking import lines
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models import hub
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.storage import atomic_files

FORMAT = 1
"""Of run.json, and of the plan, preview, metrics and samples beside it."""
PREVIEW_ROWS = 20
MODEL, ROWS = "the model (policy.model_name)", "the training rows (data.train, the tokenizer or its template)"


def identity_of(plan: Plan, data: PreparedData, model_fingerprint: str | None) -> dict[str, Any]:
    """All that makes a run the one it is. A dry run has not seen the weights."""
    keys = [key for key in leaves() if not any(is_under(key, prefix) for prefix in MAY_CHANGE_ON_RESUME)]
    return {key: plan.settings.at(key) for key in keys} | {
        "policy.precision": plan.precision,
        "policy.max_total_sequence_length": plan.max_length,
        "policy.train_global_batch_size": plan.batch_size,
        ROWS: data.train.fingerprint,
        **({MODEL: model_fingerprint} if model_fingerprint else {}),
    }


class RunDirectory:
    def __init__(self, output_dir: str) -> None:
        self.folder = Path(output_dir).absolute()

    @contextmanager
    def locked(self) -> Iterator[None]:
        if not self.folder.is_dir():
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / ".rayignore").write_text("*\n")  # `ray job submit --working-dir` would upload it all
        try:
            held = FileLock(self.folder / ".lock", timeout=0).acquire()
        except Timeout:
            raise UserError(
                f"Another job is running in {self.folder}. Wait for it, or set another output_dir."
            ) from None
        with held:
            with atomic_files.naming(self.folder):
                atomic_files.remove_leftovers(
                    self.folder, *output_checks.OF_THE_PLAN, *output_checks.OF_THE_RUN, *output_checks.OTHERS
                )
                atomic_files.recover((self.folder / "hf").resolve())
            yield

    def check_room(self) -> None:
        for name in ("plan.json", "run.json"):  # one that is damaged is named as that
            self._read(name)
        output_checks.check_files(self.folder)

    @property
    def has_started(self) -> bool:
        return self.has_saved or any(line.get("step") for line in lines.read(self.folder / lines.METRICS))

    @property
    def has_saved(self) -> bool:
        """Whether it has ever had a checkpoint or a model."""
        run = self._read("run.json")
        return bool(run.get("has_saved") or run.get("finished_steps"))

    @property
    def finished_steps(self) -> int:
        return self._read("run.json").get("finished_steps", 0) if (self.folder / "hf").is_dir() else 0

    @property
    def is_finished(self) -> bool:
        planned = self._read("plan.json")
        return self.has_finished(planned["steps"], planned.get("batch_limit"))

    def has_finished(self, steps: int, batch_limit: int | None) -> bool:
        is_used_up = batch_limit is not None and self._read("run.json").get("finished_batches", 0) >= batch_limit
        return self.finished_steps >= (1 if is_used_up else steps)

    def check(
        self,
        identity: dict[str, Any],
        stored: dict[str, Any] | None = None,
        data: PreparedData | None = None,
        takes_new_tokens: bool = False,
    ) -> None:
        """Holds it against a checkpoint's, or else against that of the run whose steps are logged here."""
        if stored is None and not self.has_started:
            return
        if (stored := stored or self._read("run.json").get("identity")) is None:
            raise UserError(f"{self.folder} holds another program's {lines.METRICS}. Set another output_dir.")
        defaults = {key: field.default for key, field in leaves().items()}  # for settings newer than the run
        changes = [
            f"  {key}" if key in (MODEL, ROWS) else f"  {key} was {before}, and is now {now}"
            for key, now in identity.items()
            if now != (before := stored.get(key, defaults.get(key))) and not (key == ROWS and takes_new_tokens)
        ]
        reasons = data.changes_since_format_1 if data and "sources" not in self._read("plan.json") else []
        if reasons and changes == [f"  {ROWS}"]:
            raise UserError(self._tokens_changed(reasons))
        if changes:
            if f"  {MODEL}" in changes and (started_from := self._read("plan.json").get("model")):
                changes[changes.index(f"  {MODEL}")] += f" was {started_from}"
            advice = "Undo that to resume it, or set another output_dir for a new run."
            if changes == [f"  {ROWS}"]:
                advice += " To go on with the new rows, set data.resume_with_new_tokens=true."
            raise UserError("\n".join([f"{self.folder} holds another run. What changed:", *changes, advice]))

    def with_stored_tokenizer(self, plan: Plan) -> Plan:
        """The first release always took the tokenizer as transformers rebuilds it. Its runs keep their tokens."""
        if not self.has_started or not self._read("plan.json").get("rebuilt_tokenizer", True):
            return plan
        policy = plan.settings.policy
        policy = policy.model_copy(update={"tokenizer": policy.tokenizer.model_copy(update={"rebuild": True})})
        return replace(plan, settings=plan.settings.model_copy(update={"policy": policy}))

    def with_stored_sizes(self, plan: Plan) -> Plan:
        """Sizes that chose themselves stay, if all that they were chosen for has."""
        stored, policy = self._read("plan.json"), plan.settings.policy
        if not self.has_started or stored.get("sized_for") != _sized_for(plan):
            return plan
        return replace(
            plan,
            microbatch_tokens=plan.microbatch_tokens
            if policy.sequence_packing.train_mb_tokens
            else stored["train_mb_tokens"],
            kv_cache_tokens=plan.kv_cache_tokens if policy.generation.kv_cache_tokens else stored["kv_cache_tokens"],
            keeps_cache=plan.keeps_cache and plan.kv_cache_tokens >= stored["kv_cache_tokens"],
        )

    def write_plan(self, plan: Plan, data: PreparedData, facts: dict[str, Any]) -> None:
        settings = plan.settings.model_dump()
        settings["policy"]["make_sequence_length_divisible_by"] = plan.padding.divisor
        described = {"format": FORMAT, "model": hub.pinned(plan.model_name), **facts, "sized_for": _sized_for(plan)}
        atomic_files.write_text(self.folder / "plan.json", json.dumps(described, indent=2))
        atomic_files.write_text(self.folder / "config.yaml", as_recipe(settings))
        rows = (preview_row(plan, data, row) for row in range(min(PREVIEW_ROWS, len(data.train))))
        atomic_files.write_text(self.folder / "preview.jsonl", lines.to_text(rows))

    def write_run(self, identity: dict[str, Any], finished_steps: int = 0, finished_batches: int = 0) -> None:
        finished = {"finished_steps": finished_steps, "finished_batches": finished_batches}
        self._update_run(format=FORMAT, identity=identity, has_saved=self.has_saved, **finished)

    def note_saved(self) -> None:
        if not self.has_saved:
            self._update_run(has_saved=True)

    def note_functions(self, digests: dict[str, str], step: int) -> list[str]:
        """Of the rewards' and tools' files. Returns a warning for each that has changed, and keeps those."""
        run = self._read("run.json")
        before = run.get("functions", {}) if step else {}
        warnings = [
            f"The file of {name} has changed. Steps up to {step} used the old one, and later steps use the new."
            for name, digest in digests.items()
            if before.get(name, digest) != digest
        ]
        self._update_run(functions=digests, warnings=[*run.get("warnings", []), *warnings])
        return warnings

    def _update_run(self, **fields: Any) -> None:
        atomic_files.write_text(self.folder / "run.json", json.dumps(self._read("run.json") | fields, indent=2))

    def _tokens_changed(self, reasons: list[str]) -> str:
        return "\n".join(
            [
                f"An earlier release began the run in {self.folder}, and its training rows now give other tokens:",
                *(f"  {reason}" for reason in reasons),
                "To go on with the new tokens, set data.resume_with_new_tokens=true. To keep the model as it is, run",
                f"    nemo-rl-lite export {shlex.quote(str(self.folder / 'checkpoints'))}/step_N FOLDER",
            ]
        )

    def _read(self, name: str) -> dict[str, Any]:
        file = self.folder / name
        try:
            content = json.loads(file.read_bytes()) if file.is_file() else {}
        except ValueError as error:
            raise UserError(f"{file} is damaged: {error}.") from None
        if not isinstance(content, dict) or not isinstance(content.get("format", FORMAT), int):
            return {}  # another program's, which `room` refuses
        if content.get("format", FORMAT) > FORMAT:
            raise UserError(f"{file} has format {content['format']}, and this release reads up to {FORMAT}. Upgrade.")
        return content


def preview_row(plan: Plan, data: PreparedData, row: int) -> dict[str, list[int]]:
    if plan.settings.row_format == RowFormat.DEMONSTRATIONS:
        sample = data.train.sample(row)
        return {"token_ids": sample.tokens.tolist(), "loss_mask": sample.mask.astype(int).tolist()}
    tokens = data.train.prompt(row).tokens.tolist()
    return {"token_ids": tokens, "loss_mask": [0] * len(tokens)}


def _sized_for(plan: Plan) -> dict[str, Any]:
    recompute = plan.settings.policy.megatron_cfg.activation_checkpointing
    hardware = {"device": plan.device, "device_memory": plan.device_memory, "fused": plan.transformer_engine}
    return asdict(plan.layout) | asdict(plan.padding) | hardware | {"activation_checkpointing": recompute}
