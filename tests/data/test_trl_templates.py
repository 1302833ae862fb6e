"""Masks under every chat template that the installed `trl` ships.

The check shares nothing with the product. Ids and prompts come from `apply_chat_template`, each message has words of
its own, and the ends of turns come from the `{% generation %}` tags in TRL's training variants.
"""

import copy
import json
import random
import re
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest

from nemo_rl_lite.data.cache.store import Cache
from nemo_rl_lite.data.formats.detect import parse_row
from nemo_rl_lite.data.row import Row
from nemo_rl_lite.data.sources import Source
from nemo_rl_lite.data.tokenization.completions import CompletionReader
from nemo_rl_lite.data.tokenization.encoder import Encoder
from nemo_rl_lite.data.tokenization.tokenizer import load_tokenizer
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.replies import Reply, parse
from tests.data.fixtures import assistant, call, runs, save_model, settings_for, tool, user

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {file.stem: file.read_text(encoding="utf-8") for file in sorted(FOLDER.glob("*.jinja"))}
MARKUP = r"""<[|\uff5c][^<>\s{}'"+]+>|<[^<>\s{}'"]+\|>|</?(?:think|assistant|user|\w+_of_\w+)>|\[/?[A-Z_]{4,}\]"""
TOOLS = [tool("weather", "city"), tool("clock", "city")]


def thinking(content, reasoning, **more):
    return assistant(content, reasoning_content=reasoning, reasoning=reasoning, thinking=reasoning, **more)


def result(name, content, identity="call00001"):
    return {"role": "tool", "name": name, "tool_call_id": identity, "content": content}


