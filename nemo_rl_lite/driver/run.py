"""One run, from its Plan to its exported model."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_rl_lite.algorithms.base import Algorithm, RolloutAlgorithm
from nemo_rl_lite.data.prepare import PreparedData
from nemo_rl_lite.driver import output_checks
from nemo_rl_lite.driver.checked_data import checked_data
from nemo_rl_lite.driver.checkpoint_manager import CheckpointManager, Progress, read_state
from nemo_rl_lite.driver.dataloader import DataLoader
from nemo_rl_lite.driver.launcher import BackgroundLaunch, Launcher
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.rollout.async_source import AsyncSource
from nemo_rl_lite.driver.rollout.dry_run import try_user_code
from nemo_rl_lite.driver.rollout.pooled_runner import PooledRunner
from nemo_rl_lite.driver.rollout.process_pool import ProcessPool
from nemo_rl_lite.driver.rollout.runner import RolloutRunner
from nemo_rl_lite.driver.rollout.source import RolloutSource
from nemo_rl_lite.driver.run_directory import POLICY, RunDirectory, identity_of
from nemo_rl_lite.driver.stop_requests import StopRequests, as_interrupt
from nemo_rl_lite.driver.tracking import summary
from nemo_rl_lite.driver.tracking.console import say, warn
from nemo_rl_lite.driver.tracking.log import RunLogger
from nemo_rl_lite.driver.train_loop import train
from nemo_rl_lite.errors import RunError, Stopped, UserError, WorkerError
from nemo_rl_lite.models import hub
from nemo_rl_lite.models.fingerprint import model_fingerprint
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight import host_memory
from nemo_rl_lite.preflight.end_tokens import untrained_ends
from nemo_rl_lite.preflight.weight_files import unread_tensors
from nemo_rl_lite.rewards import functions
from nemo_rl_lite.storage import checksums


@dataclass(frozen=True)
class PreparedRun:
    """A run that has passed every check."""

    plan: Plan
    data: PreparedData
    directory: RunDirectory
    identity: dict[str, Any]
    steps: int
    batch_limit: int | None = None
    functions: dict[str, str] = field(default_factory=dict)
    """A digest of the file of each reward, tool and environment."""

    @property
    def is_finished(self) -> bool:
        return self.directory.has_finished(self.steps, self.batch_limit)

    def checkpoints(self) -> CheckpointManager:
        directory = self.directory
        return CheckpointManager(
            directory.folder, self.plan.settings.checkpointing, self.identity, warn, directory.note_saved
        )


def run(plan: Plan, launcher: Launcher, started: float | None = None) -> None:
    """Prepares, trains and exports. `started` is the job's start by `time.time()`, if that was earlier."""
    started = started or time.time()
    with closing(BackgroundLaunch(launcher)) as launch, ExitStack() as stack:
        with as_interrupt():
            ready = stack.enter_context(prepared(plan, meanwhile=launch.start))
        if has_work(ready):
            _train_with_restarts(ready, launch, started)


def has_work(ready: PreparedRun) -> bool:
    """Returns whether there are steps to train, and tells the user if there are none."""
    directory = ready.directory
    if ready.plan.settings.dry_run:
        say(summary.first_row(ready.plan, ready.data))
        say("\nThe dry run found nothing wrong.")
    elif ready.is_finished:
        say(f"This run has finished its {directory.finished_steps} steps. The model is in {directory.folder / 'hf'}")
    return not (ready.plan.settings.dry_run or ready.is_finished)


@contextmanager
def prepared(
    plan: Plan, announce: bool = True, meanwhile: Callable[[Plan], None] | None = None
) -> Iterator[PreparedRun]:
    """Takes `output_dir`, prepares the data and fetches the weights.

    `meanwhile` is called before the data is read, unless the run may turn out to need no workers.
    """
    settings = plan.settings
    directory = RunDirectory(settings.output_dir)
    host_memory.check_this_machine(plan)
    with directory.locked():
        directory.check_room()
        models = {} if settings.dry_run else {POLICY: plan, **plan.scorers}
        downloads = {key: hub.fetch_weights_meanwhile(one.model_name) for key, one in models.items()}
        plan = directory.with_stored_sizes(directory.with_stored_tokenizer(plan))
        if meanwhile and not settings.dry_run and not directory.finished_steps:
            meanwhile(plan)
        data = checked_data(plan)
        folders = {key: download.result() for key, download in downloads.items()}
        identity = identity_of(plan, data, {key: model_fingerprint(folder) for key, folder in folders.items()})
        directory.check_identity(identity, data, settings.data.resume_with_new_tokens)
        facts = summary.plan_facts(plan, data)
        digests = functions.digests(settings.env.code if settings.rollout else [])
        ready = PreparedRun(plan, data, directory, identity, facts["steps"], facts["batch_limit"], digests)
        if not ready.is_finished:
            _check_room_for_models(ready)
        if settings.dry_run:
            try_user_code(plan, data, ready.steps)
        if not directory.has_started or not (settings.dry_run or ready.is_finished):
            directory.write_plan(plan, data, facts)
        if announce:
            say(summary.summary(plan, facts))
            warnings = list(data.warnings)
            if folders:
                warnings += unread_tensors(plan, folders[POLICY])
                warnings += untrained_ends(plan, data.tokenizer, folders[POLICY])
            for warning in warnings:
                warn(f"{warning}.")
        yield ready


