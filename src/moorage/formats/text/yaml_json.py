"""YAML and JSON, read as text: `007`, `no` and `1.10` stay what was typed.

YAML is built from the parser's events. That is where a key given twice can still be seen, and where
an alias bomb can be measured before anything walks it.
"""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import yaml

from moorage.formats.text.document import Document, FileError, file_error
from moorage.formats.wire import unique_keys
from moorage.model.errors import FieldPath, InvalidInput
from moorage.model.fields import quote

MAX_DEPTH = 64
MAX_ALIASED = 1_000_000  # values that aliases may repeat, beyond...
ALIASED_PER_VALUE = 50  # ...this many for each value that is written out

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = ("~", "null", "Null", "NULL")
_ALWAYS_TEXT = ("name", "node")
_PLAIN_TAGS = {None, "!"} | {
    f"tag:yaml.org,2002:{tag}" for tag in ("str", "int", "float", "bool", "null", "map", "seq")
}


def read_yaml_documents(
    name: str, text: str, *, last_key_wins: bool = True
) -> list[tuple[int, Any]]:
    """Each document that is not empty, after its line."""
    try:
        return _Builder(name, text, last_key_wins).documents()
    except yaml.MarkedYAMLError as error:
        line = min(error.problem_mark.line + 1, _last_line(text)) if error.problem_mark else None
        raise file_error(name, line, _yaml_problem(error, text, line)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
        raise file_error(name, line, "has a control character; remove it") from None


def read_yaml(name: str, text: str) -> Document:
    documents = read_yaml_documents(name, text, last_key_wins=False)
    if not documents:
        raise file_error(name, None, "is empty")
    if len(documents) > 1:
        raise file_error(name, documents[1][0], "a second YAML document starts; join them into one")
    return Document(name, documents[0][1], partial(_locate, name, text))


def read_json(name: str, text: str) -> Document:
    try:
        data = json.loads(
            text, object_pairs_hook=unique_keys, parse_int=str, parse_float=str, parse_constant=str
        )
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        fix = "the file looks cut off" if cut else "look for a comment, or a comma too many or few"
        cause = f"not valid JSON at column {error.colno}: {error.msg.lower()}; {fix}"
        raise file_error(name, min(error.lineno, _last_line(text)), cause) from None
    except (RecursionError, InvalidInput) as error:
        # JSON is also YAML, and that reader knows its line.
        read_yaml(name, text.replace("\t", " "))
        raise file_error(name, None, str(error)) from None
    return Document(name, data, lambda error: _locate(name, text.replace("\t", " "), error))


def _last_line(text: str) -> int:
    return text.rstrip().count("\n") + 1


def _yaml_problem(error: yaml.MarkedYAMLError, text: str, line: int | None) -> str:
    fix = "check the indentation, brackets and quotes"
    if error.problem_mark is not None and error.problem_mark.index >= len(text.rstrip()):
        fix = "the file looks cut off, or a bracket or quote is not closed"
    elif line and text.split("\n", line)[line - 1].lstrip(" ").startswith("\t"):
        fix = "indent with spaces, not tabs"
    start = error.context_mark.line + 1 if error.context_mark else line
    context = f" ({error.context} from line {start})" if start != line else ""
    return f"not valid YAML: {error.problem}{context}; {fix}"


class _Builder:
    def __init__(self, name: str, text: str, last_key_wins: bool) -> None:
        self._name, self._last_key_wins = name, last_key_wins
        self._events: Iterator[Any] = yaml.parse(text, _LOADER)
        self._anchors: dict[str, tuple[Any, int]] = {}  # each with its size, once expanded
        self._written = 0
        self._aliased = 0

    def documents(self) -> list[tuple[int, Any]]:
        """Each document that is not empty, with its line."""
        found = [
            (_line(event), self._value(next(self._events), (), 0))
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        return [(line, data) for line, data in found if data not in ("", None)]

    def _value(self, event: Any, keys: tuple[str, ...], depth: int) -> Any:
        """`keys` are the one or two that lead here."""
        is_secret = keys[-2:-1] == ("env",)
        if isinstance(event, yaml.AliasEvent):
            if is_secret and event.anchor not in self._anchors:
                raise self._error(event, "the value is read as a YAML alias; put it in quotes")
            return self._alias(event)
        if event.tag not in _PLAIN_TAGS:
            what = "the value" if is_secret else quote(event.tag)
            raise self._error(event, f"{what} is read as a YAML tag; put it in quotes")
        if depth > MAX_DEPTH:
            raise self._error(event, f"nested deeper than the limit of {MAX_DEPTH}")
        before = self._written + self._aliased
        self._written += 1
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = None if _is_null(event, keys) else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [
                self._value(item, (), depth + 1) for item in self._until(yaml.SequenceEndEvent)
            ]
        else:
            value = self._mapping(keys[-1:], depth + 1)
        if event.anchor is not None:
            self._anchors[event.anchor] = value, self._written + self._aliased - before
        return value

    def _mapping(self, outer: tuple[str, ...], depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._until(yaml.MappingEndEvent):
            key = self._value(event, (), depth)
            if not isinstance(key, str):
                raise self._error(event, "a key must be text; check the brackets")
            if key in own and not self._last_key_wins:
                raise self._error(event, f"{quote(key)} is given twice; keep one")
            value = self._value(next(self._events), (*outer, key), depth)
            if key != "<<" or getattr(event, "style", None):
                own[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise self._error(event, "<< merges mappings only; give it one, such as *base")
                merged = source | merged
        return merged | own if merged else own

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise self._error(event, f"*{event.anchor} has no &{event.anchor} that ends before it")
        value, size = self._anchors[event.anchor]
        self._aliased += size
        if self._aliased > MAX_ALIASED + ALIASED_PER_VALUE * self._written:
            raise self._error(
                event, f"aliases expand past the limit of {MAX_ALIASED:,} values; repeat with count"
            )
        return value

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _error(self, event: Any, cause: str) -> FileError:
        return file_error(self._name, _line(event), cause)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _is_null(event: yaml.ScalarEvent, keys: tuple[str, ...]) -> bool:
    """`null` leaves a field out. A name, a label's value or an item of a list is just that word."""
    if event.style or event.value not in _NULLS or not keys:
        return False
    return keys[-1] not in _ALWAYS_TEXT and keys[:-1] not in (("labels",), ("selector",), ("env",))


def _locate(name: str, text: str, error: InvalidInput) -> FileError:
    return file_error(name, _line_of(text, error.path), str(error))


def _line_of(text: str, path: FieldPath) -> int:
    """The line of the value at `path`, or of the nearest one around it.

    Only an error needs a line, so the file is parsed again rather than every line remembered.
    """
    line = 1
    try:
        events: Iterator[Any] = yaml.parse(text, _LOADER)
        event = next(item for item in events if isinstance(item, yaml.NodeEvent))
        for step in path:
            if not isinstance(event, yaml.CollectionStartEvent):
                break
            keyed, index = isinstance(event, yaml.MappingStartEvent), 0
            while True:
                start = next(events)
                if isinstance(start, yaml.CollectionEndEvent):
                    return line
                event = next(events) if keyed else start
                if step == (getattr(start, "value", None) if keyed else index):
                    line = _line(start)
                    break
                _skip(event, events)
                index += 1
    except yaml.YAMLError:  # some JSON is not quite YAML
        pass
    return line


def _skip(event: Any, events: Iterator[Any]) -> None:
    depth = int(isinstance(event, yaml.CollectionStartEvent))
    while depth:
        event = next(events)
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
