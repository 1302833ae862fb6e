"""What NeMo-RL's names for datasets stand for."""

from dataclasses import dataclass, field
from typing import Any

HELD_OUT = "split_validation_size"


@dataclass(frozen=True)
class NamedDataset:
    """One of NeMo-RL's dataset classes."""

    source: dict[str, Any] = field(default_factory=dict)
    """Our settings for it, where the config says nothing else."""
    options: tuple[str, ...] = ()
    """The keys that the class reads. It ignores all others."""
    subsets: tuple[str, ...] = ()
    """If there are several, each is a source."""
    has_messages: bool = False


def _problems(path: str, question: str = "problem", answer: str = "answer", split: str = "train") -> dict[str, Any]:
    return {"data_path": path, "split": split, "input_key": question, "output_key": answer}


_IN_VERL_FORM = ("prompt.0.content", "reward_model.ground_truth")
_FILE = ("data_path", "subset", "split")
_GSM8K = NamedDataset(_problems("openai/gsm8k", "question") | {"subset": "main"}, ("split",))

ON_THE_HUB = {
    "OpenMathInstruct-2": NamedDataset(
        _problems("nvidia/OpenMathInstruct-2", answer="expected_answer", split="train_1M") | {HELD_OUT: 0.05},
        ("output_key", "split", HELD_OUT),
    ),
    "OpenR1-Math-220k": NamedDataset(
        _problems("open-r1/OpenR1-Math-220k") | {"subset": "default"}, ("subset", "split", HELD_OUT)
    ),
    "DeepScaler": NamedDataset(_problems("agentica-org/DeepScaleR-Preview-Dataset")),
    "DAPOMath17K": NamedDataset(_problems("BytedTsinghua-SIA/DAPO-Math-17k", *_IN_VERL_FORM)),
    "DAPOMathAIME2024": NamedDataset(_problems("BytedTsinghua-SIA/AIME-2024", *_IN_VERL_FORM)),
    "AIME2024": NamedDataset(_problems("HuggingFaceH4/aime_2024"), ("repeat",)),
    "AIME2025": NamedDataset(
        _problems("opencompass/AIME2025", "question", split="test"), ("repeat",), ("AIME2025-I", "AIME2025-II")
    ),
    "AIME2026": NamedDataset(_problems("MathArena/aime_2026"), ("repeat",)),
    "gsm8k": _GSM8K,
    "GSM8K": _GSM8K,
    "squad": NamedDataset(
        _problems("rajpurkar/squad", "question", "answers.text.0") | {"system_key": "context"}, ("split",)
    ),
    "tulu3_sft_mixture": NamedDataset(
        {"data_path": "allenai/tulu-3-sft-mixture", "split": "train", HELD_OUT: 0.05}, (HELD_OUT,), has_messages=True
    ),
    "Nemotron-Cascade-2-SFT-Math": NamedDataset(
        {"data_path": "nvidia/Nemotron-Cascade-2-SFT-Data", "subset": "math", "split": "train", HELD_OUT: 0.05},
        ("split", HELD_OUT),
        has_messages=True,
    ),
    "HelpSteer3": NamedDataset(
        {"data_path": "nvidia/HelpSteer3", "subset": "preference", "split": "train"}, ("split",), has_messages=True
    ),
    "Tulu3Preference": NamedDataset(
        {"data_path": "allenai/llama-3.1-tulu-3-8b-preference-mixture", "split": "train"}, has_messages=True
    ),
}
AT_A_PATH = {
    "ResponseDataset": NamedDataset(options=(*_FILE, "input_key", "output_key", HELD_OUT)),
    "openai_format": NamedDataset(options=(*_FILE, "chat_key", "system_key"), has_messages=True),
    "PreferenceDataset": NamedDataset(options=_FILE, has_messages=True),
    "BinaryPreferenceDataset": NamedDataset(options=(*_FILE, "prompt_key", "chosen_key", "rejected_key")),
}
ANY_ROWS = NamedDataset(options=(*{option: None for one in AT_A_PATH.values() for option in one.options}, "repeat"))
"""For a path that comes without a name."""
