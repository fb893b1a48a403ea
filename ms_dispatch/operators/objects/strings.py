"""Ops on strings, which are object arrays of str."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError, UnsupportedError
from ms_dispatch.graph import Array
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.prepared import prepared
from ms_dispatch.operators.objects.text import padded_rows, string_array, strings_of
from ms_dispatch.runtime.references import Binding
from ms_dispatch.text import lowered, raised

_CASE_CHANGES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": lowered, "UPPER": raised}
#: Turkish and Azerbaijani pair I with a dotless i, unlike Unicode's default rules.
_OWN_CASE_RULES = ("tr", "az")


@operator("StringConcat", shape=None)
def string_concat(x: Array, y: Array) -> Array:
    x, y = np.broadcast_arrays(x, y)
    return string_array(
        [a + b for a, b in zip(strings_of(x), strings_of(y), strict=True)], *x.shape
    )


@string_concat.on_objects()
def _bind_join_strings(objects: ModuleType) -> Binding:
    return (objects.join_strings,)


@operator("StringSplit", shape=None)
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    if delimiter:
        rows = [item.split(delimiter, maxsplit) if item else [] for item in strings_of(x)]
    else:
        rows = [item.strip().split(None, maxsplit) for item in strings_of(x)]
    counts = np.array([len(row) for row in rows], np.int64).reshape(x.shape)
    return padded_rows(rows, "", *x.shape), counts


@string_split.on_objects()
def _bind_split_strings(objects: ModuleType, *, delimiter: str = "", maxsplit: int = -1) -> Binding:
    return objects.split_strings, delimiter, maxsplit


def _casing(
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> tuple[Callable[[str], str], Callable[[str], str], set[str]]:
    """What is done to the words that stay, what to all before they are compared, and with what."""
    if case_change_action not in _CASE_CHANGES:
        raise InputError(f"{case_change_action!r} is none of {list(_CASE_CHANGES)}")
    minds_case = case_change_action != "NONE" or (stopwords and not is_case_sensitive)
    if minds_case and locale.lower().startswith(_OWN_CASE_RULES):
        raise UnsupportedError(f"the locale {locale!r} has case rules that are not supported")
    fold = _CASE_CHANGES["NONE" if is_case_sensitive else "LOWER"]
    return _CASE_CHANGES[case_change_action], fold, set(map(fold, stopwords))


@prepared("StringNormalizer")
def string_normalizer(
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Callable[[Array], Array]:
    """Case follows Unicode's rules for single characters."""
    recase, fold, stopped = _casing(case_change_action, is_case_sensitive, locale, stopwords)

    def normalized(x: Array) -> Array:
        if x.ndim not in (1, 2) or x.shape[:-1] not in ((), (1,)):
            raise ShapeError(f"the shape must be [C] or [1, C], not {list(x.shape)}")
        kept = [recase(item) for item in strings_of(x) if fold(item) not in stopped] or [""]
        return string_array(kept, *x.shape[:-1], len(kept))

    return normalized


@string_normalizer.on_objects()
def _bind_normalizer(objects: ModuleType, **attributes: Any) -> Binding:
    return objects.normalize, *_casing(**attributes)
