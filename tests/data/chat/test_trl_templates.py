"""Loss masks and reasoning under the chat templates that the installed `trl` ships.

The oracle shares nothing with the product. Ids and prompts come from `apply_chat_template`, each message has words of
its own, and the ends of turns come from the `{% generation %}` tags in TRL's training variants.
"""

import copy
import json
import random
import re
from functools import cache
from itertools import accumulate

import pytest

from nemo_rl_lite.algorithms.base import RowFormat
from nemo_rl_lite.data.formats.detect import parse_row
from nemo_rl_lite.data.sources import Source
from nemo_rl_lite.data.tokenization.encoder import Encoder
from nemo_rl_lite.errors import UserError
from tests.data.fixtures import assistant, call, result, runs, tool, user
from tests.data.trl_templates import TEMPLATES, tokenizer_with

TOOLS = [tool("weather", "city"), tool("clock", "city")]


REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
DROPPED_NOTE = "the chat template leaves out the reasoning of earlier turns, as it does at inference"
VARIANT = re.compile(r"_training$|_v\d+$")
USUAL_VARIANTS = ("qwen3_training", "gptoss_training", "deepseekv3_v3", "deepseekv3_v5")
each_template = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.exhaustive)
        if VARIANT.search(name) and name not in USUAL_VARIANTS
        else name
        for name in TEMPLATES
    ],
)


def with_reasoning(*keys):
    earlier = assistant("Y1_", **dict.fromkeys(keys, "R1_"))
    last = assistant("Y2_", **dict.fromkeys(keys, "Y3_"))
    return [user("N1_"), earlier, user("N2_ N3_"), last]


# Words with Y are the assistant's and words with N are not. Those with R are the reasoning of an earlier turn.
WEATHER = call("weather", {"city": "Y7_"})
CLOCK = call("clock", {"city": "Y8_"}, "call00002")
CONVERSATIONS = {
    "turns": [user("N1_ and N2_"), assistant("Y1_ and Y2_"), user("N3_"), assistant("Y3_")],
    "system": [{"role": "system", "content": "N0_"}, user("N1_ N2_"), assistant("Y1_"), user("N3_"), assistant("Y2_")],
    **{key: with_reasoning(key) for key in REASONING_KEYS},
    "inline": [
        user("N1_"),
        assistant("<think>\nR1_\n</think>\n\nY1_"),
        user("N2_"),
        assistant("<think>Y3_</think>Y2_"),
    ],
    "call": [
        user("N1_"),
        assistant("", tool_calls=[WEATHER]),
        result("weather", "N2_ N3_"),
        assistant("Y1_"),
        user("N4_ N5_"),
        assistant("", tool_calls=[CLOCK]),
    ],
    "two calls": [
        user("N1_"),
        assistant("", tool_calls=[WEATHER, CLOCK]),
        result("weather", "N2_"),
        result("clock", "N3_", "call00002"),
        assistant("Y1_"),
        user("N4_"),
        assistant("Y2_"),
    ],
}


