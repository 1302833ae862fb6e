"""`output_dir` belongs to one run. This says which, and refuses any other."""

import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nemo_rl_lite.algorithms.base import RowFormat
from nemo_rl_lite.config.aliases import MEGATRON_KEYS
from nemo_rl_lite.config.recipe_text import as_recipe
from nemo_rl_lite.config.scorer import REWARD_MODEL, TEACHER
from nemo_rl_lite.config.settings import MAY_CHANGE_ON_RESUME, is_under, leaves
from nemo_rl_lite.data.prepare import PreparedData
from nemo_rl_lite.driver import output_checks
from nemo_rl_lite.driver.tracking import lines
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models import hub
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight.memory import scorers_bytes
from nemo_rl_lite.protocol.types import Sample
from nemo_rl_lite.storage import atomic_files

FORMAT = 1
"""Of run.json, and of the plan, preview, metrics and samples beside it."""
PREVIEW_ROWS = 20
POLICY = "policy"
# These are shown to users, and are also keys in every stored run.json and checkpoint.json.
MODEL = "the model (policy.model_name)"
MODELS = {
    POLICY: MODEL,
    TEACHER: "the teacher (teacher.model_name)",
    REWARD_MODEL: "the reward model (env.reward_model.model_name)",
}
ROWS = "the training rows (data.train, the tokenizer or its template)"


