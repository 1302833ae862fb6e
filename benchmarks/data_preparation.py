"""Measures the time and memory that we and TRL need to prepare chat rows for SFT, and the time of a fast cache load.

Each figure comes from a new process. Preparing starts with a cold cache, and the clock starts after the imports.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from benchmarks.measure import measure

MAX_LENGTH = 2048
WORDS = (
    "the of and to in is that for it as with was on be by at this have from or one had not but what all were when we "
    "there can an your which their said if do will each about how up out them then she many some so these would other "
    "temperature equation photosynthesis 12 365 2048 3.14 Paris function() résumé"
)


def write_rows(file: Path, count: int) -> None:
    """Writes random conversations. One in four has two exchanges, and the others have one."""
    rng = random.Random(0)
    words = WORDS.split()
    with file.open("w", encoding="utf-8") as rows:
        for index in range(count):
            exchanges = 2 if index % 4 == 0 else 1
            messages = []
            for role in ["user", "assistant"] * exchanges:
                content = " ".join(rng.choices(words, k=rng.randint(5, 25)))
                messages.append({"role": role, "content": content})
            print(json.dumps({"messages": messages}), file=rows)


def prepare_ours(model_name: str, file: Path, fast_cache_load: bool) -> dict[str, float]:
    from nemo_rl_lite.config.settings import Settings
    from nemo_rl_lite.data.prepare import prepare

    if not fast_cache_load:  # imported before the clock starts, as it is for TRL
        from transformers import AutoTokenizer  # noqa: F401
    data_settings = {
        "train": {"data_path": str(file)},
        "cache_dir": str(file.parent / "ours"),
        "fast_cache_load": fast_cache_load,
    }
    # Only the parts of a Plan that `prepare` reads, so that the model's config is not needed.
    plan = SimpleNamespace(
        settings=Settings(algorithm="sft", data=data_settings),
        model_name=model_name,
        max_length=MAX_LENGTH,
        model=SimpleNamespace(vocab_size=2**31),
    )
    started = time.perf_counter()
    data = prepare(plan)
    tokens = int(data.train.lengths.sum())
    # Decode a row too, so that whatever is loaded lazily is part of the time.
    last_sample = data.train.sample(len(data.train) - 1)
    data.tokenizer.decode([last_sample.tokens], skip_special_tokens=False)
    return {"seconds": time.perf_counter() - started, "tokens": tokens}


def prepare_in_trl(model_name: str, file: Path) -> dict[str, float]:
    import pyarrow.compute
    from datasets import load_dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    # TRL prepares its data in the trainer's constructor, which needs a model.
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_name, num_hidden_layers=1))
    config = SFTConfig(
        output_dir=str(file.parent / "output"),
        report_to="none",
        use_cpu=True,
        bf16=False,
        max_length=MAX_LENGTH,
        assistant_only_loss=True,
        dataset_num_proc=len(os.sched_getaffinity(0)),
    )
    started = time.perf_counter()
    dataset = load_dataset("json", data_files=str(file), split="train", cache_dir=str(file.parent / "trl"))
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    trainer = SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
    seconds = time.perf_counter() - started
    lengths = pyarrow.compute.list_value_length(trainer.train_dataset.data["input_ids"])
    return {"seconds": seconds, "tokens": pyarrow.compute.sum(lengths).as_py()}


def run_task(task: str, model_name: str, file: Path) -> dict[str, float]:
    if task == "trl":
        return prepare_in_trl(model_name, file)
    return prepare_ours(model_name, file, fast_cache_load=task == "fast load")


def run_task_in_new_process(task: str, model_name: str, file: Path) -> dict[str, float]:
    measured = measure([sys.executable, "-m", __spec__.name, "--model", model_name, "--child", task, str(file)])
    return json.loads(measured.output.splitlines()[-1]) | {"peak_gb": measured.peak_gb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--without-trl", action="store_true")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        task, path = args.child
        print(json.dumps(run_task(task, args.model, Path(path))))
        return

    tasks = ["prepare", "fast load"]
    if not args.without_trl:
        tasks.append("trl")
    print(f"{len(os.sched_getaffinity(0))} cores")
    for count in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "chat.jsonl")
            write_rows(file, count)
            for task in tasks:
                result = run_task_in_new_process(task, args.model, file)
                memory = "" if task == "fast load" else f"{result['peak_gb']:6.2f} GB"
                print(f"{count:9,} rows {result['tokens']:11,} tokens  {task:9} {result['seconds']:8.3f} s {memory}")


if __name__ == "__main__":
    main()
