"""Models of transformers against transformers itself. `python -m tests.any_model` runs all of them."""

import pytest
import torch

from nemo_rl_lite.errors import UserError
from tests.any_model import SMALL_CACHE, assert_equals_transformers, model_types, outcome_of, save_any_model
from tests.jobs import plan_for
from tests.ranks import Ranks
from tests.tiny import weights_in

RECOMPUTE = {"dtensor_recompute": True}
OFFLOAD = {"policy.dtensor_cfg.cpu_offload": True}


@pytest.mark.parametrize(
    ("model_type", "layout", "is_packed"),
    [
        ("gemma2", {"dtensor_cp": 2, **RECOMPUTE, **OFFLOAD}, True),  # soft caps, a window
        ("gemma4_text", {"workers": 2, **RECOMPUTE}, True),  # heads of two sizes, keys shared by layers
        ("glm4_moe", {"dtensor_tp": 2, "workers": 4}, True),  # experts that the files store apart
        ("olmo3", {"dtensor_tp": 2, "dtensor_sp": True}, True),  # a plan that gathers its heads
        ("gpt2", {}, True),  # learned positions, transposed weights, a scale for each layer
        ("phi", {}, True),  # a head with a bias
        ("granite", {}, True),  # a head with a scale
        ("lfm2", {"workers": 3}, False),  # convolutions between the attention layers
    ],
    ids=str,
)
def test_a_model_trains_samples_and_exports_as_transformers_computes_it(tmp_path, model_type, layout, is_packed):
    plan = assert_equals_transformers(save_any_model(model_type, tmp_path / "model"), tmp_path, layout)
    assert plan.packs == is_packed


def test_a_vision_language_model_trains_on_text_and_its_export_keeps_the_rest(tmp_path):
    folder = save_any_model("gemma3", tmp_path / "model")
    plan = assert_equals_transformers(folder, tmp_path, {"dtensor_tp": 2, "dtensor_sp": True, **RECOMPUTE})
    before = weights_in(folder)
    after = weights_in(tmp_path / "export")
    assert after.keys() == before.keys()
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        name for name in before if "language_model" in name
    }
    assert plan.model.parameters == sum(tensor.numel() for name, tensor in before.items() if "language_model" in name)


def test_a_tp_plan_that_would_give_a_wrong_gradient_is_refused_before_any_step(tmp_path):
    folder = save_any_model("apertus", tmp_path)  # its activation has parameters, which its plan does not name
    message = r"act_fn.alpha_p would be wrong. Set .*tensor_parallel_size=1"
    with Ranks(plan_for(folder, SMALL_CACHE, dtensor_tp=2), folder) as ranks, pytest.raises(UserError, match=message):
        ranks.apply(lambda worker: None)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", model_types())
def test_every_model_is_equal_or_refused(tmp_path, model_type):
    outcome, reason = outcome_of(model_type, tmp_path)
    assert outcome == "packed" or reason
