"""What programs and stored runs of a release rely on. Entries are only ever added."""

import inspect
import pkgutil
import tomllib

import pytest

from nemo_rl_lite import api
from nemo_rl_lite.driver import run_directory
from tests.jobs import ROOT

NAMES = {
    "api": "Completion Loss NegativeLogLikelihood Policy Request Sample Update open_policy sample_means sample_sums",
    "rewards": "math_reward exact_match_reward format_reward length_reward",
    "rewards.mathematics": "math_reward",
    "rewards.text": "exact_match_reward format_reward length_reward",
    "types": "Completion Distribution Loss Request Sample Stops Update",
    "errors": "Mistake RunError Saved SettingsError Stopped UserError WorkerError exit_status",
    "cli": "main",
}
PARAMETERS = {
    "api:Policy.encode": "self prompt reply group",
    "api:Policy.encode_prompt": "self prompt",
    "api:Policy.sample": "self requests stops continues",
    "api:Policy.logprobs": "self samples distribution reference",
    "api:Policy.train_step": "self samples loss learning_rate distribution denominator whole_groups",
    "api:Policy.save": "self folder",
    "api:Policy.load": "self folder",
    "api:Policy.export_hf": "self folder",
    "api:Sample": "tokens mask group prompt_length values",
    "api:Request": "group prompt max_new_tokens seed history",
    "api:Completion": "tokens logprobs stopped",
    "api:Update": "figures grad_norm optimizer_seconds peak_memory",
    "api:sample_sums": "per_token sample",
    "api:sample_means": "per_token sample",
    "types:Distribution": "vocab_size temperature top_k top_p",
    "types:Stops": "token_ids strings decoder",
    "errors:Mistake": "key value rule fix",
    "cli:main": "arguments",
}


@pytest.mark.parametrize("module", NAMES)
def test_every_released_name_imports(module):
    missing = set(NAMES[module].split()) - set(dir(pkgutil.resolve_name(f"nemo_rl_lite.{module}:")))
    assert not missing


@pytest.mark.parametrize("name", PARAMETERS)
def test_released_parameters_keep_their_names_and_order_and_new_ones_are_optional(name):
    released = PARAMETERS[name].split()
    parameters = list(inspect.signature(pkgutil.resolve_name(f"nemo_rl_lite.{name}")).parameters.values())
    assert [parameter.name for parameter in parameters[: len(released)]] == released
    assert all(parameter.default is not parameter.empty for parameter in parameters[len(released) :])


def test_an_update_gives_its_metrics_under_both_names():
    update = api.Update(figures={"loss": 2.0}, grad_norm=1.0, optimizer_seconds=0.0, peak_memory=0)
    assert update.figures == update.metrics == {"loss": 2.0}


def test_the_console_script_and_the_module_that_queued_slurm_jobs_start_stay_in_place():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts["nemo-rl-lite"] == "nemo_rl_lite.cli:main"
    assert '__name__ == "__main__"' in inspect.getsource(pkgutil.resolve_name("nemo_rl_lite.launch.job:"))


def test_the_keys_of_a_stored_identity_stay_as_they_were():
    stored = (ROOT / "tests/formats/1/run/run.json").read_text()
    assert f'"{run_directory.MODEL}"' in stored
    assert f'"{run_directory.ROWS}"' in stored
