"""The packed, chunked recurrence against its definition."""

import os
import sys
from importlib.util import find_spec

import pytest

from nemo_rl_lite.models.architecture import Recurrent
from tests.jobs import ROOT, finished
from tests.worker.recurrence_oracle import assert_recurrence_is_as_defined, random_case


@pytest.mark.parametrize("kind", ["mamba", "delta"])
@pytest.mark.parametrize("seed", range(8))
def test_no_state_leaks_between_rows_or_moves_with_padding_and_completions_continue_their_prompt(kind, seed):
    shape = Recurrent((0,), kind, heads=4, key_heads=2, key_size=5, value_size=3, conv_width=2 + seed % 3)
    assert_recurrence_is_as_defined(shape, random_case(shape, seed))


@pytest.mark.exhaustive
@pytest.mark.skipif(not find_spec("fla"), reason="The extra `hybrid` is not installed.")
@pytest.mark.parametrize("kind", ["mamba", "delta"])
@pytest.mark.parametrize("decay", ["head", "channel"])
def test_flash_linear_attention_computes_the_same_in_tritons_interpreter(kind, decay):
    command = [sys.executable, "-m", "tests.worker.kernels.interpret_fla", kind, decay]
    finished(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"})
