"""Renders a conversation so that every part of it is written, noted as left out, or refused."""

from typing import Any

from nemo_rl_lite.data.chat import insertions, rewrites
from nemo_rl_lite.data.chat.loss_masks import trained_spans
from nemo_rl_lite.data.chat.omissions import Omission, OmissionChecker
from nemo_rl_lite.data.chat.template import ChatTemplate
from nemo_rl_lite.data.chat.turns import Turn
from nemo_rl_lite.data.formats.messages import reasoning_of
from nemo_rl_lite.data.row import Row
from nemo_rl_lite.replies.reasoning import OPENING, open_tag

_END_OF_PREFIX = "\ufdd4"

type Spans = list[tuple[int, int]]


class ConversationRenderer:
    """Applies a chat template, and makes up for what it leaves out where there is an equivalent."""

    def __init__(self, template: ChatTemplate, gets_eos: bool = False) -> None:
        self.template = template
        self.gets_eos = gets_eos
        self.checker = OmissionChecker(template)

    def sample(self, turns: list[Turn], variables: dict[str, Any], row: Row) -> tuple[str, Spans]:
        """The text, and where in it the trained turns are."""
        return self._write(turns, variables, row, for_generation=False)

    def prompt(self, turns: list[Turn], variables: dict[str, Any], row: Row) -> str:
        """Returns a text that ends with the generation prompt, or within the last turn if that is the assistant's."""
        last = turns[-1]
        if last.role != "assistant":
            text, _ = self._write(turns, variables, row, for_generation=True)
            return text
        if last.calls:
            raise self.checker.refusal("the results of the calls with which the prompt ends, as the row has none")
        content = last.message["content"]
        if not content.strip() or open_tag(content):
            prompt = self.prompt(turns[:-1], variables, row)
            return self._with_open_reasoning(prompt, content or reasoning_of(last.message), needs_tag=not content)
        # The mark keeps white space at the end from being trimmed.
        marked = Turn(last.message | {"content": content + _END_OF_PREFIX}, last.number, is_trained=True)
        text, _ = self._write([*turns[:-1], marked], variables, row, for_generation=False)
        return text.partition(_END_OF_PREFIX)[0]

    def _with_open_reasoning(self, prompt: str, reasoning: str, needs_tag: bool) -> str:
        """Appends reasoning that sampling is to continue. Its tag replaces one that the generation prompt has."""
        if not reasoning.strip():
            return prompt
        if self.template.is_harmony:
            return f"{prompt}<|channel|>analysis<|message|>{OPENING.sub('', reasoning).lstrip()}"
        if needs_tag:
            reasoning = f"{self.template.reasoning_tag}\n{reasoning}"
        prompts_tag = OPENING.search(prompt, len(prompt) - len("<|channel>thought\n\n</think>\n\n"))
        if prompts_tag and OPENING.match(reasoning.lstrip()):
            return prompt[: prompts_tag.start()] + reasoning.lstrip()
        return prompt + reasoning

    def _write(self, turns: list[Turn], variables: dict[str, Any], row: Row, for_generation: bool) -> tuple[str, Spans]:
        template = self.template
        variables = dict(variables)
        tools = variables.get("tools", template.tools)
        for name in variables:
            if name != "tools" and not template.reads(name):
                row.warn(f"the chat template does not read the variable {name!r}")
        turns = rewrites.with_replies_adapted(template, turns, row)
        turns = rewrites.with_tools_shown(template, turns, variables, row)
        turns = rewrites.with_instructions_adapted(self.checker, turns, variables, for_generation, row)

        omissions = self.checker.omissions(turns, variables, for_generation) or []
        self._refuse_or_keep_as_preamble(turns, omissions)
        without_reasoning = {omission.turn for omission in omissions if omission.part == "reasoning"}
        to_restore = {index for index in without_reasoning if self._needs_reasoning(turns, index)}
        to_drop = without_reasoning - to_restore
        if to_drop:
            row.note("the chat template leaves out the reasoning of earlier turns, as it does at inference")

        messages = [turn.message for turn in turns]
        located = [index for index, turn in enumerate(turns) if turn.is_trained or turn.preamble.strip()]
        if located:
            text, spans = trained_spans(template, messages, located, variables, for_generation, self.gets_eos)
        else:
            text = template.render(messages, for_generation, **variables)
            spans = []

        trained: Spans = []
        rendered_length = len(text)
        for index, (start, end) in zip(located, spans, strict=True):
            turn = turns[index]
            inserted = len(text) - rendered_length
            start += inserted
            if turn.preamble.strip():
                text = insertions.with_preamble(template, text, start, end + inserted, turn.preamble)
                row.note("text beside a tool call is written before the call", new_in_v2=True)
            if index in to_restore:
                text, start = insertions.with_reasoning(template, text, start, turn)
                row.note("reasoning that the chat template leaves out is written into the reply", new_in_v2=True)
            if turn.is_trained:
                trained.append((start, end + len(text) - rendered_length))
        self.checker.check_texts(turns, tools or [], text, row, excused=to_drop)

        ends_with_trained_reply = trained and trained[-1][1] == len(text)
        ending = self._missing_end(text, turns[located[-1]]) if ends_with_trained_reply else None
        if ending:
            row.note(f"the last reply is ended with {ending}, which opens the next turn", new_in_v2=True)
            text += ending
            trained[-1] = (trained[-1][0], len(text))
        return text, trained

    def _refuse_or_keep_as_preamble(self, turns: list[Turn], omissions: list[Omission]) -> None:
        template = self.template
        for turn in (turns[omission.turn] for omission in omissions if omission.part == "content"):
            if not turn.calls:
                raise self.checker.refusal(f"message {turn.number}, whose role is {turn.role}")
            turn.preamble = turn.message["content"]
        for omission in omissions:
            if omission.part == "calls":
                several = ", or all but one" if template.writes_calls else ""
                raise self.checker.refusal(f"this row's tool calls in message {turns[omission.turn].number}{several}")
        if any(omission.part == "tools" for omission in omissions):
            raise self.checker.refusal("the tools", "tools")
        for turn in turns:
            if turn.preamble.strip() and not (template.is_harmony or template.opens_calls_with_a_token):
                raise self.checker.refusal(
                    f"the text beside the tool calls of message {turn.number}", "text_beside_calls"
                )

    def _needs_reasoning(self, turns: list[Turn], index: int) -> bool:
        """The last reply is trained whole. So is every reply, if the template knows nothing of reasoning."""
        if not turns[index].is_trained:
            return False
        if not self.template.reasoning_key and not self.template.splits_on_tags:
            return True
        last = max(at for at, turn in enumerate(turns) if turn.is_trained)
        return not any(turn.role == "user" for turn in turns[index:last])

    def _missing_end(self, text: str, turn: Turn) -> str | None:
        """Under some templates only the opening of the next turn ends a reply."""
        ends = self.template.ends_of_call if turn.calls else self.template.ends_of_turn
        return ends[0] if ends and not text.endswith(tuple(ends)) else None
