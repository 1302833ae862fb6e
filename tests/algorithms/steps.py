"""One algorithm on live workers, so that a test can look at the gradient of a single step."""

from contextlib import contextmanager, nullcontext

from nemo_rl_lite.driver.checked_data import checked_data
from nemo_rl_lite.driver.rollout.process_pool import ProcessPool
from nemo_rl_lite.driver.run import build_algorithm
from nemo_rl_lite.driver.step_metrics import StepMetrics
from tests.jobs import DTENSOR
from tests.ranks import policy_for, warm_user_code

LAYOUTS = {
    "one": {},
    "tp*cp*dp": {"tp": 2, "sp": True, "cp": 2, "workers": 8},
    "tp*pp": {"tp": 2, "pp": 2},
    "dtensor": DTENSOR,
    "dtensor tp*cp": DTENSOR | {"dtensor_tp": 2, "dtensor_cp": 2},
    "dtensor plain dp": DTENSOR | {"policy.dtensor_cfg.span_attention": False, "workers": 2},
}


@contextmanager
def algorithm_for(plan):
    data = checked_data(plan)
    with (
        warm_user_code(),
        ProcessPool(plan.settings.env) if plan.settings.rollout else nullcontext() as pool,
        policy_for(plan) as policy,
    ):
        yield build_algorithm(policy, data, pool)


def take_step(algorithm, learning_rate=0.0):
    """Returns the metrics of a step on the first batch."""
    algorithm.loader.taken = 0
    metrics = StepMetrics(algorithm.policy.plan.model)
    algorithm.step(1, learning_rate, metrics)
    metrics.close(peak_flops=1)
    return metrics.values


def validate(algorithm):
    metrics = StepMetrics(algorithm.policy.plan.model)
    algorithm.validate(1, range(len(algorithm.data.validation)), metrics)
    return metrics.values


def named(prefix, values):
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}
