"""The driver's handle on the model: a facade over the tokenizer, the training client and the generation client."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nemo_rl_lite.data.row import Message, Row
from nemo_rl_lite.data.tokenization.encoder import Encoder
from nemo_rl_lite.data.tokenization.tokenizer import Tokenizer
from nemo_rl_lite.driver.generation_client import GenerationClient
from nemo_rl_lite.driver.model_folder import refuse_starting_model, save_config_and_tokenizer
from nemo_rl_lite.driver.samplers.pool import SamplerPool
from nemo_rl_lite.driver.scorer import Scorer
from nemo_rl_lite.driver.train_client import PlacedBatch, TrainClient
from nemo_rl_lite.driver.worker_group import WorkerGroup
from nemo_rl_lite.models import hub
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.batch import Batch
from nemo_rl_lite.protocol.losses import Loss
from nemo_rl_lite.protocol.types import Completion, Request, Sample, SamplingParams, StopCriteria, Update
from nemo_rl_lite.storage.atomic_files import atomic_dir

type Samples = Sequence[Sample] | Batch


class Policy:
    """The model that is trained, on however many workers. docs/api.md describes its methods."""

    def __init__(self, plan: Plan, workers: WorkerGroup, tokenizer: Tokenizer) -> None:
        self.plan = plan
        self.workers = workers
        self.tokenizer = tokenizer
        self.training = TrainClient(plan, workers)
        self.samplers = SamplerPool(self.training) if plan.samplers else None
        self.generation = GenerationClient(plan, workers, self.samplers)
        self.scorers = {key: Scorer(scorer, workers.scorers[key]) for key, scorer in plan.scorers.items()}
        """Any teacher and any reward model, by the keys of their settings."""
        self.full_distribution = SamplingParams(plan.model.vocab_size)
        """The model's own distribution: every output row, at temperature 1."""
        config = plan.settings.policy.generation
        vocab_size = min(tokenizer.vocab_size, plan.model.vocab_size)
        self.sampling_distribution = SamplingParams(vocab_size, config.temperature, config.top_k, config.top_p)
        """What `policy.generation` asks for. To train on samples, pass it to `logprobs` and `train_step`."""
        top_k = config.top_k if config.val_top_k is None else config.val_top_k or None
        temperature = config.val_temperature or config.temperature
        self.validation_distribution = SamplingParams(vocab_size, temperature, top_k, config.val_top_p or config.top_p)

    @cached_property
    def stops(self) -> StopCriteria:
        config = self.plan.settings.policy.generation
        token_ids = self.tokenizer.stop_token_ids.union(config.stop_token_ids or ())
        strings = tuple(config.stop_strings or ())
        return StopCriteria(token_ids, strings, self.tokenizer.backend if strings else None)

    def encode_prompt(self, prompt: str | list[Message]) -> np.ndarray:
        """Returns the tokens of a string or a conversation, ready for a `Request`."""
        return np.array(self._encoder.prompt(Row(prompt)))

    def encode(self, prompt: str | list[Message], reply: str, group: int | None = None) -> Sample:
        """Returns a sample in which the reply is trained, as SFT would make it."""
        tokens, mask = self._encoder.sample(Row(prompt, reply))
        if not any(mask):
            raise ValueError("A sample needs a prompt and a reply.")
        return Sample(np.array(tokens), np.array(mask, bool), group)

    def sample(
        self, requests: Sequence[Request], stops: StopCriteria | None = None, continues: bool = False
    ) -> list[Completion]:
        """Returns a completion for each request. With `continues`, they are later turns of the last call's samples."""
        completions = self.generation.sample(requests, self.sampling_distribution, stops or self.stops, continues)
        # Workers send compact types. Callers get tokens that torch takes as labels.
        return [
            replace(
                completion,
                tokens=completion.tokens.astype(np.int64),
                routes=tuple(completion.routes),
                versions=tuple(completion.versions),
            )
            for completion in completions
        ]

    def logprobs(
        self, samples: Samples, distribution: SamplingParams | None = None, reference: bool = False
    ) -> list[np.ndarray]:
        """Returns a number for each token, and 0 where it is not trained. `reference` asks the starting model."""
        if not len(samples):
            return []
        if not isinstance(samples, Batch):
            samples = [replace(sample, values={}) for sample in samples]  # only a loss reads them
        return self.training.logprobs(self.place(samples), distribution or self.full_distribution, reference)

    def place(self, samples: Samples, whole_groups: bool = False) -> PlacedBatch:
        """Splits samples among the ranks and serialises them once, for `store_logprobs` and `train_step`."""
        batch = samples if isinstance(samples, Batch) else Batch.from_samples(samples)
        return self.training.place(batch, whole_groups)

    def store_logprobs(
        self,
        batches: Sequence[PlacedBatch],
        name: str,
        distribution: SamplingParams | None = None,
        reference: bool = False,
    ) -> None:
        """Computes log-probs and leaves them on the workers, where the loss of `train_step` reads `values[name]`.

        They replace all that was stored under this name before. The reference model chooses its own experts.
        """
        self.training.store_logprobs(batches, name, distribution or self.full_distribution, reference)

    def train_step(
        self,
        samples: Samples | PlacedBatch,
        loss: Loss,
        learning_rate: float,
        distribution: SamplingParams | None = None,
        denominator: float | None = None,
        whole_groups: bool = False,
    ) -> Update:
        """Makes one update. The loss is summed over trained tokens and divided by `denominator`, or by their number.

        With `whole_groups` a group is never split, so the loss can compare its samples.
        """
        placed = self._placed(samples, whole_groups)
        distribution = distribution or self.full_distribution
        return self.training.train_step(placed, loss, learning_rate, distribution, denominator)

    def evaluate(
        self,
        samples: Samples | PlacedBatch,
        loss: Loss,
        distribution: SamplingParams | None = None,
        denominator: float | None = None,
        whole_groups: bool = False,
    ) -> dict[str, float]:
        """Returns the loss and its metrics as `train_step` would, and makes no update."""
        placed = self._placed(samples, whole_groups)
        return self.training.evaluate(placed, loss, distribution or self.full_distribution, denominator)

    def export_hf(self, folder: Path | str) -> None:
        """Writes a folder that transformers loads, with the tokenizer. It appears whole or not at all."""
        refuse_starting_model(self.plan, Path(folder))
        with atomic_dir(Path(folder).absolute()) as tmp_dir:
            self.training.export_weights(tmp_dir, hub.pinned(self.plan.model_name))
            save_config_and_tokenizer(self.plan, self.tokenizer, tmp_dir)

    def save(self, folder: Path | str) -> None:
        """Writes weights and optimizer, which `load` takes in any layout."""
        refuse_starting_model(self.plan, Path(folder))
        with atomic_dir(Path(folder).absolute()) as tmp_dir:
            self.training.start_saving(tmp_dir, tmp_dir)
            self.training.is_saved(wait=True)

    def load(self, folder: Path | str) -> None:
        self.training.load(Path(folder).absolute())

    def close(self) -> None:
        """Ends any samplers that run apart. Whoever started the workers calls it, before ending those."""
        if self.samplers:
            self.samplers.close()

    def _placed(self, samples: Samples | PlacedBatch, whole_groups: bool) -> PlacedBatch:
        placed = samples if isinstance(samples, PlacedBatch) else self.place(samples, whole_groups)
        if whole_groups and not placed.whole_groups:
            raise ValueError("These samples were placed with their groups split. Pass whole_groups to place as well.")
        return placed

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder.for_data(self.tokenizer, None, self.plan.settings.data)
