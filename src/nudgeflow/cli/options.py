"""The options that several commands share, and how their values are read."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from cyclopts import Parameter, Token
from pydantic import ValidationError

from nudgeflow.config.data import Source
from nudgeflow.config.loading import parse_settings, read_params
from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.workspace.repository import Workspace


def _number(kind: type, tokens: Sequence[Token]) -> Any:
    """Cyclopts' own conversion would round 2.5 to 2, and read `none` as no value."""
    try:
        return kind(tokens[0].value)
    except ValueError:
        raise ValueError(f"Give a {'whole ' if kind is int else ''}number.") from None


def _refuse_option(_: type, text: str | None) -> None:
    if text and re.match(r"--[a-z][a-z-]*(=|$)", text):
        raise ValueError("That is an option, so the value is missing.")


NUMBER = Parameter(converter=_number, metavar="N")
TEXT = Parameter(allow_leading_hyphen=True, validator=_refuse_option, metavar="TEXT")  # it may begin with a dash
AT_LEAST_ONE = Parameter(required=True)

Port = Annotated[int | None, NUMBER]
Json = Annotated[bool, Parameter(name="--json", help="Print one JSON value.")]
Overrides = Annotated[
    Sequence[str],
    Parameter(
        name="--set",
        metavar="KEY=YAML",
        help="Override params.yaml this once, as in data.train=mine or rl.phases.-1.steps=50. May be repeated.",
    ),
]


@Parameter(name="*", group="Reading options, as in data.sources.NAME; inferred when left out")
@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    """How to read a file of rows.

    Args:
        column: A column's role, such as prompt=task, answer=team, context=notes or unused=id. May be repeated.
        layout: Such as gsm8k or mbpp.
        encoding: Such as cp1251.
        delimiter: The character between cells.
        sheet: The worksheet of an xlsx file.
        option_naming: How an answer names its option: letter, text, from-0 or from-1.
        max_row_mb: The size of the largest row.
    """

    column: Annotated[Sequence[str], Parameter(metavar="ROLE=COLUMN")] = ()
    layout: str | None = None
    encoding: str | None = None
    delimiter: Annotated[str | None, TEXT] = None
    sheet: Annotated[str | None, TEXT] = None
    option_naming: str | None = None
    max_row_mb: Annotated[int | None, NUMBER] = None

    def source(self) -> Source:
        options = {key: value for key, value in asdict(self).items() if value is not None}
        roles = defaultdict(list)
        for role, _, column in (pair.partition("=") for pair in options.pop("column")):
            roles[role].append(column)
        options["columns"] = {role: named if len(named) > 1 else named[0] for role, named in roles.items()}
        try:
            return Source(**options)
        except ValidationError as error:
            fault = error.errors()[0]
            option = str(fault["loc"][0]).replace("_", "-").removesuffix("s")
            raise InputError(f"--{option} {fault['input']}: {fault['msg']}.") from None


DETECT = ReadingOptions()


def load_settings(workspace: Workspace, overrides: Sequence[str] = ()) -> Settings:
    """params.yaml with the values of `--set`."""
    return parse_settings(read_params(workspace.params, overrides))


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def check_endpoints(urls: Sequence[str], key_variables: Sequence[str]) -> None:
    """No message quotes what could be a key."""
    if any(re.search("[@?#]", url) for url in urls):
        raise InputError("A URL must be the API's base, such as https://HOST/v1. For a key, use --api-key-variable.")
    if not all(os.environ.get(variable, "").strip() for variable in key_variables):
        raise InputError(
            "--api-key-variable names no variable that is set. Export the key, and give its variable's name."
        )
