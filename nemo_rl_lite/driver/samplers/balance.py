"""Logs how busy each pool is, and from that advises on how to split the workers."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from nemo_rl_lite.driver.samplers.pool import SamplerPool
from nemo_rl_lite.driver.tracking.console import say
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight.split import possible_splits

TRAINER_PHASES = ("logprobs", "teacher", "training", "optimizer")
STEPS_TO_ADVISE = 8
"""Advice comes after this many steps beyond the warm-up, and at the end of the run if it has changed."""
MUCH_IDLE = 0.25
LOW_LOAD = 0.35
"""Below this, the samplers mostly work on a few long episodes, which more samplers would not shorten."""
LEAST_GAIN = 1.15
ASYNC = "grpo.async_grpo"


class BalanceMonitor:
    """Follows the steps of one run."""

    def __init__(self, plan: Plan, pool: SamplerPool) -> None:
        assert plan.settings.rollout
        lag = plan.settings.rollout.lag
        self._plan = plan
        self._pool = pool
        self._warm_up_steps = 1 + (lag.steps if lag else 0)
        self._least_steps = STEPS_TO_ADVISE // 2 if lag else 1
        self._steps: list[Mapping[str, float]] = []
        """The metrics of those that say something of the split."""
        self._last_advice: str | None = None
        self._restarts = 0
        self._rerun_turns = 0

    def start_step(self) -> None:
        """What the samplers did during a validation or a save belongs to no step. Their losses go to the next."""
        usage = self._pool.take_usage()
        self._restarts = usage.restarts
        self._rerun_turns = usage.rerun_turns

    def end_step(self, values: dict[str, float]) -> None:
        """Adds to a step's metrics, which have its times."""
        plan = self._plan
        assert plan.samplers
        usage = self._pool.take_usage()
        values.setdefault("time/weight_update", 0.0)  # a validation has made it already
        seconds = values["time/step"]
        training_seconds = sum(values.get(f"time/{phase}", 0) for phase in TRAINER_PHASES)
        values["perf/trainer_idle_share"] = 1 - training_seconds / seconds
        values["perf/sampler_idle_share"] = max(0, 1 - usage.sampling_seconds / plan.samplers.count / seconds)
        values["perf/sampler_load"] = min(1, usage.turn_seconds / seconds / plan.samples_under_way)
        values["perf/sampler_restarts"] = self._restarts + usage.restarts
        values["perf/rerun_turns"] = self._rerun_turns + usage.rerun_turns
        if self._warm_up_steps:
            self._warm_up_steps -= 1
        elif not values["perf/sampler_restarts"]:
            self._steps.append(values)

    def advise(self, is_last: bool) -> None:
        steps = self._steps
        if not (len(steps) == STEPS_TO_ADVISE or (len(steps) >= self._least_steps and is_last)):
            return
        trainers_idle, samplers_idle, load = (
            _mean(steps, f"perf/{name}") for name in ("trainer_idle_share", "sampler_idle_share", "sampler_load")
        )
        text = advice(self._plan, trainers_idle, samplers_idle, load)
        if text != self._last_advice:
            say(f"The trainers were idle {trainers_idle:.0%} of the time and the samplers {samplers_idle:.0%}. {text}")
        self._last_advice = text


def advice(plan: Plan, trainers_idle: float, samplers_idle: float, load: float) -> str:
    assert plan.samplers and plan.settings.rollout
    lag = plan.settings.rollout.lag
    if ASYNC.partition(".")[0] not in plan.settings.algorithm_class.sections():
        return "They take turns. With policy.generation.colocated.enabled=true all workers would do both."
    if not lag or not lag.steps:
        overlap = f"{ASYNC}.max_trajectory_age_steps=1" if lag else f"{ASYNC}.enabled=true"
        return f"They take turns. With {overlap} they would work at the same time."
    if trainers_idle > MUCH_IDLE and (samplers_idle > MUCH_IDLE or load < LOW_LOAD):
        more = f"max_trajectory_age_steps={2 * lag.steps}" if lag.in_flight else "in_flight_weight_updates=true"
        return f"Steps wait for their slowest episodes or rewards, which no other split would mend. Try {ASYNC}.{more}."

    total = plan.total_workers
    training_work = plan.layout.world_size * (1 - trainers_idle)
    sampling_work = plan.samplers.share.workers * (1 - samplers_idle)

    def step_time(sampling_workers: int) -> float:
        return max(sampling_work / sampling_workers, training_work / (total - sampling_workers))

    now = plan.samplers.share.workers
    splits = possible_splits(plan.settings, plan.workers_per_node)
    best = min(splits, key=step_time, default=now)
    if step_time(now) < LEAST_GAIN * step_time(best):
        return "No other split of these workers is likely to be much faster."
    return f"Giving the samplers {best} of the {total} workers, and not {now}, may be faster: {splits[best]}"


def _mean(steps: Sequence[Mapping[str, float]], name: str) -> float:
    return fmean([step[name] for step in steps], weights=[step["time/step"] for step in steps])
