"""Finds tool calls, in each of the formats in which chat templates write them."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

_BAR = "\uff5c"  # DeepSeek's tokens have full-width bars
_JSON_AFTER_NAME = re.compile(
    rf"<{_BAR}tool▁call▁begin{_BAR}>(?:function<{_BAR}tool▁sep{_BAR}>(?=[\w.-]+\s*```))?"
    rf"(?P<deepseek>[\w.-]+)\s*(?:```(?:json)?|<{_BAR}tool▁sep{_BAR}>)\s*"
    r"|<\|tool_call_begin\|>\s*(?:functions\.)?(?P<kimi>[\w.-]+)(?::\d+)?\s*<\|tool_call_argument_begin\|>\s*"
    r"|\[TOOL_CALLS\](?P<mistral>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*"
    r"|<function=(?P<llama>[\w.-]+)>\s*(?=\{)"
)
_PREFIX = rf"(?:\w+:|{_BAR}DSML{_BAR} ?)?"
# A call with its name and body, and then one argument in that body.
_XML = [
    (re.compile(call, re.DOTALL), re.compile(argument, re.DOTALL))
    for call, argument in (
        (
            r"<function=([^<>\s]+)>(?!\s*\{)(.*?)</function>",
            r"<parameter=(?P<key>[^<>]+)>\n?(?P<value>.*?)\n?(?:</parameter>|(?=<parameter=)|\Z)",
        ),
        (
            r"<tool_call>\s*([\w.-]+)\s*((?:<arg_key>.*?)?)</tool_call>",
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        (
            rf'<{_PREFIX}invoke name="([^"]+)">(.*?)</{_PREFIX}invoke>',
            rf'<{_PREFIX}parameter name="(?P<key>[^"]+)"(?: string="(?P<is_text>\w+)")?>'
            rf"(?P<value>.*?)</{_PREFIX}parameter>",
        ),
    )
]
_PYTHON = re.compile(r"<\|tool_call_start\|>(.*?)<\|tool_call_end\|>|<function_calls>(.*?)</function_calls>", re.DOTALL)
_GEMMA = re.compile(r"<\|tool_call>call:([\w.-]+)(\{.*?\})<tool_call\|>", re.DOTALL)
_WRAPPER = re.compile(
    rf"(?:\s*```\s*)?<[/|{_BAR}]*{_PREFIX}(?:tool.calls?|function|calls|python_tag)[^<>\s]*>|\[TOOL_CALLS\]"
)


class _Call(NamedTuple):
    """A tool call, and its span in the text."""

    start: int
    end: int
    name: str
    arguments: dict[str, Any]


def split_calls(text: str, tools: Sequence[dict[str, Any]] = ()) -> tuple[str, list[dict[str, Any]]]:
    """Returns the text around the calls, and the calls. A malformed call is text."""
    found = [*_json_objects(text), *_json_after_name(text), *_xml(text, tools), *_python(text), *_gemma(text)]
    around = []
    calls = []
    last_start = -1  # calls in one block of Python share their span
    last_end = 0
    for call in sorted(found, key=lambda call: call.start):
        if call.start < last_end and call.start != last_start:
            continue  # it is quoted in another call's argument
        around.append(text[last_end : call.start])
        calls.append({"name": call.name, "arguments": call.arguments})
        last_start = call.start
        last_end = call.end
    if not calls:
        return text, []
    return _WRAPPER.sub("", "".join([*around, text[last_end:]])), calls


def _json_at(text: str, start: int) -> tuple[Any, int]:
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def _json_objects(text: str) -> Iterator[_Call]:
    """Finds calls written as JSON objects, whatever tags are around them."""
    for opening in re.finditer(r'\{\s*"', text):
        value, end = _json_at(text, opening.start())
        if value and isinstance(value.get("name"), str):
            arguments = value.get("arguments", value.get("parameters", value.get("args")))
            if isinstance(arguments, str):
                arguments, _ = _json_at(arguments, 0)
            if isinstance(arguments, dict):
                yield _Call(opening.start(), end, value["name"], arguments)


def _json_after_name(text: str) -> Iterator[_Call]:
    for opening in _JSON_AFTER_NAME.finditer(text):
        arguments, end = _json_at(text, opening.end())
        if isinstance(arguments, dict):
            yield _Call(opening.start(), end, "".join(opening.groups("")), arguments)


def _xml(text: str, tools: Sequence[dict[str, Any]]) -> Iterator[_Call]:
    for call_pattern, argument_pattern in _XML:
        for call in call_pattern.finditer(text):
            schemas = _parameters(tools, call[1])
            arguments = {}
            for argument in argument_pattern.finditer(call[2]):
                is_text = argument.groupdict().get("is_text") == "true" or _is_text(schemas.get(argument["key"], {}))
                arguments[argument["key"]] = argument["value"] if is_text else _typed(argument["value"])
            yield _Call(call.start(), call.end(), call[1], arguments)


def _parameters(tools: Sequence[dict[str, Any]], name: str) -> dict[str, Any]:
    """Returns the schema of each parameter of the tool with that name."""
    for tool in tools:
        function = tool.get("function", tool)
        if function.get("name") == name:
            return function.get("parameters", {}).get("properties", {})
    return {}


def _is_text(schema: dict[str, Any]) -> bool:
    return schema.get("type") in ("string", ["string", "null"], ["null", "string"])


def _typed(value: str) -> Any:
    """Reads a value that is written as JSON, or as Python prints it. Any other stays text."""
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        literal = ast.literal_eval(value.strip())
        if literal is None or isinstance(literal, bool | list | dict):
            return literal
    return value


def _python(text: str) -> Iterator[_Call]:
    for block in _PYTHON.finditer(text):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            statements = ast.parse("".join(block.groups("")).strip()).body
            for call in _expressions_in(statements):
                if isinstance(call, ast.Call) and not call.args:
                    arguments = {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}
                    yield _Call(block.start(), block.end(), ast.unparse(call.func), arguments)


def _expressions_in(statements: list[ast.stmt]) -> Iterator[ast.expr]:
    """Yields the expressions that stand alone, or are items of a list that does."""
    for statement in statements:
        if isinstance(statement, ast.Expr):
            yield from statement.value.elts if isinstance(statement.value, ast.List) else [statement.value]


def _literal(node: ast.expr) -> Any:
    """Evaluates a literal. JSON's `true`, `false` and `null` are names to Python."""
    return json.loads(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)


def _gemma(text: str) -> Iterator[_Call]:
    """Finds Gemma's calls: JSON with bare keys, and a token for the quote."""
    for call in _GEMMA.finditer(text):
        pieces = call[2].split('<|"|>')
        pieces[::2] = [re.sub(r"([\w.-]+):", r'"\1":', piece) for piece in pieces[::2]]
        pieces[1::2] = map(json.dumps, pieces[1::2])
        arguments, _ = _json_at("".join(pieces), 0)
        if isinstance(arguments, dict):
            yield _Call(call.start(), call.end(), call[1], arguments)
