"""Translates the optimizer and the learning rate's schedule, from Megatron's keys or from PyTorch's classes."""

from dataclasses import dataclass
from typing import Any

from nemo_rl_lite.conversion.draft import Draft
from nemo_rl_lite.conversion.policy import MEGATRON

DEFAULT_WEIGHT_DECAY = {"AdamW": 0.01, "FusedAdam": 0.0}
"""Of the classes that are AdamW."""
DEFAULT_LR = 1e-3
DEFAULT_KWARGS = {
    "LinearLR": {"start_factor": 1 / 3, "end_factor": 1.0, "total_iters": 5},
    "ConstantLR": {"factor": 1 / 3},
    "CosineAnnealingLR": {"eta_min": 0.0},
}


@dataclass(frozen=True)
class _Phase:
    """One of PyTorch's schedulers."""

    kind: str
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, name: Any, kwargs: dict[str, Any] | None) -> "_Phase":
        kind = str(name).rpartition(".")[2]
        return cls(kind, DEFAULT_KWARGS.get(kind, {}) | (kwargs or {}))

    @property
    def is_warm_up(self) -> bool:
        return self.kind == "LinearLR" and self.kwargs["start_factor"] < self.kwargs["end_factor"] == 1


def translate(draft: Draft) -> None:
    _translate_clipping(draft)
    if draft.get("policy.optimizer.name") or draft.config.section("policy.optimizer.kwargs"):
        _translate_torch_optimizer(draft)
        _translate_torch_scheduler(draft)
    elif draft.get("policy.scheduler") or draft.get("policy.scheduler.name"):
        draft.refuse("policy.scheduler", "It needs policy.optimizer, of whose rate it gives factors.")
    else:
        _translate_megatron(draft)


def _translate_clipping(draft: Draft) -> None:
    """In the file, Megatron's key wins. One that is typed wins over both."""
    given = [key for key in (f"{MEGATRON}.optimizer.clip_grad", "policy.max_grad_norm") if draft.has(key)]
    typed = [key for key in given if draft.config.is_typed(key)]
    if given:
        draft.settings["policy.max_grad_norm"] = draft.get((typed or given)[0]) or None


def _translate_megatron(draft: Draft) -> None:
    for name in ("lr", "min_lr", "weight_decay", "adam_beta1", "adam_beta2", "adam_eps", "optimizer_cpu_offload"):
        draft.set(f"policy.optimizer.{name}", draft.get(f"{MEGATRON}.optimizer.{name}"))
    for name in ("lr_decay_style", "lr_decay_iters", "lr_warmup_iters", "lr_warmup_init"):
        draft.set(f"policy.scheduler.{name}", draft.get(f"{MEGATRON}.scheduler.{name}"))
    draft.settings.setdefault("policy.scheduler.lr_warmup_init", 0.0)
    start, end = (f"{MEGATRON}.scheduler.{when}_weight_decay" for when in ("start", "end"))
    draft.set("policy.optimizer.weight_decay", draft.get(end))
    if draft.get(start) != draft.get(end):
        draft.refuse(start, f"The weight decay is constant, and {end} is {draft.get(end)}.")


def _translate_torch_optimizer(draft: Draft) -> None:
    kind = str(draft.get("policy.optimizer.name", "AdamW")).rpartition(".")[2]
    if kind not in DEFAULT_WEIGHT_DECAY:
        draft.refuse("policy.optimizer.name", "The optimizer is AdamW.")
    kwargs = "policy.optimizer.kwargs"
    draft.set("policy.optimizer.lr", draft.number(f"{kwargs}.lr", DEFAULT_LR))
    draft.set("policy.optimizer.weight_decay", draft.get(f"{kwargs}.weight_decay", DEFAULT_WEIGHT_DECAY.get(kind)))
    draft.set("policy.optimizer.decay_norms_and_biases", True)
    draft.set("policy.optimizer.adam_eps", draft.get(f"{kwargs}.eps"))
    match draft.get(f"{kwargs}.betas"):
        case [first, second]:
            draft.set("policy.optimizer.adam_beta1", first)
            draft.set("policy.optimizer.adam_beta2", second)
        case None:
            pass
        case _:
            draft.refuse(f"{kwargs}.betas", "It must be a list of two numbers.")


def _translate_torch_scheduler(draft: Draft) -> None:
    listed = draft.get("policy.scheduler", [])
    if draft.get("policy.scheduler.name"):
        listed = [
            {"name": draft.get("policy.scheduler.name"), "kwargs": draft.config.section("policy.scheduler.kwargs")}
        ]
    try:
        phases = [_Phase.of(entry["name"], entry.get("kwargs")) for entry in listed if "milestones" not in entry]
        milestones = [step for entry in listed for step in entry.get("milestones", [])]
        schedule = _schedule(phases, milestones, draft.settings["policy.optimizer.lr"])
    except (KeyError, TypeError, AttributeError):  # it has not the form that NeMo-RL reads
        schedule = None
    if schedule is None:
        why = "A schedule here is a linear warm-up to the full rate, and then constant, or a linear or cosine decay."
        draft.refuse("policy.scheduler", why, listed)
    else:
        draft.settings |= schedule


def _schedule(phases: list[_Phase], milestones: list[int], lr: float) -> dict[str, Any] | None:
    settings: dict[str, Any] = {}
    warm_up = 0
    if phases and phases[0].is_warm_up:
        warm_up = phases[0].kwargs["total_iters"]
        settings["policy.scheduler.lr_warmup_iters"] = warm_up
        settings["policy.scheduler.lr_warmup_init"] = _rounded(lr * phases[0].kwargs["start_factor"])
        phases = phases[1:]
    match phases:
        case [] | [_Phase("ConstantLR", {"factor": 1})]:
            return settings if min(milestones, default=warm_up) >= warm_up else None
        case [_Phase("LinearLR", {"start_factor": 1, "end_factor": factor, "total_iters": steps})]:
            style = "linear"
            least = _rounded(lr * factor)
        case [_Phase("CosineAnnealingLR", {"T_max": steps, "eta_min": least})]:
            style = "cosine"
        case _:
            return None
    if milestones != ([warm_up] if warm_up else []):
        return None
    settings["policy.optimizer.min_lr"] = least
    return settings | {"policy.scheduler.lr_decay_style": style, "policy.scheduler.lr_decay_iters": warm_up + steps}


def _rounded(rate: float) -> float:
    return float(f"{rate:.12g}")
