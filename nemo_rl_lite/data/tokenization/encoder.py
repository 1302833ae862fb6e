"""Encodes one row: as a sample with a loss mask, or as a prompt to sample from."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection
from itertools import takewhile
from typing import Any, Self

from tokenizers import Encoding

from nemo_rl_lite.config.data import DataConfig
from nemo_rl_lite.data.chat.framing import AS_THE_TEMPLATE_SAYS, Framing
from nemo_rl_lite.data.chat.renderer import ConversationRenderer
from nemo_rl_lite.data.chat.special_tokens import ESCAPE
from nemo_rl_lite.data.chat.turns import TOOL_ROLES, Turn
from nemo_rl_lite.data.formats.messages import reasoning_of
from nemo_rl_lite.data.row import Message, Row, as_messages
from nemo_rl_lite.data.tokenization.round_trip import OPT_OUT, RoundTripChecker
from nemo_rl_lite.data.tokenization.tokenizer import Tokenizer
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.replies.reasoning import END_THINK, THINK

_SPARE_TOKENS = 1000
"""Beyond the limit, so that where a text was cut changes no token within it."""


class Encoder:
    """Encodes rows, and notes on each what it did. A row with nothing to train or no prompt gives no tokens."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: int | None = None,
        rows_hold_markers: bool | None = None,
        leave_out: Collection[str] = (),
        framing: Framing = AS_THE_TEMPLATE_SAYS,
    ) -> None:
        """Of a row far over `max_length`, only enough is tokenised to show that it is."""
        self.tokenizer = tokenizer
        self.template = tokenizer.template
        self.backend = tokenizer.new_backend()
        self.max_length = max_length
        self.rows_hold_markers = rows_hold_markers
        probe = self.backend.encode("a")
        self.bos = probe.ids[: len(list(takewhile(bool, probe.special_tokens_mask)))]
        if framing.add_bos and tokenizer.bos_token_id is not None:
            self.bos = [tokenizer.bos_token_id]
        if framing.add_bos is False:
            self.bos = []
        self.framing = framing
        self.backend.post_processor = None  # it may trim white space from the offsets
        self.renderer = ConversationRenderer(self.template, bool(framing.add_eos)) if self.template else None
        self.round_trip = RoundTripChecker(self.backend, accepts_loss=OPT_OUT in leave_out)

    @classmethod
    def for_data(cls, tokenizer: Tokenizer, max_length: int | None, data: DataConfig) -> Self:
        return cls(tokenizer, max_length, data.rows_hold_markers, data.leave_out, Framing.of(data))

    def prompt(self, row: Row) -> list[int]:
        if _is_blank(row.prompt):
            return []
        if not self.renderer:
            text = self._without_template(row, row.prompt)
            return self._with_bos(self._encode_checked(text, row, with_offsets=False).ids)
        text = self.renderer.prompt(self._turns(row, []), self.variables(row), row)
        tokens = self._encode_checked(text, row, with_offsets=False).ids
        return self._added_bos(tokens) + tokens

    def sample(self, row: Row) -> tuple[list[int], bytearray]:
        if row.pretokenized:
            return self._pretokenized(row, *row.pretokenized)
        if _is_blank(row.reply):
            return [], bytearray()
        tokens, spans = self._chat(row) if self.template and not row.is_text else self._plain(row)
        mask = bytearray(len(tokens))
        for start, end in spans:
            start = max(start, 1)  # nothing predicts the first token
            mask[start:end] = b"\1" * (end - start)
        return tokens, mask

    def whole(self, row: Row) -> list[int]:
        """Returns the prompt and the reply as a reward model reads them: as the template writes them, or with EOS."""
        if self.renderer and not row.is_text:
            turns = self._turns(row, as_messages(row.reply, "assistant"))
            for turn in turns:
                turn.is_trained = False
            text, _ = self.renderer.sample(turns, self.variables(row), row)
            tokens = self._encode_checked(text, row, with_offsets=False).ids
            return self._added_bos(tokens) + tokens + self._added_eos(text)
        reply = self._without_template(row, row.reply)
        encoding = self._encode_checked(self._without_template(row, row.prompt) + reply, row, with_offsets=False)
        return self._with_bos(self._with_end(encoding.ids, reply))

    def text(self, text: str) -> list[int]:
        """Returns the tokens of text that is already rendered and escaped."""
        return self._encode(text, with_offsets=False).ids

    def _pretokenized(self, row: Row, tokens: list[int], mask: bytearray) -> tuple[list[int], bytearray]:
        if row.reply and isinstance(row.reply, str):
            text = "".join(row.reply.split())
            decoded = "".join(self.backend.decode(tokens, skip_special_tokens=False).split())
            if text[:20] not in decoded:
                row.warn("'input_ids' do not spell the row's 'text' in this tokenizer; they may be another's")
        if mask:
            mask[0] = 0  # nothing predicts the first token
        return tokens, mask

    def _chat(self, row: Row) -> tuple[list[int], list[tuple[int, int]]]:
        assert self.renderer
        reply = row.reply
        if isinstance(reply, str):
            reasoning = {"reasoning_content": row.reasoning} if row.reasoning else {}
            reply = [{"role": "assistant", "content": reply, **reasoning}]
        if not any(map(_is_trained, reply)) or (isinstance(row.prompt, str) and _is_blank(row.prompt)):
            return [], []
        turns = self._turns(row, reply)
        text, replies = self.renderer.sample(turns, self.variables(row), row)
        encoding = self._encode_checked(text, row)
        spans = _token_spans(encoding, self.framing.trained_spans(text, replies, self.renderer.template.reply_header))
        tokens = encoding.ids
        eos = self._added_eos(text)
        if eos and turns[-1].is_trained:
            spans.append((len(tokens), len(tokens) + 1))
        bos = self._added_bos(tokens)
        return bos + tokens + eos, [(start + len(bos), end + len(bos)) for start, end in spans]

    def _added_bos(self, tokens: list[int]) -> list[int]:
        """Returns what `data.add_bos` puts before a conversation."""
        return self.bos if self.framing.add_bos and tokens[: len(self.bos)] != self.bos else []

    def _added_eos(self, text: str) -> list[int]:
        """Returns what `data.add_eos` puts after a conversation."""
        if not self.framing.add_eos:
            return []
        eos = self.tokenizer.eos_token_id
        if eos is None:
            raise UserError("The tokenizer has no EOS token for data.add_eos.")
        return [] if self._encode(text.rstrip("\n")[-100:]).ids[-1:] == [eos] else [eos]

    def _plain(self, row: Row) -> tuple[list[int], list[tuple[int, int]]]:
        prompt = self._without_template(row, row.prompt)
        reply = self._without_template(row, row.reply)
        if row.reasoning:
            opening = "" if prompt.rstrip().endswith(THINK) else f"{THINK}\n"
            reply = f"{opening}{self._without_template(row, row.reasoning)}\n{END_THINK}\n\n{reply}"
        encoding = self._encode_checked(prompt + reply, row)
        tokens = encoding.ids
        head = self._encode(prompt).ids
        start = len(head)
        if tokens[:start] != head:  # a token spans the join, and sampling would start from `head`
            apart = head + self._encode(reply).ids
            if self.backend.decode(apart, False) == self.backend.decode(tokens, False):
                tokens = apart
            else:
                [(start, _)] = _token_spans(encoding, [(len(prompt), len(prompt + reply))])
        tokens = self._with_end(tokens, reply)
        whole = self._with_bos(tokens)
        return whole, [(start + len(whole) - len(tokens), len(whole))]

    def _with_end(self, tokens: list[int], reply: str) -> list[int]:
        last_token = self._encode(reply.rstrip()[-100:]).ids[-1:]
        if self.framing.add_eos is False or not self.tokenizer.stop_token_ids.isdisjoint(last_token):
            return tokens
        if self.tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no EOS token to end plain text with.")
        return [*tokens, self.tokenizer.eos_token_id]

    def _turns(self, row: Row, reply: list[Message]) -> list[Turn]:
        assert self.template
        marker = self.template.opening_marker_in(row.prompt) if isinstance(row.prompt, str) else None
        if marker:
            raise UserError(
                f"The prompt already holds {marker!r}, which opens the chat template, and would be templated twice. "
                "Set policy.tokenizer.chat_template=none to use prompts as they are, or give the row as messages."
            )
        prompt = as_messages(row.prompt, "user")
        turns = [Turn(message, number) for number, message in enumerate(prompt, 1)]
        turns += [Turn(message, number, _is_trained(message)) for number, message in enumerate(reply, len(turns) + 1)]
        if row.history:
            after_system = 1 if turns[0].role == "system" else 0
            earlier = [Turn(message, 1, bool(reply) and _is_trained(message)) for message in row.history]
            turns[after_system:after_system] = earlier
        if row.system and turns[0].role != "system":
            turns.insert(0, Turn({"role": "system", "content": row.system}, 1))
        elif row.system and row.system.strip() not in turns[0].message["content"]:
            own = turns[0].message["content"]
            joined = row.system if own.strip() in row.system else f"{row.system}\n\n{own}"
            turns[0].message = turns[0].message | {"content": joined}
            row.note("the system prompt goes before the row's own system message", new_in_v2=True)
        for turn in turns:
            turn.message = self._escaped(turn.message, row, is_result=turn.role in TOOL_ROLES)
        return turns

    def variables(self, row: Row) -> dict[str, Any]:
        """Returns what the chat template is given for this row, beside the messages."""
        variables = dict(row.variables)
        for name, value in row.template_flags.items():
            if self.template and self.template.reads(name) and name not in variables:
                variables[name] = value
                row.note(f"{name!r} is given to the chat template", new_in_v2=True)
            elif name not in variables:
                row.note(f"the chat template does not read {name!r}")
        if "tools" in variables:
            variables["tools"] = self._escaped(variables["tools"], row)
        return variables

    def _escaped(self, value: Any, row: Row, is_result: bool = False, is_raw: bool = False) -> Any:
        """Escapes the control tokens that the value quotes, unless rows may hold such tokens."""
        escaper = self.tokenizer.tags if is_result else self.tokenizer.control_tokens
        if isinstance(value, dict) and len(value) == 2 and not escaper.first_in(value["content"]):
            return value
        found: set[str] = set()
        escaped = escaper.escape(value, found)
        if is_result:
            stays_token = False
        elif self.rows_hold_markers is None:
            stays_token = is_raw
        else:
            stays_token = self.rows_hold_markers
        for token in found:
            if stays_token:
                row.note(f"{token} in a row is a control token (data.rows_hold_markers)")
            elif is_result:
                row.note(f"{token} in a tool's result stays text", new_in_v2=True)
            else:
                row.warn(f"{token} in a row stays text, unless data.rows_hold_markers=true", new_in_v2=True)
        return value if stays_token else escaped

    def _without_template(self, row: Row, text: str | list[Message]) -> str:
        if isinstance(text, list) or (not row.is_text and (row.system or row.variables or row.history)):
            raise UserError(
                "Messages, a system prompt and tools need a chat template, and there is none. "
                "Set policy.tokenizer.chat_template to a Jinja file."
            )
        return self._escaped(text, row, is_raw=True)

    def _with_bos(self, tokens: list[int]) -> list[int]:
        return tokens if tokens[: len(self.bos)] == self.bos else self.bos + tokens

    def _encode_checked(self, text: str, row: Row, with_offsets: bool = True) -> Encoding:
        encoding = self._encode(text, with_offsets)
        if not self.max_length or len(encoding) <= self.max_length:
            self.round_trip.check(text, row)
        elif with_offsets:  # its start may be trained
            self.round_trip.check(text[: encoding.offsets[self.max_length][0]], row)
        return encoding

    def _encode(self, text: str, with_offsets: bool = True) -> Encoding:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"The text holds {text[error.start]!r}, which is half of a character.") from None
        backend = self.tokenizer.unescaping_backend if ESCAPE in text else self.backend
        enough = self.max_length + _SPARE_TOKENS if self.max_length else len(text)
        size = 5 * enough  # characters; tokenising takes hundreds of bytes for each
        while True:
            if with_offsets:
                encoding = backend.encode(text[:size], add_special_tokens=False)
            else:
                [encoding] = backend.encode_batch_fast([text[:size]], add_special_tokens=False)
            if size >= len(text) or len(encoding) >= enough:
                return encoding
            size *= 2


def _is_blank(text: str | list[Message]) -> bool:
    return not (text.strip() if isinstance(text, str) else text)


def _is_trained(message: Message) -> bool:
    if message["role"] != "assistant" or message.get("weight") == 0:
        return False
    return bool(message["content"].strip() or message.get("tool_calls") or reasoning_of(message))


def _token_spans(encoding: Encoding, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Returns the tokens that overlap each span of characters. Listing all offsets would take longer than a search."""
    tokens = range(len(encoding))

    def start_of(token: int) -> int:
        return (encoding.token_to_chars(token) or (0, 0))[0]

    def end_of(token: int) -> int:
        return (encoding.token_to_chars(token) or (0, 0))[1]

    return [(bisect_right(tokens, start, key=end_of), bisect_left(tokens, end, key=start_of)) for start, end in spans]
