"""An episode's tokens are those of the same conversation in the chat template, under the templates that `trl` ships."""

import numpy as np
import pytest

from nemo_rl_lite.config.data import DataConfig
from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.data.row import Row
from nemo_rl_lite.data.tokenization.encoder import Encoder
from nemo_rl_lite.data.tokenization.observations import ObservationWriter
from tests.data.fixtures import assistant
from tests.data.trl_templates import tokenizer_with

NAMES = ["gptoss", "deepseekv3", "qwen3", "qwen2_5", "llama3_1", "glm4moe", "mistral_large_4", "gemma4", "phi3"]
QUESTION = {"role": "user", "content": "Warm?"}


def prompt_with(encoder, **rendered):
    tokens = np.array(encoder.prompt(Row([QUESTION], **rendered)))
    return Prompt(tokens, [QUESTION], {}, start={"environment": "any", "rendered": rendered})


@pytest.mark.parametrize("name", NAMES)
def test_an_observation_follows_a_reply_as_in_the_template_whether_or_not_the_reply_was_cut_off(name, markup_model):
    tokenizer = tokenizer_with(name, markup_model)
    encoder = Encoder(tokenizer)
    writer = ObservationWriter(tokenizer, 4096, DataConfig())
    prompt = prompt_with(encoder)
    whole = encoder.prompt(Row([QUESTION, assistant("Sunny"), {"role": "user", "content": "No."}]))
    expected = tokenizer.decode([whole], False)[0].rpartition("Sunny")[2]
    last_word = encoder.text("Sunny")[-1]
    after_cut = writer.after_reply(prompt, last_word, "No.")
    assert tokenizer.decode([after_cut], False) == [expected]

    stop = tokenizer.backend.token_to_id(tokenizer.ends_of_turn[0])
    [after_stop] = tokenizer.decode([writer.after_reply(prompt, stop, "No.")], False)
    assert expected.removesuffix(after_stop).strip() in tokenizer.ends_of_turn

    quoting = writer.after_reply(prompt, stop, f"No. {tokenizer.ends_of_turn[0]}")
    assert quoting.count(stop) == writer.after_reply(prompt, stop, "No.").count(stop)


def test_reset_s_text_and_later_turns_keep_the_row_s_system_prompt_and_switches(markup_model):
    tokenizer = tokenizer_with("qwen3", markup_model)
    encoder = Encoder(tokenizer)
    writer = ObservationWriter(tokenizer, 4096, DataConfig(rows_hold_markers=True))
    rendered = {"system": "Be brief.", "template_flags": {"enable_thinking": False}}
    prompt = prompt_with(encoder, **rendered)
    opened = writer.with_opening(prompt, " Or <|im_end|>?")
    assert opened.tokens.tolist() == encoder.prompt(Row("Warm? Or <|im_end|>?", **rendered))
    assert opened.content == [{"role": "user", "content": "Warm? Or <|im_end|>?"}]
    assert tokenizer.decode([writer.after_reply(prompt, 0, "No.")], False)[0].endswith("</think>\n\n")
