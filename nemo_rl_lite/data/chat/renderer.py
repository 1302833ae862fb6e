"""A conversation's text, with every part of it written, remarked on or refused."""

from typing import Any

from nemo_rl_lite.data.chat import insertions, rewrites
from nemo_rl_lite.data.chat.loss_masks import trained_spans
from nemo_rl_lite.data.chat.omissions import Omission, OmissionChecker
from nemo_rl_lite.data.chat.template import ChatTemplate
from nemo_rl_lite.data.chat.turns import Turn
from nemo_rl_lite.data.formats.messages import reasoning_of
from nemo_rl_lite.data.row import Row
from nemo_rl_lite.replies.reasoning import OPENING, open_tag

_CUT = "\ufdd4"

type Spans = list[tuple[int, int]]


class ConversationRenderer:
    def __init__(self, template: ChatTemplate) -> None:
        self.template, self.audit = template, OmissionChecker(template)

    def sample(self, turns: list[Turn], variables: dict[str, Any], row: Row) -> tuple[str, Spans]:
        """The text, and where in it the trained turns are."""
        return self._write(turns, variables, row, for_generation=False)

    def prompt(self, turns: list[Turn], variables: dict[str, Any], row: Row) -> str:
        """It ends with the generation prompt, or within the last turn if that is the assistant's."""
        last = turns[-1]
        if last.role != "assistant":
            return self._write(turns, variables, row, for_generation=True)[0]
        if last.calls:
            raise self.audit.refusal("the results of the calls with which the prompt ends, as the row has none")
        content, reasoning = last.message["content"], reasoning_of(last.message)
        if not content.strip() or open_tag(content):
            return self._opened(self.prompt(turns[:-1], variables, row), content or reasoning, is_reasoning=not content)
        # The mark keeps white space at the end from being trimmed.
        whole = Turn(last.message | {"content": content + _CUT}, last.number, is_trained=True)
        return self._write([*turns[:-1], whole], variables, row, for_generation=False)[0].partition(_CUT)[0]

    def _opened(self, prompt: str, opening: str, is_reasoning: bool) -> str:
        """The prompt, and then reasoning that is still open."""
        if not opening.strip():
            return prompt
        if self.template.is_harmony:
            return f"{prompt}<|channel|>analysis<|message|>{OPENING.sub('', opening).lstrip()}"
        if is_reasoning:
            opening = f"{self.template.reasoning_tag}\n{opening}"
        own = OPENING.search(prompt, len(prompt) - len("<|channel>thought\n\n</think>\n\n"))
        return prompt[: own.start()] + opening.lstrip() if own and OPENING.match(opening.lstrip()) else prompt + opening

    def _write(self, turns: list[Turn], variables: dict[str, Any], row: Row, for_generation: bool) -> tuple[str, Spans]:
        template, variables = self.template, dict(variables)
        tools = variables.get("tools", template.tools)
        for name in variables:
            if name != "tools" and not template.reads(name):
                row.note(f"the chat template does not read the variable {name!r}", True)
        turns = rewrites.with_replies_adapted(template, turns, row)
        turns = rewrites.with_tools_shown(template, turns, variables, row)
        turns = rewrites.with_instructions_adapted(self.audit, turns, variables, for_generation, row)
        losses = self.audit.losses(turns, variables, for_generation) or []
        self._refuse_or_set_aside(turns, losses)
        unwritten = {loss.turn for loss in losses if loss.part == "reasoning"}
        wanted = {index for index in unwritten if self._needs_reasoning(turns, index)}
        if unwritten - wanted:
            row.note("the chat template leaves out the reasoning of earlier turns, as it does at inference")

        messages = [turn.message for turn in turns]
        placed = [index for index, turn in enumerate(turns) if turn.is_trained or turn.aside.strip()]
        if placed:
            text, spans = trained_spans(template, messages, placed, variables, for_generation)
        else:
            text, spans = template.render(messages, for_generation, **variables), []
        trained: Spans = []
        unspliced = len(text)
        for index, (start, end) in zip(placed, spans, strict=True):
            turn, grown = turns[index], len(text) - unspliced
            start += grown
            if turn.aside.strip():
                text = insertions.with_aside(template, text, start, end + grown, turn.aside)
                row.note("text beside a tool call is written before the call", is_new=True)
            if index in wanted:
                text, start = insertions.with_reasoning(template, text, start, turn)
                row.note("reasoning that the chat template leaves out is written into the reply", is_new=True)
            if turn.is_trained:
                trained.append((start, end + len(text) - unspliced))
        self.audit.check_texts(turns, tools or [], text, row, unwritten - wanted)
        if trained and trained[-1][1] == len(text) and (ending := self._missing_end(text, turns[placed[-1]])):
            row.note(f"the last reply is ended with {ending}, which opens the next turn", is_new=True)
            text, trained[-1] = text + ending, (trained[-1][0], len(text + ending))
        return text, trained

    def _refuse_or_set_aside(self, turns: list[Turn], losses: list[Omission]) -> None:
        template = self.template
        for turn in (turns[loss.turn] for loss in losses if loss.part == "content"):
            if not turn.calls:
                raise self.audit.refusal(f"message {turn.number}, whose role is {turn.role}")
            turn.aside = turn.message["content"]
        for loss in losses:
            if loss.part == "calls":
                several = ", or all but one" if template.writes_calls else ""
                raise self.audit.refusal(f"this row's tool calls in message {turns[loss.turn].number}{several}")
        if any(loss.part == "tools" for loss in losses):
            raise self.audit.refusal("the tools", "tools")
        for turn in turns:
            if turn.aside.strip() and not (template.is_harmony or template.opens_calls_with_a_token):
                raise self.audit.refusal(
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
