"""Prepares a run's tokenizer and datasets, from the cache where it can."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from nemo_rl_lite.data.build import EncodeJob, build_rows, progress_bar
from nemo_rl_lite.data.cache import format_1
from nemo_rl_lite.data.cache.store import Cache, LegacyKey, digest
from nemo_rl_lite.data.chat.framing import AS_THE_TEMPLATE_SAYS, Framing
from nemo_rl_lite.data.checks import check_data
from nemo_rl_lite.data.dataset import Dataset, Part, TokenisedPart
from nemo_rl_lite.data.formats.environments import EnvironmentNeeds
from nemo_rl_lite.data.readers.files import load_hub_dataset, read_batches, read_file
from nemo_rl_lite.data.readers.records import Record
from nemo_rl_lite.data.report import SourceReport, report_of, unmatched_leave_out
from nemo_rl_lite.data.row import Note
from nemo_rl_lite.data.sources import Role, Source, sources_of
from nemo_rl_lite.data.splits import file_format
from nemo_rl_lite.data.tokenization.encoder import Encoder
from nemo_rl_lite.data.tokenization.tokenizer import Tokenizer, load_tokenizer
from nemo_rl_lite.errors import SettingsError, UserError
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.storage.checksums import file_digest

_SUFFIXES = re.compile(r"(\.(jsonl?|[ct]sv|txt|parquet|arrow|bin|idx|gz))+$")


@dataclass(frozen=True)
class PreparedData:
    """The tokenizer and the datasets of a run."""

    tokenizer: Tokenizer
    train: Dataset
    validation: Dataset | None
    reports: dict[Role, list[SourceReport]] = field(default_factory=dict)
    """One for each source."""
    other_warnings: list[str] = field(default_factory=list)
    reward_model_notes: list[str] = field(default_factory=list)
    """How any reward model reads conversations."""

    @property
    def warnings(self) -> list[str]:
        warnings = [note.text for note in self.tokenizer.notes if note.is_warning]
        for reports in self.reports.values():
            for report in reports:
                warnings += [f"{report.path}: {line}" for line in report.lines(are_warnings=True)]
        return warnings + self.other_warnings

    @property
    def changes_since_format_1(self) -> list[str]:
        """Why the training rows differ from those in a cache of format 1."""
        changes = [note.text for note in self.tokenizer.notes if note.new_in_v2]
        for report in self.reports.get("train", []):
            changes += report.changes_since_format_1
        return changes


def prepare(
    plan: Plan,
    tools: Sequence[dict[str, Any]] = (),
    rewards_take_answer: bool = True,
    environments: Mapping[str, EnvironmentNeeds] | None = None,
) -> PreparedData:
    """`tools` are the schemas of `env.tools`."""
    settings = plan.settings
    if issues := check_data(settings):
        raise SettingsError(issues)
    loader = _Loader(plan, tools, rewards_take_answer, environments or {})
    parts = loader.parts("train")
    train = Dataset(parts)
    validation = None
    if settings.data.train.holds_out:  # before any row is repeated
        train, validation = train.split(settings.data.train.split_validation_size, settings.seed)
    train = loader.repeated(train, "train")
    if settings.data.validation.data_path:
        own = loader.repeated(Dataset(loader.parts("validation")), "validation")
        validation = validation.followed_by(own) if validation else own
    if settings.data.train.weights and len(parts) > 1:
        train = train.blend(settings.data.train.weights, settings.seed)
    if validation:  # a reward function gets the same arguments from both
        train.columns = validation.columns = train.columns | validation.columns
    return PreparedData(loader.tokenizer, train, validation, loader.reports, loader.warnings())


class _Loader:
    """Opens the cache entry of each source, and builds those that are missing."""

    def __init__(
        self,
        plan: Plan,
        tools: Sequence[dict[str, Any]],
        rewards_take_answer: bool,
        environments: Mapping[str, EnvironmentNeeds],
    ) -> None:
        self.environments = environments
        self.plan = plan
        self.settings = plan.settings
        self.cache = Cache(plan.settings.data)
        self.tokenizer = load_tokenizer(self.settings.policy.tokenizer, plan.model_name, self.cache, tools)
        self.cuts_rows = self.settings.data.overlong_rows == "cut"
        self.row_limit = self.settings.data.row_limit(plan.max_length)
        self.framing = Framing.of(self.settings.data)
        self.rewards_take_answer = rewards_take_answer
        self.reports: dict[Role, list[SourceReport]] = {"train": [], "validation": []}

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder.for_data(self.tokenizer, self.row_limit, self.settings.data)

    def warnings(self) -> list[str]:
        reports = self.reports["train"] + self.reports["validation"]
        warnings = []
        for name in unmatched_leave_out(self.settings.data.leave_out, reports):
            warnings.append(f"data.leave_out has {name!r}, which no row has")
        for what in self.cache.not_rebuilt:
            warnings.append(
                f"the cache of {what} is of format 1, which may have lost parts of rows, and cannot be rebuilt here"
            )
        for what in self.cache.repaired:
            warnings.append(f"the cache of {what} was damaged, and has been built again")
        return warnings

    def parts(self, role: Role) -> list[Part]:
        sources = [
            replace(one, rewards_take_answer=self.rewards_take_answer) for one in sources_of(self.settings, role)
        ]
        parts: list[Part]
        if sources[0].kind == "megatron":
            from nemo_rl_lite.data.megatron_corpus import CorpusPart

            weights = self.settings.data.train.weights if role == "train" else None
            parts = [CorpusPart(sources, weights, self.row_limit, self.settings.seed, self.cache)]
            parts[0].names = _names_of(sources)
        else:
            parts = [self._tokenised(source) for source in sources]
            for part, name in zip(parts, _names_of(sources), strict=True):
                part.names = [name]
        highest = max(part.highest_token for part in parts)
        if highest >= self.plan.model.vocab_size:
            raise UserError(
                f"data.{role}.data_path gives the token id {highest}, and the vocabulary of {self.plan.model_name} has "
                f"{self.plan.model.vocab_size} tokens. The data must be tokenised with the model's own tokenizer."
            )
        return parts

    def repeated(self, dataset: Dataset, role: Role) -> Dataset:
        times = [source.repeat or 1 for source in sources_of(self.settings, role)]
        return dataset.repeated(times) if max(times) > 1 else dataset

    def _tokenised(self, source: Source) -> Part:
        """The tuples here are hashed into cache keys, so their order and nesting are part of the stored format."""
        data = self.settings.data
        on_hub = source.kind == "hub"
        split = source.split or source.role
        options = (self.settings.row_format, self.row_limit, self.cuts_rows)
        legacy_recipe = format_1.recipe_of(source, self.tokenizer.identity_in_format_1, options)
        prompt_texts = (source.prompt, source.system_prompt)
        leave_out = sorted(source.leave_out)
        recipe: tuple[Any, ...] = (legacy_recipe, self.tokenizer.identity, prompt_texts, leave_out)
        recipe += (data.rows_hold_markers,)
        has_environment = bool(source.env.environment)
        if has_environment:
            needs = {name: asdict(one) for name, one in self.environments.items()}
            recipe += (sorted(source.env.environments), source.env.names_environments, source.env_name, needs)
        has_reward_model = bool(source.env.reward_model.model_name)
        if has_reward_model:  # it reads all of each prompt, so more of that is stored
            recipe += ("for a reward model",)
        score_head = self.plan.model.score_head
        pad_token_id = self.tokenizer.padding_for(score_head) if score_head else None
        if source.holds_pairs:
            recipe += (source.chosen_key, source.rejected_key, pad_token_id)
        is_reframed = self.framing != AS_THE_TEMPLATE_SAYS or bool(source.system_key)
        if is_reframed:
            recipe += (astuple(self.framing), source.system_key)
        length_key = "policy.max_total_sequence_length"
        if self.row_limit < self.plan.max_length:
            length_key = "data.max_input_seq_length"
            recipe += (length_key,)  # the entry's remarks name it
        location = (source.path if on_hub else source.local, source.subset, split)
        hub_dataset = cache(lambda: load_hub_dataset(source))
        input_hashes: tuple[Any, ...] = ()

        def hash_inputs(files: Callable[[], list[Path]]) -> tuple[Any, ...]:
            if on_hub:  # the split may be a slice of these files
                return split, [file_digest(Path(file["filename"])) for file in hub_dataset().cache_files]
            return ([(file_format(file), file_digest(file)) for file in files()],)

        def content() -> Any:
            nonlocal input_hashes
            input_hashes = hash_inputs(source.files)
            return recipe, source.has_own_rewards, source.rewards_take_answer, input_hashes, _file_notes(source)

        def legacy_content() -> Any:
            return legacy_recipe, *hash_inputs(lambda: format_1.files_of(source))

        def build(folder: Path) -> dict[str, Any]:
            job = EncodeJob(source, self.encoder, *options, self.environments, pad_token_id, length_key)
            records = _hub_records(source, hub_dataset()) if on_hub else _file_records(source)
            metadata = build_rows(folder, job, records)
            metadata["remarks"] = [(note, None) for note in _file_notes(source)] + metadata["remarks"]
            notes = self.tokenizer.notes + [note for note, _ in metadata["remarks"]]
            has_new_form = has_environment or source.holds_pairs or is_reframed
            differs_from_format_1 = has_new_form or any(note.new_in_v2 for note in notes)
            metadata["identity"] = None if differs_from_format_1 else digest((legacy_recipe, *input_hashes))
            return metadata

        has_new_settings = any(prompt_texts) or source.leave_out or data.rows_hold_markers is not None
        may_be_legacy = not (has_new_settings or has_environment or has_reward_model or is_reframed)
        legacy = LegacyKey((legacy_recipe, *location), legacy_content) if may_be_legacy else None
        folder, metadata = self.cache.entry(source.path, (recipe, *location), content, build, legacy)
        files = [] if on_hub or self.cache.fast else source.files()
        self.reports[source.role].append(report_of(source.path, files, metadata))
        return TokenisedPart(folder, metadata)


def _names_of(sources: Sequence[Source]) -> list[str]:
    """For metrics: as little of each path as tells it from the others."""
    paths = [Path(source.path).parts for source in sources]
    for length in range(1, max(map(len, paths)) + 2):
        names = ["/".join([*parts[-length:-1], _SUFFIXES.sub("", "".join(parts[-1:]))]) for parts in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{Path(source.path).name}-{number}" for number, source in enumerate(sources, 1)]


def _file_notes(source: Source) -> list[Note]:
    if source.kind == "hub":
        return []
    files, notes = source.selection()
    if files != format_1.files_of(source):
        notes.append(Note("held-out files and second copies are not read", new_in_v2=True))
    return notes


def _file_records(source: Source) -> Iterator[Record]:
    for file in source.files():
        with progress_bar(file.name, file.stat().st_size) as show:
            yield from read_file(file, source, show)


def _hub_records(source: Source, dataset: Any) -> Iterator[Record]:
    with progress_bar(source.path, len(dataset)) as show:
        for count, record in enumerate(read_batches(dataset.with_format("arrow").iter(256), source.path)):
            if count % 256 == 0:
                show(count)
            yield record