@pytest.fixture(scope="module")
def reference(markup_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(markup_model)


def forms(messages):
    """Yields the messages in each of the types in which templates take content and arguments."""
    for as_parts, empty, arguments_as_text in [
        (False, "", False),
        (True, "", False),
        (False, "", True),
        (False, None, False),
        (False, None, True),
    ]:
        form = copy.deepcopy(messages)
        for message in form:
            if as_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            elif not message["content"]:
                message["content"] = empty
            if arguments_as_text:
                for each in message.get("tool_calls", []):
                    each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
        yield form


@cache
def rendered(reference, name, conversation):
    """The first form that the template writes in full, and its options. None if it cannot write this conversation."""
    messages = CONVERSATIONS[conversation]
    options = {"chat_template": TEMPLATES[name], "tools": TOOLS if "call" in conversation else None}
    for form in forms(messages):
        try:
            text = reference.apply_chat_template(form, tokenize=False, **options)
        except Exception:
            continue
        if all(word in text for word in re.findall(r"[YN]\d_", json.dumps(messages))):
            return form, options, text
    return None


@cache
def tagged_ends(reference, name, conversation):
    """By the template's generation tags: its text, and the place and token at which each trained stretch ends."""
    found = rendered(reference, name, conversation)
    if not found:
        return None, {}
    form, options, text = found
    encoded = reference.apply_chat_template(form, return_assistant_tokens_mask=True, **options)
    pieces = runs(reference.decode, encoded["input_ids"], encoded["assistant_masks"])
    ends = {}
    for end, (is_trained, piece) in zip(accumulate(len(piece) for _, piece in pieces), pieces, strict=True):
        kept = re.sub(r"(?<=<\|end\|>)\s*</s>$", "", piece.rstrip())  # Phi also trains an EOS after the last turn
        if is_trained and kept:
            ends[end - len(piece) + len(kept)] = reference.tokenize(kept)[-1]
    return text, ends


def tagged_relative(name):
    if "endgeneration" in TEMPLATES[name]:
        return name
    stems = [other.removesuffix("_training") for other in TEMPLATES if other.endswith("_training")]
    return max((stem for stem in stems if name.startswith(stem)), key=len) + "_training"


@cache
def encoder_with(name, model_folder):
    return Encoder(tokenizer_with(name, model_folder))


def row_of(values, row_format=RowFormat.DEMONSTRATIONS):
    return parse_row(values, "json", Source("train", "rows.jsonl"), row_format)


def trained_text(reference, tokens, mask):
    return "".join(piece for is_trained, piece in runs(reference.decode, tokens, mask) if is_trained)


def notes_dropped_reasoning(row):
    return any(note.text == DROPPED_NOTE for note in row.notes)


def test_trl_ships_templates():
    assert len(TEMPLATES) > 20


@each_template
def test_the_mask_covers_the_replies_and_nothing_else(name, markup_model, reference):
    encoder = encoder_with(name, markup_model)
    assert rendered(reference, name, "turns")
    for conversation, messages in CONVERSATIONS.items():
        row = row_of({"messages": messages, "tools": TOOLS if "call" in conversation else None})
        found = rendered(reference, name, conversation)
        try:
            tokens, mask = encoder.sample(row)
        except UserError as error:
            hides_tools = found and "call" in conversation and "What to look up" not in found[2]
            assert not found or hides_tools
            assert re.match(r"The chat template (failed|leaves out)", str(error))
            continue
        trained = trained_text(reference, tokens, mask)
        assert set(re.findall(r"[YN]\d_", trained)) == set(re.findall(r"Y\d_", json.dumps(messages))), conversation
        changes = [note.text for note in row.notes if note.new_in_v2]
        if found and not changes:
            check_against_reference(reference, name, conversation, *found, tokens, mask)
        elif found:  # it writes the messages, and so is helped only with what is around them
            assert all(re.search("is ended with|is closed as|tools are listed|given to", one) for one in changes)


def reference_text(reference, name, messages, word):
    """The first rendering of any form of the messages that has the word, or else nothing."""
    for form in forms(messages):
        try:
            text = reference.apply_chat_template(form, chat_template=TEMPLATES[name], tokenize=False)
        except Exception:
            continue
        if word in text:
            return text
    return ""


def reads_key(reference, name, key):
    """Some templates write reasoning only beside a tool call."""
    replies = [assistant("Y1_", **{key: "Y3_"}), assistant("", tool_calls=[WEATHER], **{key: "Y3_"})]
    return any(reference_text(reference, name, [user("N1_"), reply], "Y3_") for reply in replies)


def drops_earlier_reasoning(reference, name, conversation):
    text = reference_text(reference, name, CONVERSATIONS[conversation], "Y2_")
    assert text
    return "R1_" not in text


@each_template
def test_reasoning_is_trained_under_each_key_and_dropped_only_where_the_template_drops_it(
    name, markup_model, reference
):
    own_keys = [key for key in REASONING_KEYS if reads_key(reference, name, key)]
    # A template that reads no key has only its treatment of `<think>` in the text to go by.
    drops = {
        "inline": any(drops_earlier_reasoning(reference, name, one) for one in ["inline", *own_keys[:1]]),
        "key": drops_earlier_reasoning(reference, name, own_keys[0] if own_keys else "inline"),
    }
    spellings = {key: CONVERSATIONS[key] for key in (*REASONING_KEYS, "inline")}
    spellings["all keys"] = with_reasoning(*REASONING_KEYS)
    samples = {}
    for spelling, messages in spellings.items():
        row = row_of({"messages": messages})
        samples[spelling] = encoder_with(name, markup_model).sample(row)
        trained = trained_text(reference, *samples[spelling])
        assert trained.count("Y3_") == 1, spelling
        is_dropped = "R1_" not in trained
        assert notes_dropped_reasoning(row) == is_dropped, spelling
        assert not is_dropped or drops["inline" if spelling == "inline" else "key"], spelling
    for spelling in (*REASONING_KEYS, "all keys"):
        assert samples[spelling] == samples[own_keys[0] if own_keys else "reasoning_content"], spelling


def header(reference, messages, options):
    """What the generation prompt adds after a question."""
    without, prompted = (
        reference.apply_chat_template(messages[:1], tokenize=False, add_generation_prompt=flag, **options)
        for flag in (False, True)
    )
    return prompted.removeprefix(without)


def check_against_reference(reference, name, conversation, messages, options, text, tokens, mask):
    assert tokens == reference.apply_chat_template(messages, **options)["input_ids"], conversation
    pieces = runs(reference.decode, tokens, mask)
    for is_trained, piece in pieces:
        assert not re.search(r"N\d_" if is_trained else r"[YR]\d_", piece), (conversation, piece)
    bounds = list(accumulate(len(piece) for _, piece in pieces))
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    tagged_text, ends = tagged_ends(reference, tagged_relative(name), conversation)
    for turn, start, end in zip(turns, bounds[::2], bounds[1::2], strict=False):
        prompt = reference.apply_chat_template(messages[:turn], tokenize=False, add_generation_prompt=True, **options)
        word = re.findall(r"N\d_", json.dumps(messages[:turn]))[-1]
        asked = prompt.rpartition(word)[2]
        given = text[:start].rpartition(word)[2]
        reply = text[start:end]
        # Untrained is what sampling would be given, as far as this turn has it, and the header in any case.
        if not asked.startswith(given):
            assert given == asked + header(reference, messages, options), (conversation, asked, given)
        if asked.startswith(given) and asked != given:
            assert reference.tokenize(asked[len(given) :])[0] != reference.tokenize(reply)[0], (conversation, reply)
        if text == tagged_text:
            assert end in ends, (conversation, reply)
        elif ends and end < len(text):
            assert reference.tokenize(reply)[-1] in ends.values(), (conversation, reply)
    assert len(bounds) // 2 == len(turns), conversation


def random_row(rng):
    """A row with plain words, and for each of its fields a function that puts another word there."""
    row = {"messages": []}
    fields = {}

    def add(place, key, label):
        place[key] = rng.choice(["4", "yes", "the user"])  # any of these may be in the result by chance
        fields[f"{label} {len(fields)}"] = lambda word: place.update({key: word})

    def say(role, has_text=True, is_last_exchange=False):
        message = {"role": role, "content": ""}
        row["messages"].append(message)
        if has_text:
            add(message, "content", role)
        if role == "assistant" and rng.random() < 0.5:
            add(message, rng.choice(REASONING_KEYS), "reasoning" if is_last_exchange else "earlier reasoning")
        return message

    for role in rng.choice([[], ["system"], ["developer"], ["system", "developer"]]):
        say(role)["content"] += f" {role}"  # Cohere's template takes two that are equal for one
    has_tools = rng.random() < 0.5
    if has_tools:
        row["tools"] = [tool("weather", "city"), tool("clock", "city")]
        add(row["tools"][1]["function"], "name", "tool")
    for exchanges_left in range(rng.randint(0, 1), -1, -1):
        if len(row["messages"]) > 2 and rng.random() < 0.3:
            say("system")
        say("user")
        if has_tools and rng.random() < 0.8:
            calls = [call("weather", {}, f"call0000{index}") for index in range(rng.randint(1, 2))]
            say("assistant", rng.random() < 0.4, not exchanges_left)["tool_calls"] = calls
            for each in calls:
                add(each["function"]["arguments"], "city", "argument")
                say("tool").update(name="weather", tool_call_id=each["id"])
        say("assistant", True, not exchanges_left)
    return row, fields


@each_template
def test_a_word_planted_in_any_field_reaches_the_tokens_or_is_noted_or_the_row_is_refused(name, markup_model):
    encoder = encoder_with(name, markup_model)
    rng = random.Random(name)
    for _ in range(8):
        values, fields = random_row(rng)
        for field, plant in fields.items():
            plant("planted")
            for row_format in (RowFormat.DEMONSTRATIONS, RowFormat.PROMPTS):
                check_planted_word(encoder, copy.deepcopy(values), field, row_format)
            plant(f"4 {field}" if field.startswith(("system", "developer")) else "4")


def check_planted_word(encoder, values, field, row_format):
    is_prompt = row_format == RowFormat.PROMPTS
    if is_prompt:
        values["messages"].pop()
        if "planted" not in json.dumps(values):
            return
    row = row_of(values, row_format)
    try:
        tokens = encoder.prompt(row) if is_prompt else encoder.sample(row)[0]
    except UserError as error:
        assert "tools" in values, (field, values)  # only tools and calls can lack an equivalent
        assert "chat template" in str(error), (field, values)
        return
    # In a prompt, all reasoning is an earlier turn's.
    is_earlier_reasoning = field.startswith("earlier reasoning") or (is_prompt and field.startswith("reasoning"))
    if not (is_earlier_reasoning and notes_dropped_reasoning(row)):
        assert "planted" in encoder.backend.decode(tokens, False), (row_format, field, values)
