"""From sampled tokens to the text that rewards, tools and logs read."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nemo_rl_lite import replies
from nemo_rl_lite.data.chat.special_tokens import BREAK
from nemo_rl_lite.data.tokenization.tokenizer import Tokenizer
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.replies import channels
from nemo_rl_lite.replies.reasoning import CLOSING, END_THINK, OPENING, THINK, open_tag

_CONTEXT_TOKENS = 1024
"""Of a prompt's end, in which its last turn may have opened the reasoning."""


class CompletionReader:
    """Its texts need no tokenizer or prompt to be parsed: they keep their tags, special or not, and lose all others."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.template = tokenizer, tokenizer.template
        self.tools = self.template.tools if self.template else []
        added = tokenizer.backend.get_added_tokens_decoder()
        has_channels = any(channels.BODY.fullmatch(token.content) for token in added.values())

        def is_structure(token: str) -> bool:
            return bool(replies.MARKER.search(token) or (has_channels and channels.MARKER.fullmatch(token)))

        noise = {index for index, token in added.items() if token.special and not is_structure(token.content)}
        self._unspoken = noise | tokenizer.stop_token_ids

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
        texts = zip(self._spoken(completions), ends, strict=True)
        return [_with_opening(text, tags[end]) for text, end in texts]

    def calls(self, text: str) -> list[dict[str, Any]]:
        return replies.parse(text, self.tools).tool_calls

    def after_calls(self, results: list[tuple[str, str]]) -> tuple[list[int], int]:
        """The tokens from the end of a turn with calls to the next reply, and how many results held a marker."""
        assert self.template
        as_text = [tuple(self.tokenizer.tags.as_text(list(result), set())) for result in results]
        text = self.template.after_calls(as_text)  # type: ignore[arg-type]
        backend = self.tokenizer.mending_backend if BREAK in text else self.tokenizer.backend
        return backend.encode(text, add_special_tokens=False).ids, sum(BREAK in result for _, result in as_text)

    def check_tools(self) -> None:
        """A call that the template itself writes must be read back, and its result must be written."""
        assert self.template
        call, written = self.template.trial_call
        prompt, completion = self._as_sampled(written)
        [text] = self.texts([completion], [np.array(prompt)])
        if self.calls(text) != [call] or "~result~" not in self.template.after_calls([("look_up", "~result~")]):
            raise UserError(
                "env.tools needs a chat template that writes a call in a known format, and then its result. "
                f"This one writes {written[-200:]!r}. Set policy.tokenizer.chat_template to another."
            )

    def _spoken(self, completions: Sequence[Sequence[int]]) -> list[str]:
        kept = [[token for token in tokens if token not in self._unspoken] for tokens in completions]
        return [channels.with_tags(text) for text in self.tokenizer.decode(kept, False)]

    def _open_tag(self, prompt: str) -> str | None:
        """A question may speak of the tag, so only the reply's own turn counts."""
        header = OPENING.split(self.template.generation_prompt)[0] if self.template else ""
        if header.strip() and header in prompt:
            reply = prompt.rpartition(header)[2]
            return open_tag(channels.with_tags(reply) if channels.BODY.search(reply) else reply)
        return open_tag(prompt.rstrip()[-len("<|START_THINKING|>") :]) if prompt.rstrip().endswith((">", "]")) else None

    def _as_sampled(self, written: str) -> tuple[list[int], list[int]]:
        """What follows the question in a trial, as a prompt's end and a completion."""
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
        thought, answer, reply = self.template.trial_reply
        call, called = self.template.trial_call
        read, read_call = map(replies.parse, self._spoken([self._as_sampled(one)[1] for one in (reply, called)]))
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
        return (THINK + reasoning + END_THINK if reasoning else "") + (message.get("content") or "") + calls


def _with_opening(text: str, tag: str | None) -> str:
    """Without its tag, reasoning that the prompt opened and that never closes would pass for an answer."""
    return tag + text if tag and not CLOSING.search(text) and not OPENING.match(text.lstrip()) else text
