"""Tool calls in completions, under the chat templates that `trl` ships."""

import numpy as np
import pytest

from nemo_rl_lite.config.data import DataConfig
from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.data.row import Row
from nemo_rl_lite.data.tokenization.completions import CompletionReader
from nemo_rl_lite.data.tokenization.encoder import Encoder
from nemo_rl_lite.data.tokenization.observations import ObservationWriter
from nemo_rl_lite.replies import Reply, parse
from tests.data.fixtures import assistant, call, tool
from tests.data.trl_templates import tokenizer_with


@pytest.mark.parametrize(
    "name",
    [
        *("gptoss", "deepseekv3", "deepseekv3_v3", "deepseekv3_v5", "deepseek_r1_distill", "deepseekv4_1_flash"),
        *("qwen3_coder", "qwen3", "qwen2_5", "llama3_1", "glm4moe", "glm5", "mistral_large_4", "gemma4", "muse_spark"),
        *("lfm2_2_5", "olmo3_instruct", "nemotron_3_nano"),
    ],
)
def test_a_rollout_reads_the_call_that_sft_teaches_and_goes_on_as_the_template_does(name, markup_model):
    """All of the markup is special here, so that a decoder that skips it would lose the call."""
    schema = tool("weather", "city")
    schema["function"]["parameters"]["properties"]["days"] = {"type": "integer", "description": "How many"}
    tokenizer = tokenizer_with(name, markup_model, [schema])
    reader = CompletionReader(tokenizer)
    encoder = Encoder(tokenizer)
    arguments = {"city": "007", "days": 3}
    reader.check_tools()
    prompt = encoder.prompt(Row("Warm?"))
    assert "What to look up" in tokenizer.decode([prompt], False)[0]
    turn = assistant("", reasoning_content="Ask it.", tool_calls=[call("weather", arguments)])
    tokens, mask = encoder.sample(Row("Warm?", [turn]))
    sampled = [token for token, is_trained in zip(tokens, mask, strict=True) if is_trained]
    assert [token in tokenizer.stop_token_ids for token in sampled] == [False] * (len(sampled) - 1) + [True]
    [text] = reader.texts([sampled], [np.array(prompt)])
    assert parse(text, [schema]) == Reply("Ask it.", "", [{"name": "weather", "arguments": arguments}])

    writer = ObservationWriter(tokenizer, max_length=4096, data=DataConfig())
    following = writer.after_calls(Prompt(np.array(prompt), "Warm?", {}), [("weather", "Mild </s>")])
    assert "Mild </s>" in tokenizer.decode([following], False)[0]
    assert writer.quotes_a_token("Mild </s>")
    assert tokenizer.eos_token_id not in following