# Words with Y are the assistant's and words with N are not. Those with R are earlier reasoning, which may be dropped.
WEATHER, CLOCK = call("weather", {"city": "Y7_"}), call("clock", {"city": "Y8_"}, "call00002")
CONVERSATIONS = {
    "turns": [user("N1_ and N2_"), assistant("Y1_ and Y2_"), user("N3_"), assistant("Y3_")],
    "system": [{"role": "system", "content": "N0_"}, user("N1_ N2_"), assistant("Y1_"), user("N3_"), assistant("Y2_")],
    "reasoning": [user("N1_"), thinking("Y1_", "R1_"), user("N2_ N3_"), thinking("Y2_", "Y3_")],
    "inline": [
        user("N1_"),
        assistant("<think>\nR1_\n</think>\n\nY1_"),
        user("N2_"),
        assistant("<think>Y3_</think>Y2_"),
    ],
    "call": [
        *(user("N1_"), assistant("", tool_calls=[WEATHER]), result("weather", "N2_ N3_"), assistant("Y1_")),
        *(user("N4_ N5_"), assistant("", tool_calls=[CLOCK])),
    ],
    "two calls": [
        *(user("N1_"), assistant("", tool_calls=[WEATHER, CLOCK])),
        *(
            result("weather", "N2_"),
            result("clock", "N3_", "call00002"),
            assistant("Y1_"),
            user("N4_"),
            assistant("Y2_"),
        ),
    ],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Single bytes, and a token for each piece of markup in any of the templates."""
    folder = tmp_path_factory.mktemp("markup")
    markup = sorted({token for text in TEMPLATES.values() for token in re.findall(MARKUP, text)})
    return folder, save_model(folder, text="", tokens=markup)


def forms(messages):
    """The types in which templates take content and arguments."""
    for parts, empty, as_text in [
        (False, "", False),
        (True, "", False),
        (False, "", True),
        (False, None, False),
        (False, None, True),
    ]:
        form = json.loads(json.dumps(messages))
        for message in form:
            message["content"] = (
                [{"type": "text", "text": message["content"]}] if parts else message["content"] or empty
            )
            for each in message.get("tool_calls", []) if as_text else []:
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
    if not (found := rendered(reference, name, conversation)):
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


def tokenizer_with(name, model, tools=()):
    settings = settings_for("rows.jsonl", tokenizer={"chat_template": str(FOLDER / f"{name}.jinja")})
    return load_tokenizer(settings.policy.tokenizer, str(model[0]), Cache(settings.data), tools)


def test_trl_ships_templates():
    assert len(TEMPLATES) > 20


@pytest.mark.parametrize("name", TEMPLATES)
def test_masks(name, model):
    _, reference = model
    encoder = Encoder(tokenizer_with(name, model))
    assert rendered(reference, name, "turns")
    for conversation, messages in CONVERSATIONS.items():
        values = {"messages": messages, "tools": TOOLS if "call" in conversation else None}
        row = parse_row(values, "json", Source("train", "rows.jsonl"), "sft")
        found = rendered(reference, name, conversation)
        try:
            tokens, mask = encoder.sample(row)
        except UserError as error:
            hides_tools = found and "call" in conversation and "What to look up" not in found[2]
            assert (not found or hides_tools) and re.match(r"The chat template (failed|leaves out)", str(error))
            continue
        pieces = runs(reference.decode, tokens, mask)
        trained = "".join(piece for is_trained, piece in pieces if is_trained)
        assert set(re.findall(r"[YN]\d_", trained)) == set(re.findall(r"Y\d_", json.dumps(messages))), conversation
        changes = [note.text for note in row.notes if note.new_in_v2]
        if found and not changes:
            check(reference, name, conversation, *found, tokens, mask)
        elif found:  # it writes the messages, and so is helped only with what is around them
            assert all(re.search("is ended with|is closed as|tools are listed|given to", one) for one in changes)


def header(reference, messages, options):
    """What the generation prompt adds after a question."""
    without, prompted = (
        reference.apply_chat_template(messages[:1], tokenize=False, add_generation_prompt=flag, **options)
        for flag in (False, True)
    )
    return prompted.removeprefix(without)


def check(reference, name, conversation, messages, options, text, tokens, mask):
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
        asked, given, reply = prompt.rpartition(word)[2], text[:start].rpartition(word)[2], text[start:end]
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
    row, fields = {"messages": []}, {}

    def add(place, key, label):
        place[key] = rng.choice(["4", "yes", "the user"])  # any of these may be in the result by chance
        fields[f"{label} {len(fields)}"] = lambda word: place.update({key: word})

    def say(role, has_text=True, is_last_exchange=False):
        row["messages"].append(message := {"role": role, "content": ""})
        if has_text:
            add(message, "content", role)
        if role == "assistant" and is_last_exchange and rng.random() < 0.5:
            add(message, rng.choice(["reasoning_content", "reasoning", "thinking", "thought"]), "reasoning")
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


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_word_planted_in_any_field_reaches_the_tokens_or_the_row_is_refused(name, model):
    encoder, rng = Encoder(tokenizer_with(name, model)), random.Random(name)
    for _ in range(8):
        row, fields = random_row(rng)
        for field, plant in fields.items():
            plant("planted")
            for algorithm in ("sft", "grpo"):
                given = copy.deepcopy(row)
                if algorithm == "grpo":
                    given["messages"].pop()
                    if "planted" not in json.dumps(given) or field.startswith("reasoning"):
                        continue  # in a prompt, all reasoning is an earlier turn's
                recognised = parse_row(given, "json", Source("train", "rows.jsonl"), algorithm)
                try:
                    tokens = encoder.sample(recognised)[0] if algorithm == "sft" else encoder.prompt(recognised)
                except UserError as error:
                    # Only tools and calls can lack an equivalent.
                    assert "tools" in row and "chat template" in str(error), (field, row)
                else:
                    assert "planted" in encoder.backend.decode(tokens, False), (algorithm, field, row)
            plant(f"4 {field}" if field.startswith(("system", "developer")) else "4")


@pytest.mark.parametrize(
    "name",
    [
        *("gptoss", "deepseekv3", "deepseekv3_v3", "deepseekv3_v5", "deepseek_r1_distill", "deepseekv4_1_flash"),
        *("qwen3_coder", "qwen3", "qwen2_5", "llama3_1", "glm4moe", "glm5", "mistral_large_4", "gemma4", "muse_spark"),
        *("lfm2_2_5", "olmo3_instruct", "nemotron_3_nano"),
    ],
)
def test_a_rollout_reads_the_call_that_sft_teaches_and_goes_on_as_the_template_does(name, model):
    """All of the markup is special here, so that a decoder that skips it would lose the call."""
    schema = tool("weather", "city")
    schema["function"]["parameters"]["properties"]["days"] = {"type": "integer", "description": "How many"}
    tokenizer = tokenizer_with(name, model, [schema])
    reader, encoder, arguments = CompletionReader(tokenizer), Encoder(tokenizer), {"city": "007", "days": 3}
    reader.check_tools()
    prompt = encoder.prompt(Row("Warm?"))
    assert "What to look up" in tokenizer.decode([prompt], False)[0]
    turn = assistant("", reasoning_content="Ask it.", tool_calls=[call("weather", arguments)])
    tokens, mask = encoder.sample(Row("Warm?", [turn]))
    sampled = [token for token, is_trained in zip(tokens, mask, strict=True) if is_trained]
    assert [token in tokenizer.stop_token_ids for token in sampled] == [False] * (len(sampled) - 1) + [True]
    [text] = reader.texts([sampled], [np.array(prompt)])
    assert parse(text, [schema]) == Reply("Ask it.", "", [{"name": "weather", "arguments": arguments}])

    following, with_markers = reader.after_calls([("weather", "Mild </s>")])
    assert "Mild </s>" in tokenizer.decode([following], False)[0]
    assert with_markers == 1 and tokenizer.eos_token_id not in following
