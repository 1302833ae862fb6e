"""From a Plan to the rows of its run."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from nemo_rl_lite.data.build import Job, build_rows, progress_bar
from nemo_rl_lite.data.cache import format_1
from nemo_rl_lite.data.cache.store import Cache, Released, digest
from nemo_rl_lite.data.checks import check_data
from nemo_rl_lite.data.dataset import Dataset, Part, TokenisedPart
from nemo_rl_lite.data.readers.files import load_hub_dataset, read_batches, read_file
from nemo_rl_lite.data.readers.records import Record
from nemo_rl_lite.data.report import SourceReport, account_of, never_met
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
    tokenizer: Tokenizer
    train: Dataset
    validation: Dataset | None
    reports: dict[Role, list[SourceReport]] = field(default_factory=dict)
    """One for each source."""
    other_warnings: list[str] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        accounts = [account for accounts in self.reports.values() for account in accounts]
        of_sources = [f"{account.path}: {line}" for account in accounts for line in account.lines(are_warnings=True)]
        of_tokenizer = [remark.text for remark in self.tokenizer.notes if remark.is_warning]
        return [*of_tokenizer, *of_sources, *self.other_warnings]

    @property
    def changes_since_format_1(self) -> list[str]:
        """Why the training rows are not those that such a cache holds."""
        of_sources = [line for account in self.reports.get("train", []) for line in account.news]
        return [*(remark.text for remark in self.tokenizer.notes if remark.is_new), *of_sources]


def prepare(plan: Plan, tools: Sequence[dict[str, Any]] = (), rewards_take_answer: bool = True) -> PreparedData:
    """`tools` are the schemas of `env.tools`."""
    settings = plan.settings
    if mistakes := check_data(settings):
        raise SettingsError(mistakes)
    loader = _Loader(plan, tools, rewards_take_answer)
    parts = loader.parts("train")
    train, validation = Dataset(parts), None
    if share := settings.data.train.split_validation_size:
        train, validation = train.split(share, settings.seed)  # before blending, which repeats rows
    elif settings.data.validation.data_path:
        validation = Dataset(loader.parts("validation"))
    if settings.data.train.weights and len(parts) > 1:
        train = train.blend(settings.data.train.weights, settings.seed)
    if validation:  # a reward function gets the same arguments from both
        train.columns = validation.columns = train.columns | validation.columns
    return PreparedData(loader.tokenizer, train, validation, loader.reports, loader.warnings())


class _Loader:
    def __init__(self, plan: Plan, tools: Sequence[dict[str, Any]], rewards_take_answer: bool) -> None:
        self.plan, self.settings, self.cache = plan, plan.settings, Cache(plan.settings.data)
        self.tokenizer = load_tokenizer(self.settings.policy.tokenizer, plan.model_name, self.cache, tools)
        self.options = self.settings.row_format, plan.max_length, self.settings.data.overlong_rows == "cut"
        self.rewards_take_answer = rewards_take_answer
        self.reports: dict[Role, list[SourceReport]] = {"train": [], "validation": []}

    @cached_property
    def encoder(self) -> Encoder:
        data = self.settings.data
        return Encoder(self.tokenizer, self.plan.max_length, data.rows_hold_markers, data.leave_out)

    def warnings(self) -> list[str]:
        unmet = never_met(self.settings.data.leave_out, [*self.reports["train"], *self.reports["validation"]])
        return [
            *(f"data.leave_out has {name!r}, which no row has" for name in unmet),
            *(
                f"the cache of {what} is of format 1, which may have lost parts of rows, and cannot be rebuilt here"
                for what in self.cache.not_rebuilt
            ),
            *(f"the cache of {what} was damaged, and has been built again" for what in self.cache.repaired),
        ]

    def parts(self, role: Role) -> list[Part]:
        sources = [
            replace(one, rewards_take_answer=self.rewards_take_answer) for one in sources_of(self.settings, role)
        ]
        parts: list[Part]
        if sources[0].kind == "megatron":
            from nemo_rl_lite.data.megatron_corpus import CorpusPart

            weights = self.settings.data.train.weights if role == "train" else None
            parts = [CorpusPart(sources, weights, self.plan.max_length, self.settings.seed, self.cache)]
            parts[0].names = _names_of(sources)
        else:
            parts = [self._tokenised(source) for source in sources]
            for part, name in zip(parts, _names_of(sources), strict=True):
                part.names = [name]
        if (highest := max(part.highest_token for part in parts)) >= self.plan.model.vocab_size:
            raise UserError(
                f"data.{role}.data_path gives the token id {highest}, and the vocabulary of {self.plan.model_name} has "
                f"{self.plan.model.vocab_size} tokens. The data must be tokenised with the model's own tokenizer."
            )
        return parts

    def _tokenised(self, source: Source) -> Part:
        data, on_hub, split = self.settings.data, source.kind == "hub", source.split or source.role
        old_recipe = format_1.recipe_of(source, self.tokenizer.identity_in_format_1, self.options)
        texts = source.prompt, source.system_prompt
        recipe = old_recipe, self.tokenizer.identity, texts, sorted(source.leave_out), data.rows_hold_markers
        dataset = cache(lambda: load_hub_dataset(source))

        def sources(files: Callable[[], list[Path]]) -> tuple[Any, ...]:
            if on_hub:  # the split may be a slice of these files
                return split, [file_digest(Path(file["filename"])) for file in dataset().cache_files]
            return ([(file_format(file), file_digest(file)) for file in files()],)

        read: tuple[Any, ...] = ()

        def content() -> Any:
            nonlocal read
            read = sources(source.files)
            return recipe, source.has_own_rewards, source.rewards_take_answer, read, _on_files(source)

        def build(folder: Path) -> dict[str, Any]:
            job = Job(source, self.encoder, *self.options)
            facts = build_rows(folder, job, _hub_records(source, dataset()) if on_hub else _file_records(source))
            facts["remarks"] = [*((remark, None) for remark in _on_files(source)), *facts["remarks"]]
            remarks = [*self.tokenizer.notes, *(remark for remark, _ in facts["remarks"])]
            is_as_released = not any(remark.is_new for remark in remarks)
            return facts | {"identity": digest((old_recipe, *read)) if is_as_released else None}

        place = source.path if on_hub else source.local, source.subset, split
        released = Released((old_recipe, *place), lambda: (old_recipe, *sources(lambda: format_1.files_of(source))))
        has_new_settings = any(texts) or source.leave_out or data.rows_hold_markers is not None
        folder, facts = self.cache.entry(
            source.path, (recipe, *place), content, build, None if has_new_settings else released
        )
        files = [] if on_hub or self.cache.fast else source.files()
        self.reports[source.role].append(account_of(source.path, files, facts))
        return TokenisedPart(folder, facts)


def _names_of(sources: Sequence[Source]) -> list[str]:
    """For metrics: as little of each path as tells it from the others."""
    paths = [Path(source.path).parts for source in sources]
    for length in range(1, max(map(len, paths)) + 2):
        names = ["/".join([*parts[-length:-1], _SUFFIXES.sub("", "".join(parts[-1:]))]) for parts in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{Path(source.path).name}-{number}" for number, source in enumerate(sources, 1)]


def _on_files(source: Source) -> list[Note]:
    if source.kind == "hub":
        return []
    files, remarks = source.selection()
    if files != format_1.files_of(source):
        remarks.append(Note("held-out files and second copies are not read", is_new=True))
    return remarks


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