def _check_room_for_models(ready: PreparedRun) -> None:
    directory = ready.directory
    export_folder = directory.folder / "hf"
    checkpoints = ready.checkpoints()
    checkpoints.recover()
    output_checks.check_export(ready.plan, export_folder, directory.has_started or bool(checkpoints.complete()))
    checkpoints.check_room()
    if directory.has_saved and not checkpoints.complete():
        start = f", with policy.model_name={export_folder}" if export_folder.is_dir() else ""
        raise UserError(
            f"{checkpoints.folder} holds no checkpoint to go on from, and a start from step 0 would replace this "
            f"run's results. Bring one back, or set another output_dir{start}."
        )


def _train_with_restarts(ready: PreparedRun, launch: BackgroundLaunch, started: float) -> None:
    settings = ready.plan.settings
    checkpoints = ready.checkpoints()
    _resume_point(ready, checkpoints, of_shards=None)  # refuses what it can before any worker starts
    with ExitStack() as stack:
        stop = StopRequests(ready.directory.folder, settings.checkpointing.budget_seconds, time.time() - started)
        stack.enter_context(stop)
        stack.callback(launch.close)  # while signals are still held off
        launch.start(ready.plan)
        start_workers = launch.wait()
        if stop.received:
            raise Stopped(f"Stopped before any step, {stop.reason()}.")
        pool = stack.enter_context(ProcessPool(settings.env, settings.cluster.num_nodes)) if settings.rollout else None
        for restarts_left in range(settings.cluster.max_restarts, -1, -1):
            try:
                with (
                    start_workers(hub.fetch_weights(ready.plan.model_name)) as workers,
                    pool.on_nodes_of(workers) if pool else nullcontext(),
                    closing(Policy(ready.plan, workers, ready.data.tokenizer)) as policy,
                ):
                    return _train(ready, policy, pool, checkpoints, stop)
            except WorkerError as error:
                if not restarts_left:
                    raise
                warn(f"{error}\nStarting again, with {restarts_left - 1} more restart(s) to spare.")
            finally:
                checkpoints.abandon()


def _resume_point(
    ready: PreparedRun, checkpoints: CheckpointManager, of_shards: checksums.OfFiles | None
) -> Path | None:
    """Returns the checkpoint to resume from. Its large files are checked only with `of_shards`."""
    checkpoint = checkpoints.newest_intact(of_shards)
    if not checkpoint:
        return None
    state = read_state(checkpoint)
    takes_new_tokens = ready.plan.settings.data.resume_with_new_tokens
    ready.directory.check_identity(ready.identity, ready.data, takes_new_tokens, state["identity"])
    if state["progress"]["step"] > ready.steps:
        raise UserError(f"{checkpoint} is past this run's {ready.steps} steps. Ask for more, or export it.")
    return checkpoint


def _train(
    ready: PreparedRun,
    policy: Policy,
    pool: ProcessPool | None,
    checkpoints: CheckpointManager,
    stop: StopRequests,
) -> None:
    reason = stop.reason()
    if reason:
        raise Stopped(f"Stopped before any step, {reason}.")
    progress = Progress()
    directory = ready.directory
    checkpoint = _resume_point(ready, checkpoints, policy.training.checksums)
    if checkpoint:
        say(f"Resuming from {checkpoint}")
        progress = Progress(**read_state(checkpoint)["progress"])
        policy.load(checkpoint)
        checkpoints.prune()
    directory.write_run(ready.identity)
    if checkpoint:
        directory.note_saved()
    for warning in directory.note_functions(ready.functions, progress.step):
        warn(warning)
    algorithm = build_algorithm(policy, ready.data, pool)
    rollouts = algorithm.rollouts if isinstance(algorithm, RolloutAlgorithm) else None
    checkpoints.rollouts = rollouts
    if rollouts and checkpoint:
        rollouts.load(checkpoint, progress.batches_taken)
    with (
        RunLogger(ready.plan.settings, progress.step, ready.steps, progress.metrics) as log,
        closing(rollouts) if rollouts else nullcontext(),
    ):
        progress = train(algorithm, progress, log, checkpoints, stop)
        _save_and_export(policy, progress, checkpoints, directory.folder / "hf")
        directory.write_run(ready.identity, progress.step, progress.batches_taken)
    early = f" The data ran out in step {progress.step}." if progress.step < ready.steps else ""
    say(f"Done.{early} The model is in {directory.folder / 'hf'}")


def build_algorithm(policy: Policy, data: PreparedData, pool: ProcessPool | None) -> Algorithm[Any]:
    algorithm_class = policy.plan.settings.algorithm_class
    loader = DataLoader(policy.plan, len(data.train))
    if not issubclass(algorithm_class, RolloutAlgorithm):
        return algorithm_class(policy, data, loader)
    assert pool
    return algorithm_class(policy, data, loader, _rollout_source(policy, data, loader, pool))


def _rollout_source(policy: Policy, data: PreparedData, loader: DataLoader, pool: ProcessPool) -> RolloutSource:
    assert policy.plan.settings.rollout
    if policy.plan.settings.rollout.lag:
        return AsyncSource(PooledRunner(policy, pool), data, loader)
    return RolloutSource((PooledRunner if policy.samplers else RolloutRunner)(policy, pool), data, loader)


def _save_and_export(policy: Policy, progress: Progress, checkpoints: CheckpointManager, folder: Path) -> None:
    """Saves the last checkpoint and exports the model. The export is the smaller, so it is tried if the save fails."""
    try:
        if checkpoints.settings.enabled and progress.step > checkpoints.newest_step:
            checkpoints.prepare_to_save()
            checkpoints.save(policy, progress)
            checkpoints.finalize_pending_save(policy, wait=True)
    except RunError as error:
        if not policy.workers.is_sound:
            raise
        checkpoints.abandon()
        policy.export_hf(folder)
        raise RunError(f"{error}\nThe last checkpoint may be missing, but the model is in {folder}") from None
    policy.export_hf(folder)
