"""A family is added with one file, and one line in `families.MODULES`."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import nemo_rl_lite
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models import families
from tests.jobs import GRPO, LAYOUTS, SFT, Job, plan_for
from tests.ranks import policy_for
from tests.tiny import random_samples, save_tiny_model, weights_in
from tests.worker.probes import NLL, UNCLIPPED, assert_hf_gives, assert_same_gradients, gradients, hf_gradients, hf_step

TOY_FAMILY = """
from dataclasses import replace

from nemo_rl_lite.models.family import Family


def flatten_config(config):
    return {**config, "intermediate_size": config["toy_width"]}


def parse_config(config, model):
    return replace(model, norm_epsilon=config["toy_epsilon"])


FAMILY = Family(
    model_type="toy",
    transformers_type="llama",
    defaults={"toy_epsilon": 0.01},
    flatten_config=flatten_config,
    parse_config=parse_config,
)
"""
FAMILY_WITH_BIASES = """
from dataclasses import replace

from nemo_rl_lite.models.family import Family

FAMILY = Family(
    model_type="toy",
    transformers_type="llama",
    supported_values={"attention_bias": True, "mlp_bias": True},
    parse_config=lambda config, model: replace(model, qkv_bias=True, other_biases=True),
)
"""


@pytest.fixture
def register_toy(tmp_path, monkeypatch):
    def register(source=TOY_FAMILY):
        (tmp_path / "toy.py").write_text(source)
        monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
        monkeypatch.setattr(families, "MODULES", (*families.MODULES, "toy"))

    yield register
    sys.modules.pop(f"{families.__name__}.toy", None)


def test_a_new_family_trains_and_exports_like_the_llama_that_it_renames(register_toy, rows, tmp_path):
    llama = save_tiny_model("llama", tmp_path / "llama", rms_norm_eps=0.01)
    toy = save_tiny_model("llama", tmp_path / "toy_model")
    config = json.loads((toy / "config.json").read_text())
    del config["rms_norm_eps"]
    config["toy_width"] = config.pop("intermediate_size")
    (toy / "config.json").write_text(json.dumps(config | {"model_type": "toy", "architectures": ["ToyForCausalLM"]}))
    with pytest.raises(UserError, match="'toy' is not supported"):
        plan_for(toy)

    register_toy()
    one_step = SFT | {"sft.max_num_steps": 1}
    toy_job = Job(toy, rows, tmp_path / "toy_run").run(one_step)
    llama_job = Job(llama, rows, tmp_path / "llama_run").run(one_step)

    export = toy_job.folder / "hf"
    assert toy_job.results() == llama_job.results()
    torch.testing.assert_close(weights_in(export), weights_in(llama_job.folder / "hf"))
    assert not np.allclose(weights_in(export)["lm_head.weight"], weights_in(toy)["lm_head.weight"])
    assert plan_for(export).model.family == "toy"


@pytest.mark.parametrize("layout", ["one", "tp+sp"])
def test_a_dense_family_with_every_bias_trains_and_samples_as_hugging_face_does(register_toy, rows, tmp_path, layout):
    folder = save_tiny_model("llama", tmp_path / "model", attention_bias=True, mlp_bias=True)
    samples = random_samples()
    expected, _ = hf_step(folder, samples)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "toy"}))
    register_toy(FAMILY_WITH_BIASES)

    with policy_for(plan_for(folder, LAYOUTS[layout], UNCLIPPED, budget=96, length=96)) as policy:
        assert_hf_gives(expected, samples, policy.logprobs(samples))
        policy.train_step(samples, NLL, 1e-2)
        assert_same_gradients(gradients(policy), hf_gradients(expected))
    job = Job(folder, rows, tmp_path / "run").run(GRPO, LAYOUTS[layout])
    assert max(line["train/logprob_error"] for line in job.lines()) < 1e-4


def test_a_type_that_transformers_lacks_is_told_to_name_one_that_it_has(model):
    with pytest.raises(UserError, match=r"no model type 'toy'.*set `transformers_type`"):
        families.transformers_config(model / "config.json", "toy")


def test_every_file_in_families_is_registered():
    files = Path(families.__file__).parent.glob("[!_]*.py")
    assert {file.stem for file in files} == set(families.MODULES)


def test_no_code_compares_a_familys_name():
    comparison = re.compile(r"""(family|model_type)["\]]* (==|!=|in|not in) \(?["']""")
    sources = Path(nemo_rl_lite.__file__).parent.rglob("*.py")
    assert [file for file in sources if comparison.search(file.read_text())] == []
