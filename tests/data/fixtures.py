"""A tiny tokenizer, a template with tools and reasoning, and short ways to write rows and read them back."""

import json
from itertools import groupby
from types import SimpleNamespace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.models.score_head import ScoreHead

NEW_HEAD = ScoreHead("LlamaForSequenceClassification", is_stored=False, pad_token_id=None)
ONE_ROW = {"question": "Half of 18?", "answer": "9"}
# Like Qwen3's, it drops the reasoning of turns before the last question. Unlike it, it writes BOS.
TAGGED_TEMPLATE = """\
{{- bos_token }}
{%- if tools %}{{ '<|im_start|>tools\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- set last = namespace(question=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\n' }}
  {%- if m.role == 'assistant' %}{% generation %}
    {%- if m.reasoning_content and loop.index0 > last.question %}<think>{{ m.reasoning_content }}</think>{% endif %}
    {{- m.content | trim }}
    {%- for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}
    {{- '<|im_end|>' }}{% endgeneration %}
  {%- else %}{{ m.content | trim + '<|im_end|>' }}{% endif %}
  {{- '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' + opening | default('') }}{% endif %}"""
TEMPLATE = TAGGED_TEMPLATE.replace("{% generation %}", "").replace("{% endgeneration %}", "")
TEXT = "What is the weather in Paris today? It is warm and the sky is clear.\n\nuser assistant system: 1 + 2 = 3"


def save_model(folder, template=TEMPLATE, text=TEXT, tokens=("<|im_start|>", "<|im_end|>"), stop_ids=None):
    """The tokenizer adds BOS (0) by itself, has EOS 1, and merges what is common in `text`."""
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", *tokens],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([text], trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A $B:1", special_tokens=[("<s>", 0)]
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
    return tokenizer


def settings_for(path, algorithm="sft", tokenizer=None, data=None, top=None, **train):
    paths = path and str(path)
    if isinstance(path, list):
        paths = [str(each) for each in path]
    top = {"policy": {"tokenizer": tokenizer or {}}} | (top or {})
    return Settings(algorithm=algorithm, data={"train": {"data_path": paths, **train}, **(data or {})}, **top)


def plan_for(path, model, max_length=4096, vocab_size=5000, **options):
    """The parts of a Plan that the data depends on."""
    settings = settings_for(path, **options)
    shape = SimpleNamespace(vocab_size=vocab_size, score_head=NEW_HEAD if settings.has_score_head else None)
    return SimpleNamespace(settings=settings, model_name=str(model), max_length=max_length, model=shape)


def write_jsonl(file, rows):
    file.parent.mkdir(exist_ok=True, parents=True)
    file.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return file


def numbered(count, name="q"):
    return [{"question": f"{name}{index}", "answer": str(index)} for index in range(count)]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, arguments, identity="call00001"):
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(name, content, identity="call00001"):
    return {"role": "tool", "name": name, "tool_call_id": identity, "content": content}


def tool(name, parameter):
    properties = {parameter: {"type": "string", "description": "What to look up"}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": "Looks it up", "parameters": parameters}}


def preview(rows):
    """What `preview.jsonl` holds."""
    return [(sample.tokens.tolist(), sample.mask.tolist()) for sample in map(rows.sample, range(len(rows)))]


def text_of(prepared, index=0):
    return prepared.tokenizer.decode([prepared.train.sample(index).tokens], False)[0]


def prompt_of(prepared, index=0):
    return prepared.tokenizer.decode([prepared.train.prompt(index).tokens], False)[0]


def prompts(rows):
    return [rows.prompt(index).content for index in range(len(rows))]


def notes_of(prepared):
    return "\n".join(prepared.reports["train"][0].lines(are_warnings=False))


def runs(decode, tokens, mask):
    """The text as (is trained, piece), piece by piece."""
    pairs = groupby(zip(mask, tokens, strict=True), key=lambda pair: bool(pair[0]))
    return [(trained, decode([int(token) for _, token in run])) for trained, run in pairs]


def trained(prepared, index=0):
    sample = prepared.train.sample(index)
    pieces = runs(lambda ids: prepared.tokenizer.decode([ids], False)[0], sample.tokens, sample.mask)
    return [piece for is_trained, piece in pieces if is_trained]
