"""Reads a JSON config with its types checked, so that each error names the key at fault."""

import re
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tpu_moe.shapes import config_count

REQUIRED: Any = object()


class Fields:
    """A JSON object. A getter's `default` stands for a key that is absent or null."""

    def __init__(self, values: Mapping[str, Any], path: str = "", fallback: "Fields | None" = None) -> None:
        self.values = values
        self.path = path  # the object's own key, such as "quantization_config.dynamic"
        self._fallback = fallback

    def __iter__(self) -> Iterator[str]:
        return iter(self.values)

    def over(self, fallback: "Fields") -> "Fields":
        """These fields, with those of `fallback` for the keys that they lack."""
        nearer = fallback if self._fallback is None else self._fallback.over(fallback)
        return Fields(self.values, self.path, nearer)

    def without_nulls(self) -> "Fields":
        """For use with `over`, where a null would hide the fallback's value."""
        return Fields({name: value for name, value in self.values.items() if value is not None}, self.path)

    def first(self, *names: str) -> str:
        """Which of a field's names has a value. Overrides come first, and then the order of `names`."""
        for fields in self._layers():
            for name in names:
                if fields.values.get(name) is not None:
                    return name
        return names[0]

    def get(self, name: str) -> Any:
        return self._owner(name).values.get(name)

    def key(self, name: str) -> str:
        """The field's whole path, for messages."""
        path = self._owner(name).path
        return f"{path}.{name}" if path else name

    def error(self, name: str, fix: str) -> ValueError:
        values = self._owner(name).values
        fault = f"is {values[name]!r:.100}" if name in values else "is missing"
        return ValueError(f"the config's {self.key(name)} {fault}; {fix}")

    def refuse(self, *names: str, because: str) -> None:
        """Raises if any of these fields is set to anything but null, false or empty."""
        for name in names:
            if not (self.get(name) is False or self.get(name) in (None, {}, [])):
                raise self.error(name, because)

    def count(self, name: str, default: Any = REQUIRED, *, at_least: int = 1) -> int:
        value = self._typed(name, default, (int,), f"an integer, {at_least} or more")
        return value if self.get(name) is None else config_count(self.key(name), value, at_least=at_least)

    def number(self, name: str, default: Any = REQUIRED) -> float:
        value = self._typed(name, default, (int, float), "a number")
        if not abs(value) <= sys.float_info.max:
            raise self.error(name, "write a finite number")
        return float(value)

    def positive(self, name: str) -> float:
        if (value := self.number(name)) <= 0:
            raise self.error(name, "write a positive number")
        return value

    def flag(self, name: str, default: bool) -> bool:
        return self._typed(name, default, (bool,), "true or false")

    def text(self, name: str, default: Any = REQUIRED) -> str:
        return self._typed(name, default, (str,), "a string")

    def choice(self, name: str, options: Collection[str]) -> str:
        if not isinstance(value := self.get(name), str) or value not in options:
            raise self.error(name, f"use one of {', '.join(map(repr, options))}")
        return value

    def list_of(self, name: str, kind: type, default: Any = ()) -> list[Any]:
        wanted = f"a list of {({str: 'strings', int: 'integers', list: 'lists', dict: 'objects'})[kind]}"
        items = list(self._typed(name, default, (list,), wanted))
        if any(type(item) is not kind for item in items):
            raise self.error(name, f"write {wanted}")
        return items

    def child(self, name: str, default: Any = None) -> "Fields":
        """A nested object; an empty one if there is none and it is not `REQUIRED`."""
        return Fields(self._typed(name, default, (dict,), "an object") or {}, self.key(name))

    def regex(self, name: str, pattern: str) -> re.Pattern[str]:
        """Compiles a pattern that came from the field `name`."""
        try:
            return re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise self.error(name, f"correct its regular expression ({error})") from error

    def _typed(self, name: str, default: Any, kinds: tuple[type, ...], wanted: str) -> Any:
        value = self.get(name)
        if value is None and default is not REQUIRED:
            return default
        if type(value) not in kinds:  # isinstance would take true for an integer
            raise self.error(name, f"write {wanted}")
        return value

    def _layers(self) -> list["Fields"]:
        return [self] if self._fallback is None else [self, *self._fallback._layers()]

    def _owner(self, name: str) -> "Fields":
        layers = self._layers()
        return next((fields for fields in layers if name in fields.values), layers[0])
