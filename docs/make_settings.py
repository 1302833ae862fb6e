"""Writes settings.md from the settings' schema: `python docs/make_settings.py`. A test checks that it is current."""

import json
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from nemo_rl_lite.config.aliases import MEGATRON_KEYS, OTHER_KEY
from nemo_rl_lite.config.settings import MAY_CHANGE_ON_RESUME, is_under, leaves

FILE = Path(__file__).with_name("settings.md")
OPENING = """# Settings

`docs/make_settings.py` generates this page from `nemo_rl_lite/config/` and `nemo_rl_lite/algorithms/`.

Give a setting as `key=value` on the command line, or as nested keys in a [recipe](layouts.md#your-own-recipes). A
setting that would have no effect in your run is an error. Settings marked * may change when you
[resume](checkpoints.md#what-may-change-on-resume). This command prints the value of every setting, and runs nothing:

```sh
python train.py +recipe=quickstart --cfg job --resolve
```
"""


def choices_of(field: Any) -> list[str]:
    """Returns the values of a `Literal`, which may be part of a union."""
    choices = []
    for annotation in (field.annotation, *get_args(field.annotation)):
        if get_origin(annotation) is Literal:
            choices += [f"`{choice}`" for choice in get_args(annotation)]
    return choices


def table_row(key: str, field: Any) -> str:
    name = f"`{key}`"
    if any(is_under(key, prefix) for prefix in MAY_CHANGE_ON_RESUME):
        name += " *"
    default = json.dumps(field.default).strip('"')
    meaning = " ".join(field.description.split())
    meaning = meaning.replace("|", r"\|")  # a bare one would end the cell, even in backticks
    choices = choices_of(field)
    if key in MEGATRON_KEYS.values():
        return f"| {name} | `{default}` | The same setting as `{OTHER_KEY[key]}`, on either backend. |"
    if choices:
        meaning += f" One of {', '.join(choices)}."
    return f"| {name} | `{default}` | {meaning} |"


def section_of(key: str) -> str:
    return key.partition(".")[0] if "." in key else "Run"


def page() -> str:
    fields = leaves()
    lines = [OPENING]
    for section, keys in groupby(fields, section_of):
        lines += [f"## {section}\n", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [table_row(key, fields[key]) for key in keys]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    FILE.write_text(page(), encoding="utf-8")
