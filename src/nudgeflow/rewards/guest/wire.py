"""How values cross between a program and its tests: as JSON, which can carry no behaviour.

A subclass arrives as its plain base, so an overridden `__eq__` stays behind. Anything else stays where it is, and
crosses as a number that stands for it.
"""

import json
import os
from collections import deque
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
FROM_TEXT: dict[str, Any] = {"complex": complex, "Decimal": Decimal, "Fraction": Fraction}
BINARY: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}
TYPES = {kind.__name__: kind for kind in (bool, int, float, str, dict)} | CONTAINERS | FROM_TEXT | BINARY


class Wire:
    """One end of the link. Instances of the classes in `records` cross as copies of their attributes."""

    def __init__(self, fd: int, max_bytes: int, records: dict[str, type], stand_in: Callable[[int], Any]) -> None:
        self._reader = os.fdopen(fd, "rb")
        self._writer = os.fdopen(os.dup(fd), "wb")
        self._max_bytes = max_bytes
        self._records = records
        self._stand_in = stand_in
        self._kept: dict[int, Any] = {}
        self._kept_numbers: dict[int, int] = {}
        self._theirs: dict[int, Any] = {}
        self._their_numbers: dict[int, int] = {}

    def send(self, *message: Any) -> None:
        self._writer.write(json.dumps([self._encode(part) for part in message]).encode() + b"\n")
        self._writer.flush()

    def receive(self) -> list[Any]:
        line = self._reader.readline(self._max_bytes)
        if not line.endswith(b"\n"):
            raise EOFError
        return [self._decode(part) for part in json.loads(line)]

    def _encode(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if id(value) in self._their_numbers:
            return ["yours", self._their_numbers[id(value)]]
        if isinstance(value, type) and value in TYPES.values():
            return ["type", value.__name__]
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            return self._encode(value.tolist())
        if isinstance(value, Mapping):
            return ["dict", [[self._encode(key), self._encode(item)] for key, item in value.items()]]
        for kinds, payload in ((CONTAINERS, self._encode_all), (FROM_TEXT, str), (BINARY, lambda raw: raw.hex())):
            for name, kind in kinds.items():
                if isinstance(value, kind):
                    return [name, payload(value)]
        if type(value).__name__ in self._records and hasattr(value, "__dict__"):
            return ["record", [type(value).__name__, self._encode(vars(value))]]
        number = self._kept_numbers.setdefault(id(value), len(self._kept))
        self._kept[number] = value
        return ["mine", number]

    def _encode_all(self, values: Any) -> list[Any]:
        return [self._encode(value) for value in values]

    def _decode(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        tag, payload = data
        if tag == "yours":
            return self._kept[payload]
        if tag == "mine":
            if payload not in self._theirs:
                self._theirs[payload] = self._stand_in(payload)
                self._their_numbers[id(self._theirs[payload])] = payload
            return self._theirs[payload]
        if tag == "type":
            return TYPES[payload]
        if tag == "dict":
            return {self._decode(key): self._decode(item) for key, item in payload}
        if tag == "record":
            record: Any = object.__new__(self._records[payload[0]])
            # An attribute may not shadow a method, which the tests may rely on.
            fields = self._decode(payload[1]).items()
            vars(record).update({name: item for name, item in fields if not callable(getattr(record, name, None))})
            return record
        if tag in CONTAINERS:
            return CONTAINERS[tag]([self._decode(item) for item in payload])
        return BINARY[tag].fromhex(payload) if tag in BINARY else FROM_TEXT[tag](payload)
