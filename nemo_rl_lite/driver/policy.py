"""The driver's handle on the model. It deals work out to the ranks, and no result depends on how many there are."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from nemo_rl_lite.data.encoder import Encoder
from nemo_rl_lite.data.row import Message, Row
from nemo_rl_lite.data.tokenizer import Tokenizer
from nemo_rl_lite.driver.microbatching import assign_microbatches
from nemo_rl_lite.errors import RunError, UserError, WorkerError, WorkerLost
from nemo_rl_lite.models import families, hub
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.types import Completion, Loss, Request, Sample, SamplingParams, StopCriteria, Update
from nemo_rl_lite.storage.atomic_files import atomic_dir


class Workers(Protocol):
    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Calls a method of `Worker` on every rank, each with its own arguments."""


def refuse_starting_model(plan: Plan, folder: Path) -> None:
    """It may be an export of ours, but resuming, the reference model and LoRA's adapters all need it as it is."""
    for name in filter(None, (plan.model_name, plan.settings.policy.tokenizer.name)):
        if Path(name).exists() and Path(name).resolve() == folder.resolve():
            raise UserError(f"{folder} is in the way: it is the starting model. Choose another folder.")


class Policy:
    def __init__(self, plan: Plan, workers: Workers, tokenizer: Tokenizer) -> None:
        self.plan, self.workers, self.tokenizer = plan, workers, tokenizer
        self.full_distribution = SamplingParams(plan.model.vocab_size)
        """The model's own: every output row, at temperature 1."""
        generation = plan.settings.policy.generation
        self.sampling_distribution = SamplingParams(
            min(tokenizer.vocab_size, plan.model.vocab_size), generation.temperature, generation.top_k, generation.top_p
        )
        """What `policy.generation` asks for. To train on samples, pass it to `logprobs` and `train_step`."""
        self.updates = 0
        """The calls of `train_step` that have returned."""
        self.is_sound = True
        """False after an error that may have left the ranks out of step with each other, or one of them dead."""
        self._replica_of: dict[int, int] = {}

    def encode_prompt(self, prompt: str | list[Message]) -> np.ndarray:
        """A string or a conversation, ready for a `Request`."""
        return np.array(self._encoder.prompt(Row(prompt)))

    def encode(self, prompt: str | list[Message], reply: str, group: int | None = None) -> Sample:
        """A sample in which the reply is trained, as SFT would make it."""
        tokens, mask = self._encoder.sample(Row(prompt, reply))
        if not any(mask):
            raise ValueError("A sample needs a prompt and a reply.")
        return Sample(np.array(tokens), np.array(mask, bool), group)

    def sample(
        self, requests: Sequence[Request], stops: StopCriteria | None = None, continues: bool = False
    ) -> list[Completion]:
        """One completion for each request. With `continues`, they are later turns of the last call's samples."""
        self._check_requests(requests)
        layout = self.plan.layout
        replicas = layout.dp * layout.cp
        if not continues:
            ordered = sorted(requests, key=lambda request: request.group)
            self._replica_of = {request.seed: at * replicas // len(ordered) for at, request in enumerate(ordered)}
        shares = [[one for one in requests if self._replica_of[one.seed] == replica] for replica in range(replicas)]
        rest = self.sampling_distribution, stops or self.stops, continues
        calls = [(share, *rest) for share in shares for _ in range(layout.tp)]
        results = self._call("sample", calls * layout.pp)[: len(calls)]
        by_seed = {
            request.seed: completion
            for share, completions in zip(shares, results[:: layout.tp], strict=True)
            for request, completion in zip(share, completions, strict=True)
        }
        return [by_seed[request.seed] for request in requests]

    def logprobs(
        self, samples: Sequence[Sample], distribution: SamplingParams | None = None, reference: bool = False
    ) -> list[np.ndarray]:
        """One number for each token, and 0 where it is not trained. `reference` asks the starting model."""
        if reference and not (self.plan.keeps_reference or self.plan.uses_lora):
            raise ValueError("No reference model is kept: loss_fn.reference_policy_kl_penalty is 0.")
        dealt, results = self._deal_and_call("logprobs", samples, distribution, reference)
        aligned = [np.zeros(len(sample.tokens), np.float32) for sample in samples]
        for microbatches, arrays in zip(dealt, results, strict=True):
            for members, array in zip(microbatches, arrays, strict=True):
                ends = np.cumsum([samples[index].trained_tokens for index in members], dtype=int)
                for index, part in zip(members, np.split(array, ends), strict=False):
                    aligned[index][samples[index].mask] = part
        return aligned

    def train_step(
        self,
        samples: Sequence[Sample],
        loss: Loss,
        learning_rate: float,
        distribution: SamplingParams | None = None,
        denominator: float | None = None,
        whole_groups: bool = False,
    ) -> Update:
        """One update. The loss is summed over trained tokens and divided by `denominator`, or else by their number.

        With `whole_groups` a group is never split, so the loss can compare its samples.
        The result's `figures` hold the `loss`, and the mean over trained tokens of each other figure that it returned.
        """
        if not (tokens := sum(sample.trained_tokens for sample in samples)):
            raise ValueError("These samples have no trained token.")
        if uneven := [one for one in samples if one.values.keys() != samples[0].values.keys()]:
            names = sorted(uneven[0].values.keys() ^ samples[0].values.keys())
            raise ValueError(f"Every sample needs the same values, and only some have {', '.join(names)}.")
        denominator = denominator or tokens
        arguments = distribution, loss, denominator, learning_rate
        updates: list[Update] = self._deal_and_call("train_step", samples, *arguments, whole_groups=whole_groups)[1]
        self.updates += 1
        sums: Counter[str] = Counter()
        for update in updates:
            sums.update(update.figures)
        figures = {name: total / (denominator if name == "loss" else tokens) for name, total in sums.items()}
        return replace(updates[0], figures=figures, optimizer_seconds=max(one.optimizer_seconds for one in updates))

    def export_hf(self, folder: Path | str) -> None:
        """Writes a folder that `AutoModelForCausalLM` and `AutoTokenizer` load. It appears whole or not at all."""
        refuse_starting_model(self.plan, Path(folder))
        with atomic_dir(Path(folder).absolute()) as draft:
            self._call_all("export_weights", draft, hub.pinned(self.plan.model_name))
            self.save_config_and_tokenizer(draft)

    @cached_property
    def stops(self) -> StopCriteria:
        strings = tuple(self.plan.settings.policy.generation.stop_strings or ())
        return StopCriteria(self.tokenizer.stop_token_ids, strings, self.tokenizer.backend if strings else None)

    @cached_property
    def peak_flops(self) -> float:
        return sum(self._call_all("peak_flops"))

    @contextmanager
    def profiled(self, file: Path) -> Iterator[None]:
        file.parent.mkdir(exist_ok=True)
        self._call_all("start_profile")
        yield
        self._call_all("stop_profile", file)

    def start_saving(self, draft: Path, final: Path) -> None:
        """Adds weights and optimizer to `draft` while training goes on, and then renames it to `final`."""
        self._call_all("start_saving", draft, final)

    def is_saved(self, wait: bool) -> bool:
        return all(self._call_all("is_saved", wait))

    def save(self, folder: Path | str) -> None:
        """Weights and optimizer, which `load` takes in any layout."""
        refuse_starting_model(self.plan, Path(folder))
        with atomic_dir(Path(folder).absolute()) as draft:
            self.start_saving(draft, draft)
            self.is_saved(wait=True)

    def load(self, folder: Path | str) -> None:
        self._call_all("load", Path(folder).absolute())

    def checksums(self, folder: Path, files: list[Path]) -> dict[str, int]:
        """By their names within `folder`. The ranks share the reading."""
        ranks = self.plan.layout.world_size
        by_size = sorted(files, key=lambda file: file.stat().st_size)
        results = self._call("checksums", [(by_size[rank::ranks],) for rank in range(ranks)])
        return {str(file.relative_to(folder)): value for result in results for file, value in result.items()}

    def save_config_and_tokenizer(self, folder: Path) -> None:
        """All of a model's folder but its weights."""
        source = hub.small_files(self.plan.model_name)
        config = families.for_export(families.read_config(source / "config.json"), self.plan.precision)
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        generation_file = folder / "generation_config.json"
        generation = {}
        if (source / generation_file.name).is_file():
            generation = json.loads(Path(shutil.copyfile(source / generation_file.name, generation_file)).read_bytes())
        generation.pop("_from_model_config", None)  # with it, config.json's stop tokens would win
        if self.tokenizer.stop_token_ids:
            generation["eos_token_id"] = sorted(self.tokenizer.stop_token_ids)
        generation_file.write_text(json.dumps(generation, indent=2))
        self.tokenizer.save(folder)

    @cached_property
    def _encoder(self) -> Encoder:
        data = self.plan.settings.data
        return Encoder(self.tokenizer, None, data.rows_hold_markers, data.leave_out)

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        return self._call(method, [arguments] * self.plan.layout.world_size)

    def _call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        try:
            return self.workers.call(method, arguments)
        except RunError as error:
            is_alone = self.plan.layout.world_size == 1 and not isinstance(error, WorkerLost)
            only_writing_failed = method == "is_saved" and not isinstance(error, WorkerError)
            self.is_sound &= is_alone or only_writing_failed
            raise
        except BaseException:
            self.is_sound = False
            raise

    def _deal_and_call(
        self,
        method: str,
        samples: Sequence[Sample],
        distribution: SamplingParams | None,
        *arguments: Any,
        whole_groups: bool = False,
    ) -> tuple[list[list[list[int]]], list[Any]]:
        """Returns each DP rank's microbatches, as indices, and its last stage's result."""
        plan, distribution = self.plan, distribution or self.full_distribution
        for sample in samples:
            self._check_tokens(sample.tokens, 0)
            if sample.tokens[sample.mask].max(initial=0) >= distribution.vocab_size:
                raise ValueError(f"A trained token's id is not below {distribution.vocab_size}.")
        dealt = assign_microbatches(samples, plan.padding, plan.microbatch_tokens, plan.layout.dp, whole_groups)
        shares = [[[samples[index] for index in members] for members in microbatches] for microbatches in dealt]
        peers = plan.layout.tp * plan.layout.cp
        calls = [(share, distribution, *arguments) for share in shares for _ in range(peers)]
        return dealt, self._call(method, calls * plan.layout.pp)[-len(calls) :: peers]

    def _check_requests(self, requests: Sequence[Request]) -> None:
        prompts: dict[int, np.ndarray] = {}
        for request in requests:
            if not len(request.prompt) or request.max_new_tokens < 1:
                raise ValueError("A request needs a prompt, and room for at least one new token.")
            self._check_tokens(request.prompt, len(request.history) + request.max_new_tokens)
            if not np.array_equal(prompts.setdefault(request.group, request.prompt), request.prompt):
                raise ValueError(f"The requests of group {request.group} have different prompts.")
        if len({request.seed for request in requests}) < len(requests):
            raise ValueError("Each request needs a seed of its own.")

    def _check_tokens(self, tokens: np.ndarray, more: int) -> None:
        if len(tokens) + more > self.plan.max_length:
            limit = f"policy.max_total_sequence_length={self.plan.max_length}"
            raise ValueError(f"A sequence of {len(tokens) + more} tokens is over {limit}.")
        if tokens.min() < 0 or tokens.max() >= self.plan.model.vocab_size:
            raise ValueError(f"A token id is outside the model's vocabulary of {self.plan.model.vocab_size}.")
