"""Time and memory to prepare chat rows for SFT, against TRL on the same cores, and the time of a fast load.

Each figure comes from a fresh process with a cold cache. The clock starts after the imports, for both.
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
    """One row in four has two exchanges."""
    rng, words = random.Random(0), WORDS.split()
    with file.open("w", encoding="utf-8") as out:
        for row in range(count):
            roles = ["user", "assistant"] * (2 if row % 4 == 0 else 1)
            messages = [{"role": role, "content": " ".join(rng.choices(words, k=rng.randint(5, 25)))} for role in roles]
            out.write(json.dumps({"messages": messages}) + "\n")


def ours(model: str, file: Path, fast: bool) -> dict[str, float]:
    from nemo_rl_lite.config.settings import Settings
    from nemo_rl_lite.data.prepare import prepare

    if not fast:
        from transformers import AutoTokenizer  # noqa: F401
    data = {"train": {"data_path": str(file)}, "cache_dir": str(file.parent / "ours"), "fast_cache_load": fast}
    settings, shape = Settings(algorithm="sft", data=data), SimpleNamespace(vocab_size=2**31)
    start = time.perf_counter()
    prepared = prepare(SimpleNamespace(settings=settings, model_name=model, max_length=MAX_LENGTH, model=shape))
    tokens = int(prepared.train.lengths.sum())
    prepared.tokenizer.decode([prepared.train.sample(len(prepared.train) - 1).tokens], False)
    return {"seconds": time.perf_counter() - start, "tokens": tokens}


def trl(model: str, file: Path) -> dict[str, float]:
    import pyarrow.compute
    from datasets import load_dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, num_hidden_layers=1))
    config = SFTConfig(
        output_dir=str(file.parent / "output"),
        report_to="none",
        use_cpu=True,
        bf16=False,
        max_length=MAX_LENGTH,
        assistant_only_loss=True,
        dataset_num_proc=len(os.sched_getaffinity(0)),
    )
    start = time.perf_counter()
    dataset = load_dataset("json", data_files=str(file), split="train", cache_dir=str(file.parent / "trl"))
    rows = SFTTrainer(network, config, train_dataset=dataset, processing_class=AutoTokenizer.from_pretrained(model))
    seconds = time.perf_counter() - start
    lengths = pyarrow.compute.list_value_length(rows.train_dataset.data["input_ids"])
    return {"seconds": seconds, "tokens": pyarrow.compute.sum(lengths).as_py()}


def in_new_process(what: str, model: str, file: Path) -> dict[str, float]:
    measured = measure([sys.executable, "-m", __spec__.name, "--model", model, "--child", what, str(file)])
    return json.loads(measured.output.splitlines()[-1]) | {"peak_gb": measured.peak_gb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--without-trl", action="store_true")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        what, file = args.child[0], Path(args.child[1])
        print(json.dumps(trl(args.model, file) if what == "trl" else ours(args.model, file, what == "fast load")))
        return
    print(f"{len(os.sched_getaffinity(0))} cores")
    for count in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "chat.jsonl")
            write_rows(file, count)
            for what in ["prepare", "fast load"] + ([] if args.without_trl else ["trl"]):
                result = in_new_process(what, args.model, file)
                memory = "" if what == "fast load" else f"{result['peak_gb']:6.2f} GB"
                print(f"{count:9,} rows {result['tokens']:11,} tokens  {what:9} {result['seconds']:8.3f} s {memory}")


if __name__ == "__main__":
    main()
