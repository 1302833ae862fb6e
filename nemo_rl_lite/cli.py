"""The command: `nemo-rl-lite`, or `python train.py` in a checkout."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from nemo_rl_lite.config.compose import Composer
from nemo_rl_lite.config.recipe_text import as_recipe
from nemo_rl_lite.conversion.composer import NemoComposer, composer_for, is_marked_as_ours
from nemo_rl_lite.errors import UserError, exit_status
from nemo_rl_lite.garbage_collector import collect_less_often
from nemo_rl_lite.preflight import make_plan
from nemo_rl_lite.preflight.rules import layout_of
from nemo_rl_lite.preflight.schema import parse_settings

GROUPS = ("algorithm", "model", "parallel", "data", "cluster", "logger")
EXAMPLES = """examples:
  %(prog)s +recipe=quickstart
  %(prog)s algorithm=sft policy.model_name=MODEL data.train.data_path=FILE
  %(prog)s +recipe=NAME dry_run=true
  %(prog)s +recipe=NAME cluster=slurm cluster.num_nodes=2
  %(prog)s -m +recipe=A,B policy.optimizer.lr=1e-5,3e-5
  %(prog)s --config NEMO_RL_CONFIG.yaml cluster.gpus_per_node=2
  %(prog)s convert NEMO_RL_CONFIG.yaml
  %(prog)s eval +recipe=NAME policy.model_name=MODEL_OR_CHECKPOINT --samples 8
  %(prog)s export outputs/NAME/checkpoints/step_100 FOLDER
  %(prog)s doctor"""


def main(arguments: Sequence[str] | None = None) -> int:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if arguments is None:  # this is the command, and no call from a user's program
        collect_less_often()
    words = list(sys.argv[1:] if arguments is None else arguments)
    commands = {"export": _export, "eval": _evaluate, "convert": _convert, "doctor": _doctor}
    if words and words[0] in commands:
        return exit_status(lambda: commands[words[0]](words[1:]))
    return exit_status(lambda: _train(words))


def _train(arguments: Sequence[str]) -> None:
    started = time.time()
    parser = argparse.ArgumentParser(
        description="Post-trains a language model with SFT, DPO, reward modelling, GRPO or distillation.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings, and choices from config groups")
    parser.add_argument("-h", "--help", action="store_true", help="show this")
    parser.add_argument("-m", "--multirun", action="store_true", help="run each combination of key=a,b")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print every setting and run nothing")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: fill in interpolations and the divisor")
    _add_config_options(parser)
    options = parser.parse_intermixed_args(arguments)
    if options.resolve and not options.cfg:
        parser.error("--resolve needs --cfg job")
    composer = composer_for(options.config, options.config_dir)
    if options.help or not arguments:
        parser.epilog = _epilog(composer)
        return parser.print_help()
    points = composer.points(options.overrides, options.multirun)
    if options.cfg:
        return print("---\n".join(_as_yaml(composer, point, options.resolve) for point in points), end="")
    if options.multirun:
        from nemo_rl_lite.launch.sweep.points import sweep

        return sweep(points, composer.settings)
    plan = make_plan(composer.settings(points[0]))
    # Imported only now, so that a mistake shows at once.
    from nemo_rl_lite.driver.run import run
    from nemo_rl_lite.launch.ray.launcher import on_ray
    from nemo_rl_lite.launch.slurm.submit import run_on_slurm

    if plan.settings.cluster.launcher == "slurm":
        return run_on_slurm(plan)
    run(plan, on_ray, started)


def _evaluate(arguments: Sequence[str]) -> None:
    from nemo_rl_lite.driver.eval_scores import EvalOptions
    from nemo_rl_lite.driver.evaluation import evaluate
    from nemo_rl_lite.launch.ray.launcher import on_ray

    parser = _subcommand("eval", "Gives pass@k and the majority's vote of a model or a checkpoint on validation rows.")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for training")
    parser.add_argument("--samples", type=int, default=EvalOptions.samples, help="for each prompt (%(default)s)")
    parser.add_argument("--rows", type=int, help="only the first so many")
    parser.add_argument("--pass-reward", type=float, default=EvalOptions.pass_reward, help="the least that passes (1)")
    _add_config_options(parser)
    options = parser.parse_intermixed_args(arguments)
    composer = composer_for(options.config, options.config_dir)
    [point] = composer.points(options.overrides, sweep=False)
    keys = [override.lstrip("+").partition("=")[0] for override in point]
    evaluate(composer.settings(point), keys, EvalOptions(options.samples, options.rows, options.pass_reward), on_ray)


def _convert(arguments: Sequence[str]) -> None:
    parser = _subcommand("convert", "Prints a NeMo-RL config as a recipe. Needs no model, data or network.")
    parser.add_argument("file", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for training")
    options = parser.parse_intermixed_args(arguments)
    if is_marked_as_ours(options.file):
        raise UserError(f"{options.file} is a recipe of ours already. Run it with --config.")
    composer = NemoComposer(options.file)
    [point] = composer.points(options.overrides, sweep=False)
    print(as_recipe(composer.recipe(point)), end="")


def _export(arguments: Sequence[str]) -> None:
    parser = _subcommand("export", "Writes a checkpoint as a Hugging Face model. Needs no GPU.")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("folder", type=Path, help="new or empty")
    parser.add_argument("--base-model", help="where the starting model is, if the export needs it and it has moved")
    options = parser.parse_args(arguments)
    from nemo_rl_lite.driver.export import export

    export(options.checkpoint, options.folder, options.base_model)
    print(f"The model is in {options.folder}")


def _doctor(arguments: Sequence[str]) -> None:
    description = "Checks the install, and runs each fast path against its plain one. Needs no network."
    _subcommand("doctor", description).parse_args(arguments)
    from nemo_rl_lite.doctor.command import doctor

    doctor()


def _add_config_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="a recipe file, or a config of NeMo-RL's")
    parser.add_argument("-cd", "--config-dir", type=Path, help="a folder with your own recipe/ and other groups")


def _subcommand(name: str, description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"{Path(sys.argv[0]).name} {name}", description=description)


def _as_yaml(composer: Composer, point: list[str], resolve: bool) -> str:
    given = composer.settings(point, resolve)
    settings, issues = parse_settings(given)
    if resolve and not issues and settings.policy.make_sequence_length_divisible_by is None:
        given["policy"]["make_sequence_length_divisible_by"] = layout_of(settings).least_divisor
    return as_recipe(given, is_resolved=resolve)


def _epilog(composer: Composer) -> str:
    recipes = [f"  {name:28}{_description(file)}" for name, file in composer.files("recipe").items()]
    groups = [f"  {group:11}{', '.join(composer.choices(group))}" for group in GROUPS]
    listing = "\n".join(["recipes (+recipe=NAME):", *recipes, "", "config groups (GROUP=NAME):", *groups])
    return f"{listing.replace('%', '%%')}\n\n{EXAMPLES}"


def _description(recipe: Path) -> str:
    """Returns the recipe's first comment after Hydra's header."""
    lines = recipe.read_text(encoding="utf-8-sig").splitlines()
    return next((line.lstrip("# ") for line in lines if line.startswith("#") and "@package" not in line), "")
