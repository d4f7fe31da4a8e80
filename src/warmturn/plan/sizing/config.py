"""A config's fields, each checked as it is read. Importing `transformers` would take seconds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from warmturn.errors import SetupError

T = TypeVar("T")


@dataclass(frozen=True)
class ConfigFields:
    """The fields of a `config.json`, each checked as it is read.

    Where a method takes several names, they spell one field, and the first that is set wins.
    """

    fields: Mapping[str, Any]

    def __or__(self, fields: Mapping[str, Any]) -> "ConfigFields":
        return ConfigFields({**self.fields, **fields})

    def get(self, *names: str) -> Any:
        return self.fields.get(self._spelling(names))

    def has(self, *names: str) -> bool:
        return self.get(*names) is not None

    def size(self, *names: str, least: int = 1, most: int = 2**40) -> int:
        value = self.get(*names)
        if type(value) is not int or value < least:
            raise self.error(self._spelling(names), f"must be a whole number, {least} or more")
        if value > most:
            raise self.error(self._spelling(names), f"must be {most} or less")
        return value

    def layer_count(self) -> int:
        return self.size("num_hidden_layers", most=10_000)

    def flag(self, name: str) -> bool:
        if not isinstance(self.get(name), bool | None):
            raise self.error(name, "must be true or false")
        return bool(self.get(name))

    def section(self, *names: str) -> "ConfigFields":
        """Returns a nested object, which is empty if the field is not set."""
        if not isinstance(self.get(*names), dict | None):
            raise self.error(self._spelling(names), "must be an object")
        return ConfigFields(self.get(*names) or {})

    def each(self, name: str, kind: type[T]) -> list[T]:
        values = self.get(name)
        if not isinstance(values, list) or any(type(value) is not kind for value in values):
            raise self.error(name, f"must be a list of {kind.__name__}")
        return values

    def decode(self, name: str, meanings: Mapping[Any, T]) -> list[T]:
        """The meaning of each entry of a list, or of each letter of a string."""
        if not isinstance(codes := self.get(name), list | str):
            raise self.error(name, "must have an entry for each layer")
        for code in codes:
            if not isinstance(code, int | str) or code not in meanings:
                raise SetupError(f"the config's {name} has the unknown entry {code!r}")
        return [meanings[code] for code in codes]

    def require(self, name: str, *allowed: object) -> None:
        """Refuses the field unless it is absent, null or one of the allowed values."""
        if self.has(name) and self.get(name) not in allowed:
            raise self.error(name, "is not supported")

    def error(self, name: str, problem: str) -> SetupError:
        if not self.has(name):
            return SetupError(f"the config has no {name}")
        return SetupError(f"the config's {name}={self.get(name)!r:.80} {problem}")

    def _spelling(self, names: tuple[str, ...]) -> str:
        return next((name for name in names if self.fields.get(name) is not None), names[-1])
