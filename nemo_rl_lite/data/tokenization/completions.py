"""From sampled tokens to the text that rewards, tools and logs read."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nemo_rl_lite import replies
from nemo_rl_lite.data.tokenization.tokenizer import Tokenizer
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.replies import channels
from nemo_rl_lite.replies.reasoning import CLOSING, END_THINK, OPENING, THINK, open_tag

_CONTEXT_TOKENS = 1024
"""Of a prompt's end, in which its last turn may have opened the reasoning."""


class CompletionReader:
    """Decodes completions into texts that can be parsed without the tokenizer or the prompt.

    A text keeps its reasoning and tool-call tags, special or not, and loses all other special tokens.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.template = tokenizer.template
        self.tools = self.template.tools if self.template else []
        added = tokenizer.backend.get_added_tokens_decoder()
        has_channels = any(channels.BODY.fullmatch(token.content) for token in added.values())

        def is_structure(token: str) -> bool:
            return bool(replies.MARKER.search(token) or (has_channels and channels.MARKER.fullmatch(token)))

        special = {index for index, token in added.items() if token.special and not is_structure(token.content)}
        self._skipped_ids = special | tokenizer.stop_token_ids

    def texts(self, completions: Sequence[Sequence[int]], contexts: Sequence[np.ndarray]) -> list[str]:
        """A context is what came before its completion."""
        ends = [np.asarray(context[-_CONTEXT_TOKENS:], np.int64).tobytes() for context in contexts]
        distinct = list(dict.fromkeys(ends))
        decoded = self.tokenizer.decode([np.frombuffer(end, np.int64).tolist() for end in distinct], False)
        prompts = dict(zip(distinct, decoded, strict=True))
        if self._needs_response_template:
            whole = self.tokenizer.decode(completions, False)
            return [self._by_response_template(text, prompts[end]) for text, end in zip(whole, ends, strict=True)]
        tags = {end: self._open_tag(prompt) for end, prompt in prompts.items()}
        texts = zip(self._decode_with_tags(completions), ends, strict=True)
        return [_with_opening(text, tags[end]) for text, end in texts]

    def calls(self, text: str, tools: Sequence[dict[str, Any]] | None = None) -> list[dict[str, Any]]:
        """The schemas of `tools`, or else those of every row, give the arguments their types."""
        return replies.parse(text, tools or self.tools).tool_calls

    def check_tools(self) -> None:
        """A call that the template itself writes must be read back, and its result must be written."""
        assert self.template
        call, written = self.template.probe_call
        prompt, completion = self._as_sampled(written)
        [text] = self.texts([completion], [np.array(prompt)])
        if self.calls(text) != [call] or "~result~" not in self.template.after_calls([("look_up", "~result~")]):
            raise UserError(
                "Tools need a chat template that writes a call in a known format, and then its result. "
                f"This one writes {written[-200:]!r}. Set policy.tokenizer.chat_template to another."
            )

    def _decode_with_tags(self, completions: Sequence[Sequence[int]]) -> list[str]:
        kept = [[token for token in tokens if token not in self._skipped_ids] for tokens in completions]
        return [channels.with_tags(text) for text in self.tokenizer.decode(kept, False)]

    def _open_tag(self, prompt: str) -> str | None:
        """A question may speak of the tag, so only the reply's own turn counts."""
        header = OPENING.split(self.template.generation_prompt)[0] if self.template else ""
        if header.strip() and header in prompt:
            reply = prompt.rpartition(header)[2]
            return open_tag(channels.with_tags(reply) if channels.BODY.search(reply) else reply)
        prompt = prompt.rstrip()
        if not prompt.endswith((">", "]")):
            return None
        return open_tag(prompt[-len("<|START_THINKING|>") :])  # the longest of the tags

    def _as_sampled(self, written: str) -> tuple[list[int], list[int]]:
        """What follows the question in a probe, as a prompt's end and a completion."""
        assert self.template
        header = OPENING.split(self.template.generation_prompt)[0]
        header = header if written.startswith(header) else ""
        prompt, completion = self.tokenizer.backend.encode_batch(
            [header, written[len(header) :]], add_special_tokens=False
        )
        return prompt.ids, completion.ids

    @cached_property
    def _needs_response_template(self) -> bool:
        """Only a format that is not known here needs the description of it that the tokenizer may have."""
        if not (self.template and self.tokenizer.response_template):
            return False
        thought, answer, reply = self.template.probe_reply
        call, called = self.template.probe_call
        completions = [self._as_sampled(written)[1] for written in (reply, called)]
        read, read_call = map(replies.parse, self._decode_with_tags(completions))
        misreads_reply = read.answer != answer or (thought in reply and read.reasoning != thought)
        return misreads_reply or (self.template.writes_calls and read_call.tool_calls != [call])

    def _by_response_template(self, text: str, prompt: str) -> str:
        from transformers.utils.chat_parsing import parse_response

        try:
            message = parse_response(text, self.tokenizer.response_template, prefix=prompt, tools=list(self.tools))
        except Exception:  # its field parsers raise their own errors on a malformed reply, which then has no answer
            return THINK + text
        reasoning = message.get("thinking") or message.get("reasoning_content") or message.get("reasoning")
        functions = (call.get("function", call) for call in message.get("tool_calls") or [])
        calls = "".join(f"<tool_call>{json.dumps(one, ensure_ascii=False)}</tool_call>" for one in functions)
        reasoning_block = THINK + reasoning + END_THINK if reasoning else ""
        return reasoning_block + (message.get("content") or "") + calls


def _with_opening(text: str, tag: str | None) -> str:
    """Without its tag, reasoning that the prompt opened and that never closes would pass for an answer."""
    return tag + text if tag and not CLOSING.search(text) and not OPENING.match(text.lstrip()) else text
