"""Our own config entries, and the defaults that `install` gives them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ms_dispatch.ort import environment, errors
from ms_dispatch.settings import SPELLINGS, Settings

PREFIX = "ms_dispatch."
#: By name, the settings of the sessions that have no entry for them.
defaults: dict[str, Any] = {}


def set_defaults(**given: object) -> None:
    """None leaves a default as it is."""
    changed = {name: value for name, value in given.items() if value is not None}
    for name, value in changed.items():
        if value not in (allowed := list(SPELLINGS[name].values())):
            raise errors.InvalidArgument(f"{name} is one of {allowed}, not {value!r}")
        # Workers get them as text, which NumPy's scalars would not survive.
        changed[name] = allowed[allowed.index(value)]
    defaults.update(changed)


def with_defaults(entries: Mapping[str, str]) -> dict[str, str]:
    """The entries of a new session. Ours are checked, and there only where they have an effect."""
    for key in entries:
        if key.startswith(PREFIX) and key.removeprefix(PREFIX) not in SPELLINGS:
            known = [PREFIX + name for name in SPELLINGS]
            environment.warn(f"the config entry {key!r} is ignored: ours are {known}")
    resolved = {key: text for key, text in entries.items() if not key.startswith(PREFIX)}
    for name, value in Settings(**defaults | _values(entries))._asdict().items():
        if value != Settings._field_defaults[name]:
            texts = {meaning: text for text, meaning in SPELLINGS[name].items()}
            resolved[PREFIX + name] = texts[value]
    return resolved


def settings_of(entries: Mapping[str, str]) -> Settings:
    """What the entries of a session ask for."""
    return Settings(**_values(entries))


def _values(entries: Mapping[str, str]) -> dict[str, Any]:
    values = {}
    for name, spellings in SPELLINGS.items():
        if (text := entries.get(PREFIX + name)) is None:
            continue
        if text not in spellings:
            problem = f"the config entry {PREFIX + name!r} is one of {[*spellings]}, not {text!r}"
            raise errors.InvalidArgument(problem)
        values[name] = spellings[text]
    return values
