"""What all settings models share."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """An immutable block of settings that refuses unknown keys. A field's docstring is its documentation."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)
