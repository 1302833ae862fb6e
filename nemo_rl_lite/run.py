"""One run, from its Plan to its exported model."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_rl_lite import checksums, hub
from nemo_rl_lite.algorithms.grpo import Grpo
from nemo_rl_lite.algorithms.loop import Algorithm, train
from nemo_rl_lite.algorithms.rehearsal import rehearse
from nemo_rl_lite.algorithms.rollout import Roller
from nemo_rl_lite.algorithms.sft import Sft
from nemo_rl_lite.checkpoints import Checkpoints, Progress, read_state
from nemo_rl_lite.data.completions import CompletionReader
from nemo_rl_lite.data.prepare import Prepared, prepare
from nemo_rl_lite.errors import RunError, Stopped, UserError, WorkerError
from nemo_rl_lite.plan import Plan
from nemo_rl_lite.policy import Policy, Workers
from nemo_rl_lite.preflight import host_memory
from nemo_rl_lite.preflight.end_tokens import untrained_ends
from nemo_rl_lite.rewards import functions, tools
from nemo_rl_lite.rewards.environment import Environment
from nemo_rl_lite.schedule import Batches
from nemo_rl_lite.stopping import StopRequests
from nemo_rl_lite.tracking import room, summary
from nemo_rl_lite.tracking.console import say, warn
from nemo_rl_lite.tracking.log import Log
from nemo_rl_lite.tracking.record import Record, identity_of

type StartWorkers = Callable[[Path], AbstractContextManager[Workers]]
"""From the model's folder, workers that hold its weights."""
type Launcher = Callable[[Plan, Path], AbstractContextManager[StartWorkers]]
"""From the Plan and a folder for logs, a place where workers can be started, more than once if need be."""


@dataclass(frozen=True)
class Ready:
    """A run that has passed every check."""

    plan: Plan
    data: Prepared
    record: Record
    identity: dict[str, Any]
    steps: int
    batch_limit: int | None = None
    functions: dict[str, str] = field(default_factory=dict)
    """A digest of each reward's and tool's file."""

    @property
    def is_finished(self) -> bool:
        return self.record.has_finished(self.steps, self.batch_limit)

    def checkpoints(self) -> Checkpoints:
        record = self.record
        return Checkpoints(record.folder, self.plan.settings.checkpointing, self.identity, warn, record.note_saved)


def run(plan: Plan, launcher: Launcher, started: float | None = None) -> None:
    """`started` is when the job did, by `time.time()`, if that was earlier."""
    started = started or time.time()
    with prepared(plan) as ready:
        if has_work(ready):
            _train_with_restarts(ready, launcher, started)


def has_work(ready: Ready) -> bool:
    """Says why, if it has none."""
    record = ready.record
    if ready.plan.settings.dry_run:
        say(summary.first_row(ready.plan, ready.data))
        say("\nThe dry run found nothing wrong.")
    elif ready.is_finished:
        say(f"This run has finished its {record.finished_steps} steps. The model is in {record.folder / 'hf'}")
    return not (ready.plan.settings.dry_run or ready.is_finished)


@contextmanager
def prepared(plan: Plan, announce: bool = True) -> Iterator[Ready]:
    """Takes `output_dir`, prepares the data and fetches the weights. No worker waits or holds a GPU meanwhile."""
    settings, record = plan.settings, Record(plan.settings.output_dir)
    host_memory.check_this_machine(plan)
    with record.locked():
        record.check_room()
        weights = None if settings.dry_run else hub.fetch_weights_meanwhile(plan.model_name)
        plan = record.with_stored_tokenizer(plan)
        data = checked_data(plan)
        identity = identity_of(plan, data, checksums.model_fingerprint(weights.result()) if weights else None)
        record.check(identity, data=data, takes_new_tokens=settings.data.resume_with_new_tokens)
        plan = record.with_stored_sizes(plan)
        facts = summary.plan_facts(plan, data)
        named = [] if settings.algorithm == "sft" else [*settings.env.rewards, *settings.env.tools]
        ready = Ready(plan, data, record, identity, facts["steps"], facts["batch_limit"], functions.digests(named))
        if not ready.is_finished:
            _check_room_for_models(ready)
        if settings.dry_run:
            rehearse(plan, data, ready.steps)
        if not record.has_started or not (settings.dry_run or ready.is_finished):
            record.write_plan(plan, data, facts)
        if announce:
            say(summary.summary(plan, facts))
            for warning in (
                *data.warnings,
                *(untrained_ends(plan, data.tokenizer, weights.result()) if weights else ()),
            ):
                warn(f"{warning}.")
        yield ready


