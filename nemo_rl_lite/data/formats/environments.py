"""Which environment plays a row, and what is kept of the row to start an episode."""

from dataclasses import dataclass
from typing import Any

from nemo_rl_lite.data.row import Row
from nemo_rl_lite.data.sources import Source
from nemo_rl_lite.errors import UserError

COLUMN = "environment"
RENDERED_FIELDS = ("system", "variables", "template_flags", "history")
"""Those of a `Row` that decide its tokens beside the prompt."""


@dataclass(frozen=True)
class EnvironmentNeeds:
    """What one environment asks of its rows."""

    tools: list[dict[str, Any]]
    """The schemas that its prompts show, with those of `env.tools`. Empty if it has no tool of its own."""
    columns: list[str]
    """The arguments of its `reset` that have no default."""


def environment_of(values: dict[str, Any], source: Source) -> str | None:
    names = list(source.env.environments)
    if not source.env.names_environments:
        return names[0] if names else None
    name = values.get(COLUMN) or source.env_name
    if name is None and len(names) == 1:
        return names[0]
    if name is None:
        raise UserError(
            f"The row has no {COLUMN!r} column to choose among {', '.join(names)}. "
            f"Add one, or set data.{source.role}.env_name."
        )
    if name not in names:
        raise UserError(f"The row's environment is {name!r:.80}, and env.environment has only {', '.join(names)}.")
    return name


def show_tools(row: Row, needs: EnvironmentNeeds) -> None:
    """Adds the environment's tools to those that the row has itself."""
    if needs.tools:
        own = row.variables.get("tools", [])
        own_names = {tool.get("function", tool).get("name") for tool in own}
        row.variables["tools"] = own + [tool for tool in needs.tools if tool["function"]["name"] not in own_names]


def episode_start(row: Row, values: dict[str, Any], source: Source, needs: EnvironmentNeeds | None) -> dict[str, Any]:
    """Returns `Prompt.start`. It is stored in the cache, so it holds plain values only."""
    given = {"prompt": row.prompt} | row.columns | values
    if source.env.names_environments:
        given.pop(COLUMN, None)
    for name in needs.columns if needs else ():
        if name not in given:
            raise UserError(f"The reset of {row.environment} needs {name!r}, and the row has {list(given)!r:.300}.")
    rendered = {name: getattr(row, name) for name in RENDERED_FIELDS}
    return {"environment": row.environment, "row": given, "rendered": rendered}
