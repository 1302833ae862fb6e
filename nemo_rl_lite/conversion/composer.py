"""Composes a run's settings from a file that `--config` names, be it a recipe of ours or a config of NeMo-RL's."""

import sys
from collections.abc import Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from nemo_rl_lite.config.aliases import OTHER_KEY, is_given
from nemo_rl_lite.config.compose import Composer, key_and_value
from nemo_rl_lite.config.nemo_rl_keys import ALGORITHM_SECTIONS, entry_of
from nemo_rl_lite.config.recipe_text import HEADER, escaped
from nemo_rl_lite.config.settings import Settings, is_under, leaves, nested
from nemo_rl_lite.conversion.algorithm import check_iterations
from nemo_rl_lite.conversion.draft import Draft
from nemo_rl_lite.conversion.fates import convert, is_only_ours
from nemo_rl_lite.conversion.files import leaves_of, read_alone
from nemo_rl_lite.conversion.nemo_config import NemoConfig
from nemo_rl_lite.conversion.policy import DIVISOR
from nemo_rl_lite.conversion.remarks import remarks_on
from nemo_rl_lite.errors import SettingsError, UserError
from nemo_rl_lite.planning.layout import round_up
from nemo_rl_lite.preflight import rules
from nemo_rl_lite.preflight.backend_choice import choose_backend
from nemo_rl_lite.preflight.schema import parse_settings
from nemo_rl_lite.preflight.unused_settings import check_unused


def composer_for(file: Path | None, config_dir: Path | None) -> Composer:
    if not file:
        return Composer(config_dir)
    if file.is_dir() and not config_dir:  # with a folder, --config is short for --config-dir
        return Composer(file)
    return RecipeFileComposer(file, config_dir) if _is_our_recipe(file) else NemoComposer(file, config_dir)


def is_marked_as_ours(file: Path) -> bool:
    return "algorithm" in read_alone(file) or HEADER in file.read_text(encoding="utf-8-sig")


def _is_our_recipe(file: Path) -> bool:
    if is_marked_as_ours(file):
        return True
    content = read_alone(file)
    if defaults := content.pop("defaults", None):
        return not isinstance(defaults, str) and not all(isinstance(parent, str) for parent in defaults)
    if any(entry_of(key) and key not in leaves() for key, _ in leaves_of(content)):
        return False
    return "output_dir" in content or content.keys().isdisjoint(ALGORITHM_SECTIONS)


class RecipeFileComposer(Composer):
    """The file takes the place of `+recipe=NAME`."""

    def __init__(self, file: Path, config_dir: Path | None) -> None:
        super().__init__(config_dir)
        self.file = file
        if file.absolute().parent.name == "recipe":  # its defaults may name its neighbours
            self.folders.append(file.absolute().parent.parent)

    def settings(self, point: Sequence[str], resolve: bool = True) -> dict[str, Any]:
        recipe = read_alone(self.file)
        for key in _keys_of_groups(self, point):
            if is_given(recipe, key):
                *sections, name = key.split(".")
                del reduce(getitem, sections, recipe)[name]
        return self.with_recipe(recipe, self.file.stem, point, resolve)


class NemoComposer(Composer):
    """NeMo-RL's keys on the command line go into the file before it is converted. Ours apply afterwards."""

    def __init__(self, file: Path, config_dir: Path | None = None) -> None:
        super().__init__(config_dir)
        self.file = file
        self._said: set[str] = set()

    def settings(self, point: Sequence[str], resolve: bool = True) -> dict[str, Any]:
        draft, given = self._converted(point)
        if draft.refused_with_experts and _has_experts(given):
            for key, why in draft.refused_with_experts.items():
                draft.refuse(key, why)
            draft.raise_if_refused()
        return given

    def recipe(self, point: Sequence[str]) -> dict[str, Any]:
        """Returns only the settings that the file or the command line gives. Checks all that needs no model or data."""
        draft, given = self._converted(point)
        settings, issues = parse_settings(given)
        if issues := issues or list(rules.check_settings(settings)):
            raise SettingsError(issues)
        defaults = dict(leaves_of(super().settings([])))
        values = dict(leaves_of(given))
        return nested(
            {key: value for key, value in values.items() if key in draft.settings or value != defaults.get(key)}
        )

    def _converted(self, point: Sequence[str]) -> tuple[Draft, dict[str, Any]]:
        typed = {override: key_and_value(override) for override in point}
        groups = _groups_in(point)
        if "algorithm" in groups:
            raise UserError(f"{self.file} says which algorithm it is for. Leave out algorithm={groups['algorithm']}.")
        ours = [override for override, (key, _) in typed.items() if key in groups or is_only_ours(key)]
        theirs = dict(pair for override, pair in typed.items() if override not in ours)
        draft = convert(NemoConfig(self.file, theirs))
        also_typed = {key: value for key, value in draft.settings.items() if key in theirs}
        draft.settings = _without(draft.settings, _keys_of_groups(self, point)) | also_typed

        typed_as_ours = [typed[override][0] for override in ours]
        typed_as_ours += [OTHER_KEY[key] for key in typed_as_ours if key in OTHER_KEY]
        without_effect: list[str] = []
        while True:
            given = self.with_recipe(escaped(nested(draft.settings)), self.file.stem, ours)
            settings, _ = parse_settings(given)
            idle = [issue.key for issue in check_unused(settings) if issue.key not in typed_as_ours]
            dropped = [key for key in draft.settings if any(is_under(key, setting) for setting in idle)]
            if not dropped:
                break
            draft.settings = _without(draft.settings, dropped)
            without_effect += dropped
        check_iterations(draft, settings)
        given["policy"][DIVISOR.removeprefix("policy.")] = _divisor(draft, settings, given)
        for remark in remarks_on(draft, without_effect):
            if remark not in self._said:  # a sweep's points share most of them
                print(remark, file=sys.stderr)
            self._said.add(remark)
        return draft, given


def _groups_in(point: Sequence[str]) -> dict[str, str]:
    return dict(key_and_value(override) for override in point if not override.startswith("++"))


def _keys_of_groups(composer: Composer, point: Sequence[str]) -> list[str]:
    """Returns what the typed config groups set. A recipe would win over them, so these keys are taken out of it."""
    keys = []
    for group, choice in _groups_in(point).items():
        file = composer.files(group).get(choice)
        keys += [key for key, _ in leaves_of(read_alone(file)) if key != "defaults"] if file else [group]
        if group == "data":
            keys += ["data.train", "data.validation"]
    return keys


def _without(settings: dict[str, Any], prefixes: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not any(is_under(key, prefix) for prefix in prefixes)}


def _has_experts(given: dict[str, Any]) -> bool:
    """A model that cannot be read is left to preflight."""
    model = choose_backend(parse_settings(given)[0]).architecture
    return bool(model and model.experts)


def _divisor(draft: Draft, settings: Settings, given: dict[str, Any]) -> Any:
    layout = rules.layout_of(settings)
    written = given["policy"][DIVISOR.removeprefix("policy.")]
    if written is not None and written != settings.at(DIVISOR):
        return written  # it is malformed, which the schema will say
    divisor = round_up(written or 1, layout.least_divisor)
    if written and divisor != written:
        rule = f"(2*CP if CP > 1 else 1) * (TP if SP else 1) = {layout.divisor_derivation} = {layout.least_divisor}"
        draft.remarks.append(f"{DIVISOR} is raised from {written} to {divisor}. It must be a multiple of {rule}.")
    return divisor
