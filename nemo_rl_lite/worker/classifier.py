"""A rank that holds a whole `Classifier`. It needs no other rank."""

from collections.abc import Sequence
from inspect import signature
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_rl_lite.models import hub
from nemo_rl_lite.models.classifier import TOKEN_TYPES
from nemo_rl_lite.models.hf_modules.classifier import load_classifier
from nemo_rl_lite.models.hf_modules.skeleton import ModelSource
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.batch import Shard
from nemo_rl_lite.protocol.types import Sample, SamplingParams
from nemo_rl_lite.worker.ops import process


class ClassifierWorker:
    """Of a worker's calls it answers `logprobs`, with one score for each sample."""

    def __init__(self, plan: Plan, rank: int, rendezvous: str, model_folder: Path) -> None:
        assert plan.model.score_head
        process.take_device(plan)
        folder = hub.on_this_node(plan.model_name, model_folder)
        source = ModelSource(plan.model_name, folder, plan.settings.policy.trust_remote_code, with_score_head=True)
        self._model = load_classifier(source, getattr(torch, plan.precision)).to(plan.device)
        self._device = plan.device
        self._pad_token_id = plan.model.score_head.pad_token_id

    @torch.no_grad()
    def logprobs(self, shard: Shard, sampling: SamplingParams, reference: bool) -> np.ndarray:
        batches = [samples for samples in shard.microbatches() if samples]
        if self._pad_token_id is None:  # transformers then takes one row at a time
            batches = [[sample] for samples in batches for sample in samples]
        return np.concatenate([np.empty(0, np.float32), *map(self._scores, batches)])

    def saving_progress(self) -> None:
        pass

    def _scores(self, samples: Sequence[Sample]) -> np.ndarray:
        inputs = {
            "input_ids": self._padded([sample.tokens for sample in samples], self._pad_token_id or 0),
            "attention_mask": self._padded([np.ones(sample.length) for sample in samples], 0),
        }
        if TOKEN_TYPES in samples[0].values and TOKEN_TYPES in signature(self._model.forward).parameters:
            inputs[TOKEN_TYPES] = self._padded([sample.values[TOKEN_TYPES] for sample in samples], 0)
        return self._model(**inputs).logits[:, 0].float().cpu().numpy()

    def _padded(self, rows: Sequence[np.ndarray], padding: int) -> Tensor:
        """Each row's last entry only marks the score's place."""
        tensors = [torch.tensor(row[:-1]).long() for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=padding).to(self._device)
