"""Reads the JSON files of a checkpoint, with errors that name the file and the key."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

_REQUIRED: Any = object()


def one_of(options: Iterable[object]) -> str:
    *others, last = map(str, options)
    return f"{', '.join(others)} or {last}" if others else last


@dataclasses.dataclass(frozen=True)
class Settings:
    """A JSON object. A key that holds null counts as absent."""

    values: Mapping[str, Any]
    source: str

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> "Settings":
        if optional and not path.exists():
            return cls({}, str(path))
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return cls(values, str(path))

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.source}: {message}")

    def get[T](self, key: str, kind: type[T], default: T = _REQUIRED) -> T:
        value = self.values.get(key)
        if value is None:
            if default is _REQUIRED:
                raise self.error(f"{key} is missing")
            return default
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise self.error(f"{key} must be of type {kind.__name__}, not {value!r}")
        return value

    def positive[T: (int, float)](
        self, key: str, kind: type[T], default: T = _REQUIRED, most: float = math.inf
    ) -> T:
        value = self.get(key, kind, default)
        if not 0 < value < math.inf:
            raise self.error(f"{key} must be positive, not {value}")
        if value > most:
            raise self.error(f"{key} must be at most {most}, not {value}")
        return value

    def sizes(self, key: str, default: list[int], most: int = 64) -> tuple[int, ...]:
        values = self.get(key, list, default)
        if not 0 < len(values) <= most or not all(type(n) is int and n > 0 for n in values):
            raise self.error(f"{key} must list 1 to {most} positive integers, not {values!r:.80}")
        return tuple(values)

    def require(self, **values: Any) -> None:
        """Refuses any other value for options that are supported only at these defaults."""
        for key, value in values.items():
            if (given := self.get(key, type(value), value)) != value:
                raise self.error(f"{key} {given!r} is not supported; it must be {value!r}")

    def choice[T](self, key: str, options: Mapping[str, T], default: str = _REQUIRED) -> T:
        name = self.get(key, str, default)
        if name.lower() not in options:
            raise self.error(f"{key} {name!r} is not supported; it must be {one_of(options)}")
        return options[name.lower()]

    def refuse(self, *keys: str) -> None:
        """Refuses these options unless they are off or empty."""
        for key in keys:
            if self.values.get(key):
                raise self.error(f"{key} is not supported")

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        given = {key: value for key, value in self.values.items() if value is not None}
        return Settings({**defaults, **given}, self.source)

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, dict, {}), f"{self.source}, {key}")
