"""The Python API, for algorithms of your own. docs/api.md describes it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from nemo_rl_lite.config.compose import Composer
from nemo_rl_lite.data.cache.store import Cache
from nemo_rl_lite.data.tokenization.tokenizer import load_tokenizer
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.errors import RunError, UserError
from nemo_rl_lite.launch.ray.launcher import on_ray
from nemo_rl_lite.models import hub
from nemo_rl_lite.preflight import make_plan
from nemo_rl_lite.protocol.batch import Batch
from nemo_rl_lite.protocol.losses import Loss, NegativeLogLikelihood, sample_means, sample_sums
from nemo_rl_lite.protocol.types import Completion, Request, Sample, SamplingParams, StopCriteria, Update

__all__ = [
    "Batch",
    "Completion",
    "Loss",
    "NegativeLogLikelihood",
    "Policy",
    "Request",
    "RunError",
    "Sample",
    "SamplingParams",
    "StopCriteria",
    "Update",
    "UserError",
    "open_policy",
    "sample_means",
    "sample_sums",
]


@contextmanager
def open_policy(*overrides: str) -> Iterator[Policy]:
    """Checks the settings, starts the workers and loads the model. Overrides are written as on the command line."""
    composer = Composer()
    plan = make_plan(composer.settings(composer.points(overrides, sweep=False)[0]), with_data=False)
    settings = plan.settings
    if settings.dry_run or settings.cluster.launcher == "slurm":
        raise UserError("open_policy takes neither dry_run nor cluster=slurm. For several nodes, set RAY_ADDRESS.")
    tokenizer = load_tokenizer(settings.policy.tokenizer, plan.model_name, Cache(settings.data))
    weights = hub.fetch_weights(plan.model_name)
    logs = Path(settings.output_dir, "logs").absolute()
    logs.mkdir(parents=True, exist_ok=True)
    with (
        on_ray(plan, logs) as start_workers,
        start_workers(weights) as workers,
        closing(Policy(plan, workers, tokenizer)) as policy,
    ):
        yield policy
