"""Real workers over gloo, forked from a warm process: 0.1 s each, where Ray's take 10. `tests/launch` runs Ray."""

import multiprocessing
import os
import tempfile
import traceback
import warnings
from contextlib import closing, contextmanager
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

import cloudpickle

from nemo_rl_lite.data.cache.store import Cache
from nemo_rl_lite.data.tokenization.tokenizer import load_tokenizer
from nemo_rl_lite.doctor.processes import LocalSamplers, gpu_environment
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.worker_group import WorkerGroup
from nemo_rl_lite.errors import RunError, UserError, WorkerError, WorkerLost
from nemo_rl_lite.preflight.hardware import local_gpus
from nemo_rl_lite.user_code import host

os.environ["TORCHDYNAMO_DISABLE"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or else an import starts CUDA, which no fork survives
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.warm"])


class Ranks(WorkerGroup):
    """A `WorkerGroup` of local processes, each behind a pipe."""

    def __init__(self, plan, model_folder, environment=None, first_worker=0):
        super().__init__(plan.layout.world_size)
        self.scratch = tempfile.TemporaryDirectory()
        self.pipes = []
        self.processes = []
        rendezvous = f"file://{self.scratch.name}/rendezvous"
        for rank in range(self.size):
            ours, theirs = FORKS.Pipe()
            arguments = theirs, plan, rank, rendezvous, Path(model_folder), environment or {}, first_worker
            process = FORKS.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            self.processes.append(process)
            self.pipes.append(ours)
            theirs.close()
        self.scorers = {key: Ranks(scorer, scorer.model_name, environment) for key, scorer in plan.scorers.items()}
        if plan.samplers:
            sampler = plan.samplers.plan
            self.sampler_launcher = LocalSamplers(
                lambda index: Ranks(sampler, model_folder, environment, self.size + index * sampler.layout.world_size),
                Path(self.scratch.name),
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        for scorer in self.scorers.values():
            scorer.__exit__()
        self.scratch.cleanup()

    def apply(self, function, *arguments):
        """Runs `function(worker, *arguments)` on every rank."""
        for rank in range(self.size):
            self._write(rank, function, arguments)
        results = {}
        while len(results) < self.size:
            results |= self._receive(set(range(self.size)) - results.keys())
        return [results[rank] for rank in range(self.size)]

    def _send(self, rank, call):
        self._write(rank, call.run, ())

    def _write(self, rank, function, arguments):
        with _closed_pipe_as_lost_worker():
            self.pipes[rank].send_bytes(cloudpickle.dumps((function, arguments)))

    def _receive(self, ranks):
        results = {}
        for pipe in wait([self.pipes[rank] for rank in ranks]):
            with _closed_pipe_as_lost_worker():
                failed, result = cloudpickle.loads(pipe.recv_bytes())
            if failed:
                raise result
            results[self.pipes.index(pipe)] = result
        return results


@contextmanager
def _closed_pipe_as_lost_worker():
    try:
        yield
    except (EOFError, ConnectionError):
        raise WorkerLost("A worker died.") from None


def _serve(pipe, plan, rank, rendezvous, model_folder, environment, first_worker):
    from nemo_rl_lite.worker.worker import worker_class

    warnings.simplefilter("ignore")
    os.environ.update(environment)
    if plan.device == "cuda":
        os.environ.update(gpu_environment(first_worker + rank, plan.total_workers, list(local_gpus())))
    else:
        # A worker that sees one core starts one thread. It is not pinned, so it runs on whichever core is free.
        patch("os.sched_getaffinity", return_value={0}).start()
        patch("nemo_rl_lite.worker.ops.peak._saturating_size", return_value=128).start()  # or it takes most of a run
    worker = None
    while True:
        function, arguments = cloudpickle.loads(pipe.recv_bytes())
        try:
            worker = worker or worker_class(plan)(plan, rank, rendezvous, model_folder)
            result = False, function(worker, *arguments)
        except (UserError, RunError) as error:
            result = True, error
        except Exception:
            result = True, WorkerError(traceback.format_exc())
        pipe.send_bytes(cloudpickle.dumps(result))


def warm_user_code():
    """Within, the fork server for rewards and environments is forked from the warm process too."""
    return patch.object(host, "CONTEXT", FORKS)


@contextmanager
def forked(plan, log_folder):
    """A `Launcher`."""
    with warm_user_code():
        yield lambda model_folder: Ranks(plan, model_folder)


@contextmanager
def policy_for(plan, environment=None):
    """Opens a `Policy` on forked ranks, each with these further environment variables."""
    tokenizer = load_tokenizer(plan.settings.policy.tokenizer, plan.model_name, Cache(plan.settings.data))
    with Ranks(plan, plan.model_name, environment) as ranks, closing(Policy(plan, ranks, tokenizer)) as policy:
        yield policy
