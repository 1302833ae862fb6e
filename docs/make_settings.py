"""Writes settings.md from the schema: `python docs/make_settings.py`. A test holds the two together."""

import json
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from nemo_rl_lite.config.settings import MAY_CHANGE_ON_RESUME, is_under, leaves

FILE = Path(__file__).with_name("settings.md")
OPENING = """# Settings

Generated from `nemo_rl_lite/settings` by `docs/make_settings.py`.

Write `key=value` on the command line, or nest the keys in a recipe. `--cfg job --resolve` prints them all. A setting
that would have no effect in your run is refused. Those marked * may change on [resume](checkpoints.md).
"""


def row(key: str, field: Any) -> str:
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [f"`{choice}`" for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    meaning = " ".join(field.description.split()) + (f" One of {', '.join(choices)}." if choices else "")
    mark = " *" if any(is_under(key, prefix) for prefix in MAY_CHANGE_ON_RESUME) else ""
    return f"| `{key}`{mark} | `{json.dumps(field.default).strip('"')}` | {meaning} |"


def page() -> str:
    lines = [OPENING]
    for section, fields in groupby(
        leaves().items(), lambda item: item[0].partition(".")[0] if "." in item[0] else "Run"
    ):
        lines += [
            f"## {section}\n",
            "| Key | Default | Meaning |",
            "|---|---|---|",
            *(row(*item) for item in fields),
            "",
        ]
    return "\n".join(lines)


if __name__ == "__main__":
    FILE.write_text(page(), encoding="utf-8")
