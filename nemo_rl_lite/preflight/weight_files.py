"""What the driver checks in the files of a model on the DTensor backend, once they are downloaded."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_rl_lite.planning.plan import Plan

if TYPE_CHECKING:
    from nemo_rl_lite.models.hf_modules.files import ModelFiles


def model_files(plan: Plan, folder: Path, stack: ExitStack) -> "ModelFiles":
    import torch

    from nemo_rl_lite.models.hf_modules.files import ModelFiles
    from nemo_rl_lite.models.hf_modules.skeleton import ModelSource, build_skeleton

    source = ModelSource(plan.model_name, folder, plan.settings.policy.trust_remote_code, plan.settings.has_score_head)
    return ModelFiles(build_skeleton(source, torch.float32), folder, stack)


def unread_tensors(plan: Plan, folder: Path) -> Iterator[str]:
    """Yields a warning if the files hold tensors for which the model has no place. transformers ignores them too."""
    if not plan.traced:
        return
    with ExitStack() as stack:
        names = model_files(plan, folder, stack).unexpected_names()
    if names:
        yield (
            f"config.json has no place for {len(names):,} of the stored tensors, such as {names[0]}. "
            "They are not trained, and the export holds them as they are"
        )
