"""Unknown keys, wrong types, values out of range, and settings that have two keys."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from nemo_rl_lite.config.aliases import MEGATRON_KEYS, is_given, unwritten_keys
from nemo_rl_lite.config.data import as_one_source
from nemo_rl_lite.config.nemo_rl_keys import Fate, entry_of
from nemo_rl_lite.config.settings import Settings, leaves
from nemo_rl_lite.errors import ConfigIssue


def parse_settings(given: Mapping[str, Any]) -> tuple[Settings, list[ConfigIssue]]:
    """A wrong value gives way to its default, so that the other checks can still run."""
    given = copy.deepcopy(dict(given))
    issues: dict[str, ConfigIssue] = {}
    data = given.get("data")
    if isinstance(data, dict):
        data |= {role: as_one_source(data[role]) for role in ("train", "validation") if role in data}
    while True:
        try:
            settings = Settings.model_validate(given)
            break
        except ValidationError as error:
            for problem in error.errors():
                path = _path_of_setting(problem["loc"])
                key = ".".join(map(str, path))
                if key in issues:
                    continue
                value = _pop(given, path)
                is_unknown = problem["type"] in ("extra_forbidden", "invalid_key")
                issues[key] = _unknown(key, value) if is_unknown else _invalid(key, value, problem)
    settings = settings.with_values({other: settings.at(key) for other, key in unwritten_keys(given).items()})
    for key, other in MEGATRON_KEYS.items():
        if settings.at(key) != settings.at(other):
            rule = f"It is the same setting as {other}, which is {settings.at(other)}."
            issues[key] = ConfigIssue(key, settings.at(key), rule, "leave one of them out.")
    return settings, list(issues.values())


def as_typed(issue: ConfigIssue, given: Mapping[str, Any]) -> ConfigIssue:
    """Returns the issue under Megatron's key for its setting, if that is the one that was given."""
    if issue.key not in MEGATRON_KEYS or is_given(given, issue.key):
        return issue
    typed = MEGATRON_KEYS[issue.key]
    return replace(issue, key=typed, fix=issue.fix.replace(issue.key, typed))


def _path_of_setting(location: tuple[Any, ...]) -> tuple[Any, ...]:
    """Cuts off what Pydantic adds after a setting's own name: list indices and the members of a union."""
    fields = leaves()
    for depth in range(len(location)):
        if ".".join(map(str, location[:depth])) in fields:
            return location[:depth]
    return location


def _pop(nested: dict[Any, Any], path: tuple[Any, ...]) -> Any:
    for part in path[:-1]:
        nested = nested[part]
    return nested.pop(path[-1])


def _unknown(key: str, value: Any) -> ConfigIssue:
    while isinstance(value, dict) and len(value) == 1:
        [(name, value)] = value.items()
        key = f"{key}.{name}"
    entry = entry_of(key)
    if entry is None:
        return ConfigIssue(key, value, "There is no such setting.", f"did you mean {nearest_key(key)}?")
    rule = f"There is no such setting. It is NeMo-RL's, and is {entry.fate} here. {entry.note}"
    if entry.fate is not Fate.TRANSLATED:
        return ConfigIssue(key, value, rule, "leave it out.")
    ours = entry.to.replace("ALGORITHM", key.partition(".")[0]) if entry.to else nearest_key(key)
    return ConfigIssue(key, value, rule, f"see {ours}, or run NeMo-RL's whole file with --config.")


def nearest_key(key: str) -> str:
    keys = list(leaves())
    section, _, name = key.rpartition(".")
    siblings = {other.rpartition(".")[2]: other for other in keys if other.rpartition(".")[0] == section}
    if namesakes := [other for other in keys if other.rpartition(".")[2] == name]:
        return get_close_matches(key, namesakes, 1, 0)[0]
    if close := get_close_matches(name, siblings, 1):
        return siblings[close[0]]
    return get_close_matches(key, keys, 1, 0)[0]


def _invalid(key: str, value: Any, problem: Mapping[str, Any]) -> ConfigIssue:
    field = leaves().get(key)
    if field is None:
        example = next(other for other in leaves() if other.startswith(f"{key}."))
        return ConfigIssue(key, value, "This is a group of settings.", f"set one of them, such as {example}.")
    limits = problem.get("ctx", {})
    working = limits.get("ge", limits.get("le")) if field.default is None else field.default
    if choices := get_close_matches(str(value), limits.get("expected", "").split("'")[1::2], 1):
        working = choices[0]
    if working is None:
        working = "null"
    elif isinstance(working, bool):
        working = str(working).lower()
    rule = problem["msg"].replace("Input should", "It must") + "."
    return ConfigIssue(key, value, rule, f"{key}={working}")
