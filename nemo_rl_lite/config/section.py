"""What all groups of settings share."""

import os
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import PydanticCustomError


def _quoted(value: object) -> object:
    if not isinstance(value, str):
        raise PydanticCustomError("quotes", "It must be in quotes, since YAML reads 4:00:00 as the number 14400")
    return value


Count = Annotated[int, Field(ge=1)]
CountOrZero = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
PositiveOrZero = Annotated[float, Field(ge=0)]
Home = Annotated[str, AfterValidator(os.path.expanduser)]
"""A path. No shell expands the `~` of one in a recipe."""
QUOTED = BeforeValidator(_quoted)


class Section(BaseModel):
    """A group of settings. A field's docstring is its description in docs/settings.md."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,  # a folder named 2026
        allow_inf_nan=False,
    )
