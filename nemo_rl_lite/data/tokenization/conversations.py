"""Encodes a finished conversation for a reward model, with that model's own tokenizer and template."""

from collections.abc import Sequence

import numpy as np

from nemo_rl_lite.data.cache.store import Cache
from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.data.row import Message, Row, as_messages
from nemo_rl_lite.data.tokenization.encoder import Encoder
from nemo_rl_lite.data.tokenization.round_trip import OPT_OUT
from nemo_rl_lite.data.tokenization.tokenizer import load_tokenizer
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models.classifier import TOKEN_TYPES, Classifier
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.types import Sample

BETWEEN_MESSAGES = "\n\n"


class ConversationEncoder:
    """Whatever looks like one of the reward model's special tokens stays text, so a policy cannot forge a turn."""

    def __init__(self, plan: Plan) -> None:
        """`plan` is the reward model's."""
        assert plan.model.score_head
        settings = plan.settings
        self.tokenizer = load_tokenizer(settings.policy.tokenizer, plan.model_name, Cache(settings.data))
        self._plan = plan
        self._pad_token_id = plan.model.score_head.pad_token_id
        # The model was trained on what its tokenizer gives, even if that loses letter case.
        self._encoder = Encoder(self.tokenizer, plan.max_length, rows_hold_markers=False, leave_out=[OPT_OUT])
        self._pair_backend = None
        if isinstance(plan.model, Classifier) and not plan.model.is_causal and not self.tokenizer.template:
            self._pair_backend = self.tokenizer.new_backend()
            self._pair_backend.encode_special_tokens = True

    @property
    def notes(self) -> list[str]:
        """For the run's summary."""
        method = "as a pair of texts" if self._pair_backend else "as plain text, since it has no chat template"
        if self.tokenizer.template:
            method = "with its chat template"
        on_tokens = [note.text for note in self.tokenizer.notes if note.new_in_v2]  # where transformers would differ
        return [f"it reads conversations of up to {self._plan.max_length:,} tokens, {method}", *on_tokens]

    def encode(self, prompt: Prompt, reply: Sequence[Message]) -> Sample:
        """Raises `UserError` for a conversation that the model cannot read whole."""
        rendered = prompt.start["rendered"] if prompt.start else {}
        turns = list(as_messages(prompt.content, "user"))
        # A turn's text holds its calls already, as the policy wrote them.
        reply = [{"role": message["role"], "content": message["content"]} for message in reply]
        if reply and turns[-1]["role"] == "assistant":  # sampling has continued it
            reply[0]["content"] = turns.pop()["content"] + reply[0]["content"]
        row = Row(turns, reply, system=rendered.get("system", ""), history=rendered.get("history", []))
        if isinstance(prompt.content, str):
            row.prompt = prompt.content
        sample = self._from_template(row) if self.tokenizer.template else self._from_texts(row)
        if sample.length - 1 > self._plan.max_length:
            limit = f"{self._plan.scorer_key}.max_total_sequence_length={self._plan.max_length}"
            raise UserError(f"In the reward model's tokens, the conversation is longer than {limit}.")
        return sample

    def _from_template(self, row: Row) -> Sample:
        return Sample.to_score(self._encoder.whole(row), self._pad_token_id)

    def _from_texts(self, row: Row) -> Sample:
        prompt = _joined([{"content": row.system}, *row.history, *as_messages(row.prompt, "user")])
        reply = _joined(as_messages(row.reply, "assistant"))
        if self._pair_backend:
            encoding = self._pair_backend.encode(prompt, reply)
            return Sample.to_score(encoding.ids).with_values(**{TOKEN_TYPES: np.array([*encoding.type_ids, 0])})
        separator = "" if isinstance(row.prompt, str) else BETWEEN_MESSAGES
        return Sample.to_score(self._encoder.whole(Row(prompt + separator, reply)), self._pad_token_id)


def _joined(messages: Sequence[Message]) -> str:
    return BETWEEN_MESSAGES.join(message["content"] for message in messages if message["content"])
