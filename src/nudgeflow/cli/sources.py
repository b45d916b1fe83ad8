"""The reading options that the commands which take a file share."""

import argparse

from pydantic import ValidationError

from nudgeflow.config.data import Source
from nudgeflow.config.model import PromptTemplate
from nudgeflow.errors import InputError


def source_of(arguments: argparse.Namespace) -> Source:
    options = {key: getattr(arguments, key, None) for key in ("layout", "encoding", "delimiter", "sheet", "max_row_mb")}
    options["columns"] = dict(pair.partition("=")[::2] for pair in getattr(arguments, "column", ()))
    try:
        return Source(**{key: value for key, value in options.items() if value is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        option = str(fault["loc"][0]).replace("_", "-").removesuffix("s")
        raise InputError(f"--{option} {fault['input']}: {fault['msg']}.") from None


def template_of(arguments: argparse.Namespace) -> PromptTemplate | None:
    text = getattr(arguments, "template", None)
    try:
        return None if text is None else PromptTemplate.parse(text.replace("\\n", "\n"))
    except ValueError as error:
        raise InputError(f"--template: {error}.") from None
