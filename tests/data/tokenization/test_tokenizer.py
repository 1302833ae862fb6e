"""Loading and exporting a tokenizer, and whether text survives it."""

import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, trainers

from nemo_rl_lite.errors import UserError
from tests.data.fixtures import (
    TEMPLATE,
    save_model,
    text_of,
    trained,
)

ROW = {"question": "Name a big animal.", "answer": "An elephant is big.\nSo is a whale."}


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    save_model(tmp_path / "model", text=" ".join(ROW.values()))
    return tmp_path / "model"


def test_stop_tokens_come_from_tokenizer_model_and_template(load_rows, tmp_path):
    save_model(tmp_path / "model", stop_ids=[1, 9])
    (tmp_path / "model" / "config.json").write_text('{"model_type": "llama", "eos_token_id": 11}')
    tokenizer = load_rows([{"text": "a"}], model=tmp_path / "model").tokenizer
    assert tokenizer.stop_token_ids == {1, 9, 11, tokenizer.backend.token_to_id("<|im_end|>")}


def test_a_variable_that_the_template_does_not_read_is_refused(load_rows):
    with pytest.raises(UserError, match="'enable_thinking', which no chat template here reads"):
        load_rows([{"text": "a"}], tokenizer={"chat_template_kwargs": {"enable_thinking": False}})


def test_the_saved_tokenizer_has_the_template_in_use(load_rows, tmp_path, reference):
    from transformers import AutoTokenizer

    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    for setting, expected in [(None, reference.chat_template), (template, template), ("none", None)]:
        tokenizer = load_rows([{"text": "a"}], tokenizer={"chat_template": setting}).tokenizer
        tokenizer.save(tmp_path / "hf")
        saved = AutoTokenizer.from_pretrained(tmp_path / "hf")
        assert saved.chat_template == expected
        assert saved.encode("the weather") == reference.encode("the weather")
        assert tokenizer.vocab_size == len(saved)


def test_a_model_without_a_tokenizer_is_refused(load_rows, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(UserError, match=r"policy\.tokenizer\.name"):
        load_rows([{"text": "a"}], model=tmp_path / "model")


@pytest.mark.parametrize("rebuild", [False, True])
def test_the_tokenizer_file_decides_whatever_class_the_config_names(load_rows, folder, rebuild):
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    prepared = load_rows([ROW], model=folder, tokenizer={"rebuild": rebuild})
    shipped = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert trained(prepared) == [f"{ROW['answer']}<|im_end|>"]
    assert prepared.train.sample(0).tokens.tolist() == shipped.encode(text_of(prepared), add_special_tokens=False).ids
    assert prepared.tokenizer.vocab_size == shipped.get_vocab_size()


@pytest.mark.parametrize(
    ("normalizer", "text", "loss"),
    [("Lowercase", "Big", "'big'"), ("NFKC", "x²", "'ax?2a'"), ("NFC", "cafe\u0301", None)],
)
def test_a_row_whose_text_the_tokenizer_changes_is_refused(load_rows, folder, normalizer, text, loss):
    edit(folder / "tokenizer.json", normalizer={"type": normalizer})
    rows = [{"text": "fine"}, {"text": text}]
    if loss:
        with pytest.raises(UserError, match=f"line 2: The tokenizer does not give back.*{loss}"):
            load_rows(rows, model=folder)
    assert len(load_rows(rows, model=folder, data={"leave_out": ["lost_text"] if loss else []}).train) == 2


def test_a_sentencepiece_tokenizer_keeps_a_quoted_marker_as_text(load_rows, tmp_path):
    from transformers import PreTrainedTokenizerFast

    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    alphabet = list(map(chr, range(128)))
    backend.train_from_iterator(["a b"], trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet))
    saved = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)
    saved.save_pretrained(tmp_path / "model")
    prepared = load_rows([ROW | {"answer": "a</s>b"}], model=tmp_path / "model")
    assert trained(prepared) == ["a</s>b<|im_end|>"]
    assert 1 not in prepared.train.sample(0).tokens


def test_a_tokenizer_that_is_not_the_models_is_refused(load_rows, folder, tmp_path):
    save_model(tmp_path / "other", text="quite other words")
    with pytest.raises(UserError, match="is not the model's: token"):
        load_rows([ROW], model=folder, tokenizer={"name": str(tmp_path / "other")})
    save_model(tmp_path / "alike", text=" ".join(ROW.values()), template=TEMPLATE + "!")
    assert text_of(load_rows([ROW], model=folder, tokenizer={"name": str(tmp_path / "alike")})).endswith("!")


def test_the_export_has_the_files_as_they_came_but_for_a_template_that_was_given(load_rows, folder, tmp_path):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "additional_special_tokens": ["<s>"]}
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    load_rows([ROW], model=folder).tokenizer.save(tmp_path / "hf")
    assert {file.name: file.read_bytes() for file in (tmp_path / "hf").iterdir()} == {
        name: (folder / name).read_bytes() for name in ("tokenizer.json", "tokenizer_config.json")
    }
    load_rows([ROW], model=folder, tokenizer={"chat_template": TEMPLATE + "!"}).tokenizer.save(tmp_path / "hf")
    assert json.loads((tmp_path / "hf/tokenizer_config.json").read_text()) == config | {"chat_template": TEMPLATE + "!"}
