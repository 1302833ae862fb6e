"""The settings under `data`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from nemo_rl_lite.config.section import Count, Positive, Section

ForEachPath = str | list[str | None] | None
"""One value for all entries of `data_path`, or a list with one for each."""
Share = Annotated[float, Field(ge=0, lt=1)]


class SourceConfig(Section):
    """Where rows come from, and which of their columns to read."""

    data_path: str | list[str] | None = None
    """A file, folder, glob, Hub id or Megatron `.bin`/`.idx` prefix, or a list of them."""
    subset: ForEachPath = None
    """A Hub dataset's subset, such as `main`. This and all below take a list too, with a value for each path."""
    split: ForEachPath = None
    """The split of a Hub dataset, or of a folder whose files are named by split. Unset: `train` or `validation`."""
    input_key: ForEachPath = None
    """The column that holds the prompt or the messages, which may be dotted. Unset: found by its name."""
    output_key: ForEachPath = None
    """The column that holds the reply or the answer, such as `reward_model.ground_truth`. Unset: found by its name."""
    text_key: ForEachPath = None
    """The column that holds plain text, of which SFT trains every token. Unset: `text`, in rows with no prompt."""
    chosen_key: ForEachPath = None
    """In a preference pair, the column that holds the better reply. Unset: `chosen`."""
    rejected_key: ForEachPath = None
    """The column that holds the worse reply. Unset: `rejected`."""
    system_key: ForEachPath = None
    """The column that holds the system prompt. Unset: `system` or `system_prompt`."""
    prompt_file: ForEachPath = None
    """This source's prompt file, or `none`. Unset: that of `data.default`."""
    system_prompt_file: ForEachPath = None
    """This source's system prompt file, or `none`. Unset: that of `data.default`."""
    env_name: ForEachPath = None
    """Which of the names in `env.environment` serves the rows that have no `environment` column."""
    repeat: Count | list[Count | None] | None = None
    """Take the source's rows this many times, as for a small benchmark. Unset: once."""


class TrainSourceConfig(SourceConfig):
    """The training rows, which may be blended and split."""

    weights: list[Positive] | None = None
    """Blend the sources of `data_path` in these proportions. Unset: each row once, source after source."""
    split_validation_size: Share | list[Share | None] = 0.0
    """Hold out this share of the training rows for validation, or with a list, a share of each source."""

    @property
    def holds_out(self) -> bool:
        shares = self.split_validation_size
        return any(shares) if isinstance(shares, list) else bool(shares)


class DataDefaultsConfig(Section):
    """What applies to every source that does not say otherwise."""

    prompt_file: str | None = None
    """A text file that wraps each row's first question, which goes where it has `{}`."""
    system_prompt_file: str | None = None
    """A text file that holds the system prompt."""


def as_one_source(given: Any) -> Any:
    """A list of sources says the same as one source with a list for each setting."""
    if not (isinstance(given, list) and given and all(isinstance(source, dict) for source in given)):
        return given
    merged: dict[str, Any] = {key: [source.get(key) for source in given] for source in given for key in source}
    if "split_validation_size" in merged and len(set(map(str, merged["split_validation_size"]))) == 1:
        merged["split_validation_size"] = merged["split_validation_size"][0]
    return merged


class DataConfig(Section):
    """The rows to train and validate on, and their cache."""

    train: TrainSourceConfig = TrainSourceConfig()
    validation: SourceConfig = SourceConfig()
    default: DataDefaultsConfig = DataDefaultsConfig()
    validate_on_both: bool = False
    """Validate on the held-out training rows and on `data.validation` together."""
    leave_out: list[str] = []
    """Columns and fields of messages that the model is not to see; also `reasoning` and `text_beside_calls`."""
    rows_hold_markers: bool | None = None
    """Whether strings such as `<|im_end|>` in a row are special tokens. Unset: only where no template applies."""
    resume_with_new_tokens: bool = False
    """Continue the run in `output_dir` although its training rows now give other tokens."""
    shuffle: bool = True
    """Take the training rows in a new random order in each epoch."""
    drop_last: bool = False
    """Leave out an epoch's last batch if it is short."""
    max_input_seq_length: Annotated[int, Field(ge=2)] | None = None
    """A lower limit than `policy.max_total_sequence_length` for the rows, which in RL are the prompts."""
    add_bos: bool | None = None
    """Begin every row with the BOS token. Unset: only plain text, if the tokenizer adds one. If false, add none."""
    add_eos: bool | None = None
    """End every row with the EOS token, which is trained. Unset: only plain text. If false, add none."""
    add_generation_prompt: bool = True
    """The header that opens a reply counts as prompt. If false, it is trained."""
    train_trailing_newlines: bool = False
    """Also train the line breaks that the template writes after the token that ends a reply."""
    only_unmask_final: bool = False
    """Train only the last reply of each conversation."""
    overlong_rows: Literal["drop", "cut"] = "drop"
    """Drop and count rows over `policy.max_total_sequence_length`, or, in SFT, cut off their end."""
    cache_dir: str | None = None
    """Where tokenised data is kept. Unset: `nemo_rl_lite` in `XDG_CACHE_HOME`, or else in `~/.cache`."""
    fast_cache_load: bool = False
    """Open a cache that is already built, without reading the sources. Changes to them go unseen."""
    pad_to_max_length: bool = False
    """Pad every training microbatch to one length: the token budget, or the longest allowed row if that is more."""

    def row_limit(self, max_length: int) -> int:
        """Returns the most tokens in a row, in a run whose sequences have at most `max_length`."""
        return min(max_length, self.max_input_seq_length or max_length)
