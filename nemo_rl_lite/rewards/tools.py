"""The functions of `env.tools`: what the model is told of them, and how its calls are read."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from nemo_rl_lite.errors import UserError
from nemo_rl_lite.replies import parse
from nemo_rl_lite.rewards import functions


@cache
def schema_of(name: str) -> dict[str, Any]:
    return schema_of_function(functions.load(name), functions.short_name(name))


def schema_of_function(function: Callable[..., Any], name: str) -> dict[str, Any]:
    """Returns a tool's JSON schema, which `transformers` reads from its type annotations and docstring."""
    from transformers.utils import chat_template_utils as templates

    try:
        schema = templates.get_json_schema(function)
    except (templates.DocstringParsingException, templates.TypeHintParsingException) as error:
        raise UserError(str(error)) from None
    schema["function"]["name"] = name
    return schema


def calls_in(reply: str, schemas: Sequence[dict[str, Any]] = ()) -> list[dict[str, Any]]:
    """Returns each call's `name` and `arguments`. A call that the model only thinks about is none."""
    return parse(reply, schemas).tool_calls
