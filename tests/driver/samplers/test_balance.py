"""The advice on the split, and the simulation that drives the same dispatcher."""

import re

import pytest

from benchmarks import simulation
from nemo_rl_lite.algorithms.base import Lag
from nemo_rl_lite.driver.samplers.balance import advice
from tests.jobs import GRPO, apart, lagging, plan_for
from tests.shapes import save_shape

IN_FLIGHT = lagging(2, in_flight=True)


@pytest.mark.parametrize(
    ("lag", "trainers_idle", "samplers_idle", "load", "expected"),
    [
        ({}, 0.5, 0.5, 0.3, "grpo.async_grpo.enabled=true"),
        (IN_FLIGHT, 0.7, 0.0, 0.8, "6 of the 8 workers, and not 4, may be faster: .*resources.gpus_per_node=6$"),
        (IN_FLIGHT, 0.0, 0.7, 0.2, "resources.gpus_per_node=2$"),
        (IN_FLIGHT, 0.1, 0.0, 0.8, "No other split"),
        (IN_FLIGHT, 0.7, 0.0, 0.1, "max_trajectory_age_steps=4"),
        (lagging(1), 0.6, 0.6, 0.5, "in_flight_weight_updates=true"),
    ],
)
def test_the_advice_names_the_setting_that_would_help(model, lag, trainers_idle, samplers_idle, load, expected):
    plan = plan_for(model, GRPO, apart(4), lag, workers=8, tp=2)
    assert re.search(expected, advice(plan, trainers_idle, samplers_idle, load))


def test_in_the_simulation_updates_in_flight_hide_the_tail_and_no_pool_is_busier_than_it_can_be(tmp_path, monkeypatch):
    for name, value in {
        "MAX_LENGTH": 1280,
        "MEDIAN_TOKENS": 120,
        "PROMPTS_PER_GPU": 1,
        "WEIGHT_UPDATE_SECONDS": 0.1,
    }.items():
        monkeypatch.setattr(simulation, name, value)
    model = save_shape("Qwen/Qwen3-8B", tmp_path)
    synchronous, fixed, in_flight = (
        simulation.simulate(simulation.plan_for(model, 16, lag), steps=8) for lag in (None, Lag(1, False), Lag(4, True))
    )
    assert synchronous.trainers_busy + synchronous.samplers_busy < 1
    assert in_flight.step_seconds < 0.6 * min(fixed.step_seconds, synchronous.step_seconds)
    assert 0.8 < in_flight.samplers_busy < 1.02 and in_flight.utilisation < in_flight.trainers_busy < 1