def identity_of(plan: Plan, data: PreparedData, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """Returns all that must stay the same when a run resumes. A dry run has no `fingerprints` of its models."""
    keys = [key for key in leaves() if not any(is_under(key, prefix) for prefix in MAY_CHANGE_ON_RESUME)]
    identity = {key: plan.settings.at(key) for key in keys if key not in MEGATRON_KEYS}
    identity["policy.precision"] = plan.precision
    identity["policy.max_total_sequence_length"] = plan.max_length
    identity["policy.train_global_batch_size"] = plan.batch_size
    identity[ROWS] = data.train.fingerprint
    if fingerprints:
        identity |= {label: fingerprints.get(key) for key, label in MODELS.items()}
    return identity


class RunDirectory:
    """A run's `output_dir`, with its lock and the files that say which run it holds and how far that has come."""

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
                    self.folder, *output_checks.PLAN_FILES, *output_checks.RUN_FILES, *output_checks.OTHER_FILES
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
        if batch_limit is not None and self._read("run.json").get("finished_batches", 0) >= batch_limit:
            return self.finished_steps > 0  # the data ran out, perhaps before the last step
        return self.finished_steps >= steps

    def check_identity(
        self, identity: dict[str, Any], data: PreparedData, takes_new_tokens: bool, stored: dict[str, Any] | None = None
    ) -> None:
        """Refuses a run that differs from `stored`, a checkpoint's identity, or else from the run that logged here."""
        if stored is None and not self.has_started:
            return
        stored = stored or self._read("run.json").get("identity")
        if stored is None:
            raise UserError(f"{self.folder} holds another program's {lines.METRICS}. Set another output_dir.")
        defaults = {key: field.default for key, field in leaves().items()}  # for settings newer than the run
        before = defaults | stored
        changed = [key for key, value in identity.items() if value != before.get(key)]
        if takes_new_tokens and ROWS in changed:
            changed.remove(ROWS)
        if not changed:
            return
        advice = "Undo that to resume it, or set another output_dir for a new run."
        if changed == [ROWS]:
            is_of_first_release = "sources" not in self._read("plan.json")
            if is_of_first_release and data.changes_since_format_1:
                raise UserError(self._tokens_changed(data.changes_since_format_1))
            advice += " To go on with the new rows, set data.resume_with_new_tokens=true."
        changes = [f"  {self._describe_change(key, before.get(key), identity[key])}" for key in changed]
        raise UserError("\n".join([f"{self.folder} holds another run. What changed:", *changes, advice]))

    def with_stored_tokenizer(self, plan: Plan) -> Plan:
        """The first release always took the tokenizer as transformers rebuilds it. Its runs keep their tokens."""
        if not self.has_started or not self._read("plan.json").get("rebuilt_tokenizer", True):
            return plan
        return replace(plan, settings=plan.settings.with_values({"policy.tokenizer.rebuild": True}))

    def with_stored_sizes(self, plan: Plan) -> Plan:
        """Keeps the sizes that were chosen for the run when it began, unless the layout or the hardware has changed."""
        stored = self._read("plan.json")
        if not self.has_started or stored.get("sized_for") != _sized_for(plan):
            return plan
        policy = plan.settings.policy
        states = stored.get("recurrent_states", 0)
        is_no_larger = plan.kv_cache_tokens >= stored["kv_cache_tokens"] and plan.state_slots >= states
        plan = replace(plan, keeps_cache=plan.keeps_cache and is_no_larger)
        if not policy.generation.recurrent_states:
            plan = replace(plan, state_slots=states)
        if not policy.sequence_packing.train_mb_tokens:
            plan = replace(plan, microbatch_tokens=stored["train_mb_tokens"])
        if not policy.generation.kv_cache_tokens:
            plan = replace(plan, kv_cache_tokens=stored["kv_cache_tokens"])
        return plan

    def write_plan(self, plan: Plan, data: PreparedData, facts: dict[str, Any]) -> None:
        settings = plan.settings.model_dump()
        settings["policy"]["make_sequence_length_divisible_by"] = plan.padding.divisor
        described = {"format": FORMAT, "model": hub.pinned(plan.model_name), **facts, "sized_for": _sized_for(plan)}
        atomic_files.write_text(self.folder / "plan.json", json.dumps(described, indent=2))
        atomic_files.write_text(self.folder / "config.yaml", as_recipe(settings))
        rows = (preview_row(plan, data, row) for row in range(min(PREVIEW_ROWS, len(data.train))))
        atomic_files.write_text(self.folder / "preview.jsonl", lines.to_text(rows))

    def write_run(self, identity: dict[str, Any], finished_steps: int = 0, finished_batches: int = 0) -> None:
        self._update_run(
            format=FORMAT,
            identity=identity,
            has_saved=self.has_saved,
            finished_steps=finished_steps,
            finished_batches=finished_batches,
        )

    def note_saved(self) -> None:
        if not self.has_saved:
            self._update_run(has_saved=True)

    def note_functions(self, digests: dict[str, str], step: int) -> list[str]:
        """Stores the digests of the rewards' and tools' files. Returns, and stores, a warning for each change."""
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

    def _describe_change(self, key: str, before: Any, now: Any) -> str:
        if key not in (*MODELS.values(), ROWS):
            return f"{key} was {before}, and is now {now}"
        # Their values are fingerprints, which would tell a user nothing.
        started_from = self._read("plan.json").get("model")
        return f"{key} was {started_from}" if key == MODEL and started_from else key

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
            return {}  # another program's, which `output_checks` refuses
        if content.get("format", FORMAT) > FORMAT:
            raise UserError(f"{file} has format {content['format']}, and this release reads up to {FORMAT}. Upgrade.")
        return content


def preview_row(plan: Plan, data: PreparedData, row: int) -> dict[str, Any]:
    """A pair's is that of its chosen side, with the other under `rejected`."""
    if plan.settings.row_format.holds_pairs:
        chosen, rejected = data.train.pair(row, group=0)
        return _preview(plan, chosen) | {"rejected": _preview(plan, rejected)}
    if plan.settings.row_format == RowFormat.DEMONSTRATIONS:
        return _preview(plan, data.train.sample(row))
    tokens = data.train.prompt(row).tokens.tolist()
    return {"token_ids": tokens, "loss_mask": [0] * len(tokens)}


def _preview(plan: Plan, sample: Sample) -> dict[str, list[int]]:
    tokens = sample.tokens.tolist()
    mask = sample.mask.astype(int).tolist()
    if plan.model.score_head:  # the mask then shows the token that the head reads
        return {"token_ids": tokens[:-1], "loss_mask": mask[1:]}
    return {"token_ids": tokens, "loss_mask": mask}


def _sized_for(plan: Plan) -> dict[str, Any]:
    hardware = {"device": plan.device, "device_memory": plan.device_memory, "fused": plan.transformer_engine}
    sized_for = asdict(plan.layout) | asdict(plan.padding) | hardware | {"activation_checkpointing": plan.recomputes}
    if plan.samplers:  # then the trainers have no KV cache
        sized_for["colocated"] = False
    if plan.scorers:  # they take room on the same devices
        sized_for["scorers"] = scorers_bytes(plan)
    return sized_for | {"dtensor_cfg": plan.settings.policy.dtensor_cfg.model_dump()} if plan.traced else sized_for
