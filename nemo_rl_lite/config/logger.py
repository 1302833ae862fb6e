"""The settings under `logger`."""

from nemo_rl_lite.config.section import Count, CountOrZero, Section


class WandbConfig(Section):
    """The run's place in Weights & Biases."""

    project: str = "nemo_rl_lite"
    """The project that holds the run."""
    name: str | None = None
    """Unset: the name of `output_dir`."""


class MlflowConfig(Section):
    """The run's place in MLflow."""

    experiment_name: str = "nemo_rl_lite"
    """The experiment that holds the run."""
    run_name: str | None = None
    """Unset: the name of `output_dir`."""
    tracking_uri: str | None = None
    """Unset: `MLFLOW_TRACKING_URI`, or else MLflow's own default."""


class LoggerConfig(Section):
    """What is logged beside the metrics, and to which trackers."""

    num_samples_per_step: CountOrZero = 8
    """GRPO: completions of each step, and of each validation, that go to `samples.jsonl`."""
    profile_steps: list[Count] = []
    """Write a PyTorch profiler trace of the first worker for each of these steps, to `profiles/`."""
    tensorboard_enabled: bool = False
    """Log to TensorBoard, in `tensorboard/`."""
    wandb_enabled: bool = False
    """Log to Weights & Biases."""
    mlflow_enabled: bool = False
    """Log to MLflow."""
    wandb: WandbConfig = WandbConfig()
    mlflow: MlflowConfig = MlflowConfig()
