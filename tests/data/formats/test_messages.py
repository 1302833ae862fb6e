"""Messages, tools and tool calls in the forms that datasets have."""

import json

from tests.data.fixtures import assistant, call, preview, text_of, tool, trained, user

TOOLS = [tool("weather", "city"), tool("clock", "zone")]


def test_sharegpt_function_calls_become_tool_calls(load_rows):
    function = {"name": "weather", "arguments": {"city": "Paris"}}
    turns = [("human", "a"), ("function_call", json.dumps(function)), ("observation", "warm"), ("gpt", "b")]
    messages = [
        user("a"),
        assistant("", tool_calls=[call(**function)]),
        {"role": "tool", "content": "warm"},
        assistant("b"),
    ]
    rows = [{"conversations": [{"from": who, "value": value} for who, value in turns]}, {"messages": messages}]
    first, second = preview(load_rows(rows).train)
    assert first == second


def test_a_null_that_json_means_is_kept(load_rows):
    schema = tool("find", "city")
    schema["function"]["parameters"]["properties"] |= {"limit": {"default": None}, "zone": None}
    rows = [{"messages": [user("a"), assistant("", tool_calls=[call("find", {"limit": None})])], "tools": [schema]}]
    text = text_of(load_rows(rows))
    assert '"default": null' in text
    assert '"limit": null' in text
    assert "zone" not in text


def test_arguments_as_an_object_or_as_a_string_give_the_same_tokens(load_rows):
    forms = [({"city": "Zürich"}, TOOLS), ('{"city":"Z\\u00fcrich"}', json.dumps(TOOLS))]
    rows = [{"messages": [user("a"), assistant(None, tool_calls=[call("weather", a)])], "tools": t} for a, t in forms]
    prepared = load_rows(rows)
    first, second = preview(prepared.train)
    assert first == second
    assert json.dumps(TOOLS) in text_of(prepared)


def test_a_turn_of_weight_zero_is_not_trained(load_rows):
    rows = [{"messages": [user("a"), assistant("b", weight=0), user("c"), assistant("d", weight=1)]}]
    assert trained(load_rows(rows)) == ["d<|im_end|>"]