def checked_data(plan: Plan) -> Prepared:
    """With the checks of rewards and tools that need the rows and the template."""
    env = plan.settings.env
    rewards = env.rewards if plan.settings.algorithm != "sft" else []
    takes_answer = not rewards or any(functions.takes(name, "answer") for name in rewards)
    data = prepare(plan, [tools.schema_of(name) for name in env.tools], takes_answer)
    for name in rewards:
        functions.check_columns(name, functions.load(name), data.train.columns)
    if env.tools and data.tokenizer.template:
        CompletionReader(data.tokenizer).check_tools()
    return data


def _check_room_for_models(ready: Ready) -> None:
    record, checkpoints = ready.record, ready.checkpoints()
    checkpoints.recover()
    room.check_export(ready.plan, record.folder / "hf", record.has_started or bool(checkpoints.complete()))
    checkpoints.check_room()
    if record.has_saved and not checkpoints.complete():
        start = f", with policy.model_name={record.folder / 'hf'}" if (record.folder / "hf").is_dir() else ""
        raise UserError(
            f"{checkpoints.folder} holds no checkpoint to go on from, and a start from step 0 would replace this "
            f"run's results. Bring one back, or set another output_dir{start}."
        )


def _train_with_restarts(ready: Ready, launcher: Launcher, started: float) -> None:
    settings, folder, checkpoints = ready.plan.settings, ready.record.folder, ready.checkpoints()
    _resume_point(ready, checkpoints, of_shards=None)  # refuses what it can before any worker starts
    with ExitStack() as stack:
        stop = stack.enter_context(StopRequests(folder, settings.checkpointing.budget_seconds, time.time() - started))
        environment = None if settings.algorithm == "sft" else stack.enter_context(Environment(settings.env, warn))
        start_workers = stack.enter_context(launcher(ready.plan, folder / "logs"))
        for restarts_left in range(settings.cluster.max_restarts, -1, -1):
            try:
                with start_workers(hub.fetch_weights(ready.plan.model_name)) as workers:
                    policy = Policy(ready.plan, workers, ready.data.tokenizer)
                    return _train(ready, policy, environment, checkpoints, stop)
            except WorkerError as error:
                if not restarts_left:
                    raise
                warn(f"{error}\nStarting again, with {restarts_left - 1} more restart(s) to spare.")
            finally:
                checkpoints.abandon()


def _resume_point(ready: Ready, checkpoints: Checkpoints, of_shards: checksums.OfFiles | None) -> Path | None:
    if checkpoint := checkpoints.newest_sound(of_shards):
        state = read_state(checkpoint)
        ready.record.check(
            ready.identity, state["identity"], ready.data, ready.plan.settings.data.resume_with_new_tokens
        )
        if state["progress"]["step"] > ready.steps:
            raise UserError(f"{checkpoint} is past this run's {ready.steps} steps. Ask for more, or export it.")
    return checkpoint


def _train(
    ready: Ready,
    policy: Policy,
    environment: Environment | None,
    checkpoints: Checkpoints,
    stop: StopRequests,
) -> None:
    if reason := stop.reason():
        raise Stopped(f"Stopped before any step, {reason}.")
    progress, batches, record = Progress(), Batches(ready.plan, len(ready.data.train)), ready.record
    if checkpoint := _resume_point(ready, checkpoints, policy.checksums):
        say(f"Resuming from {checkpoint}")
        progress = Progress(**read_state(checkpoint)["progress"])
        policy.load(checkpoint)
        checkpoints.prune()
    record.write_run(ready.identity)
    if checkpoint:
        record.note_saved()
    for warning in record.note_functions(ready.functions, progress.step):
        warn(warning)
    algorithm: Algorithm
    algorithm = (
        Grpo(Roller(policy, environment), ready.data, batches) if environment else Sft(policy, ready.data, batches)
    )
    with Log(ready.plan.settings, progress.step, ready.steps, progress.metrics) as log:
        progress = train(algorithm, progress, log, checkpoints, stop)
        _save_and_export(policy, progress, checkpoints, record.folder / "hf")
        record.write_run(ready.identity, progress.step, progress.batches_taken)
    early = f" The data ran out in step {progress.step}." if progress.step < ready.steps else ""
    say(f"Done.{early} The model is in {record.folder / 'hf'}")


def _save_and_export(policy: Policy, progress: Progress, checkpoints: Checkpoints, folder: Path) -> None:
    """Neither's failure costs the other. The export is the smaller, and may fit where the checkpoint did not."""
    try:
        if checkpoints.settings.enabled and progress.step > checkpoints.newest_step:
            checkpoints.save(policy, progress)
            checkpoints.settle(policy, wait=True)
    except RunError as error:
        if not policy.is_sound:
            raise
        checkpoints.abandon()
        policy.export_hf(folder)
        raise RunError(f"{error}\nThe last checkpoint may be missing, but the model is in {folder}") from None
    policy.export_hf(folder)
