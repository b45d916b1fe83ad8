"""Writes values into params.yaml, and keeps its comments and its order."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import CommentMark
from ruamel.yaml.scalarstring import FoldedScalarString, LiteralScalarString
from ruamel.yaml.tokens import CommentToken

from nudgeflow.config.data import Source
from nudgeflow.config.loading import parse_settings, parse_yaml
from nudgeflow.config.settings import Settings
from nudgeflow.system.files import write_text
from nudgeflow.workspace.repository import Workspace

NULL_TAG = "tag:yaml.org,2002:null"
BLOCK_TEXT = (LiteralScalarString, FoldedScalarString)


class Params:
    """A params.yaml that is being edited. A key is dotted, as for `--set`."""

    def __init__(self, text: bytes = b"") -> None:
        self._yaml = YAML()
        self._yaml.preserve_quotes, self._yaml.width = True, 10_000
        self._yaml.representer.add_representer(type(None), lambda out, _: out.represent_scalar(NULL_TAG, "null"))
        self._yaml.indent(mapping=2, sequence=4, offset=2)
        self._document = self._yaml.load(text.replace(b"\r\n", b"\n")) or CommentedMap()
        _move_comments_to_sections(self._document)

    def set(self, key: str, value: Any, reason: str | None = None) -> None:
        *sections, name = key.split(".")
        section = self._section(sections)
        self._put(section, name, _on_one_line(value))
        if reason:
            section.ca.items.setdefault(name, [None] * 4)[2] = CommentToken(f" # {reason}\n", CommentMark(0))

    def reason(self, key: str) -> str:
        """The comment beside a value."""
        *sections, name = key.split(".")
        section = self._document
        for each in sections:
            section = section.get(each) if isinstance(section, CommentedMap) else None
        comments = section.ca.items.get(name) if isinstance(section, CommentedMap) else None
        return comments[2].value.partition("\n")[0].lstrip("# ") if comments and comments[2] else ""

    def set_source(self, name: str, source: Source) -> None:
        values = source.model_dump(mode="json", exclude_defaults=True)
        sources = self._section(["data", "sources"])
        if not isinstance(sources.get(name), CommentedMap):
            sources[name] = CommentedMap()
        for key in set(sources[name]) - set(values):
            del sources[name][key]
        for key, value in values.items():
            if sources[name].get(key) != value:
                sources[name][key] = CommentedMap(map(_entry, value.items())) if key == "files" else _on_one_line(value)

    def settings(self) -> Settings:
        return parse_settings(parse_yaml(self.text(), "params.yaml"))

    def text(self) -> str:
        text = io.StringIO()
        self._yaml.dump(self._document, text)
        return text.getvalue()

    def _put(self, section: CommentedMap, name: str, value: Any) -> None:
        if section is self._document and name not in section:
            section.yaml_set_comment_before_after_key(name, before="\n")
        section[name] = value

    def _section(self, names: list[str]) -> CommentedMap:
        section = self._document
        for name in names:
            if not isinstance(section.get(name), CommentedMap) or not section[name]:
                self._put(section, name, CommentedMap())
            section = section[name]
        return section


def _move_comments_to_sections(document: CommentedMap) -> None:
    """ruamel hangs what stands above a section on the last key before it, so a key added there would come after."""
    for earlier, section in pairwise(document):
        holder, key = document, earlier
        while isinstance(holder[key], CommentedMap) and holder[key] and not holder[key].fa.flow_style():
            holder, key = holder[key], next(reversed(holder[key]))
        if (comment := holder.ca.items.get(key, [None] * 4)[2]) and not isinstance(holder[key], BLOCK_TEXT):
            beside, _, above = comment.value.partition("\n")
            comment.value = beside + "\n"
            holder.ca.items[key][2] = comment if beside else None
            if above:
                document.ca.items.setdefault(section, [None] * 4)[1] = [CommentToken(above, CommentMark(0))]


def _entry(item: tuple[str, Any]) -> tuple[str, Any]:
    return item[0], _on_one_line(item[1])


def _on_one_line(value: Any) -> Any:
    if not isinstance(value, Mapping | list):
        return value
    node = (
        CommentedMap(map(_entry, value.items()))
        if isinstance(value, Mapping)
        else CommentedSeq(map(_on_one_line, value))
    )
    node.fa.set_flow_style()
    return node


@contextmanager
def editing_params(workspace: Workspace) -> Iterator[Params]:
    """Nothing is written if the result would be invalid."""
    with workspace.lock("params"):
        params = Params(workspace.params.read_bytes())
        before = params.text()
        yield params
        if (text := params.text()) != before:
            params.settings()
            write_text(workspace.params.resolve(), text)
