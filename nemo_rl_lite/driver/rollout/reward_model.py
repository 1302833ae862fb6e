"""Scores a batch's episodes with `env.reward_model`, as one more reward."""

import math
from collections.abc import Sequence
from dataclasses import replace

from nemo_rl_lite.data.pairs import as_group
from nemo_rl_lite.data.tokenization.conversations import ConversationEncoder
from nemo_rl_lite.driver.rollout.reward_caller import RewardCall
from nemo_rl_lite.driver.rollout.scores import ScoredGroup
from nemo_rl_lite.driver.scorer import Scorer
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.protocol.types import Sample
from nemo_rl_lite.rewards.calls import RewardOutput


class RewardModel:
    """A sample that the model cannot read whole gets no score, and counts as a failure."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._encoder = ConversationEncoder(scorer.plan)

    def add_to(self, groups: Sequence[ScoredGroup]) -> list[ScoredGroup]:
        """Returns the groups with one more call each. A group's prompt is computed once."""
        outputs = [RewardOutput([math.nan] * len(group.sound)) for group in groups]
        samples: list[Sample] = []
        places = []
        for index, (group, output) in enumerate(zip(groups, outputs, strict=True)):
            encoded = self._encode(group, output)
            if encoded:
                samples += as_group(list(encoded.values()), index)
                places += [(output, at) for at in encoded]
        scores = self._scorer.scores(samples) if samples else []
        for (output, at), score in zip(places, scores, strict=True):
            output.values[at] = score
            if not math.isfinite(score):
                output.errors[at] = f"It gave {score}."
        return [
            replace(group, calls=[*group.calls, RewardCall(output)]) if group.sound else group
            for group, output in zip(groups, outputs, strict=True)
        ]

    def _encode(self, group: ScoredGroup, output: RewardOutput) -> dict[int, Sample]:
        """Returns the samples by their place in `output`, which gets the errors of the others."""
        samples = {}
        for at, index in enumerate(group.sound):
            transcript = group.transcripts[index]
            try:
                samples[at] = self._encoder.encode(transcript.prompt, transcript.messages)
            except UserError as error:
                output.errors[at] = str(error)
        return samples
