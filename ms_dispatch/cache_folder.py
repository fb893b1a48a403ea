"""The folder that cached plans and compiled kernels share: where it is, and how large it gets."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from ms_dispatch.errors import InputError

#: The subfolders. What lies in them is named by a digest, and nothing else is ever removed.
KINDS = ("plans", "kernels", "builds")
#: Each write looks at every item, so their number is limited too.
MAX_ITEMS = 1000
_DEFAULT_LIMIT = "10G"
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_DIGEST_LENGTHS = (32, 64)


class Unusable(Exception):
    """Says why something is not taken from the cache, or not put there."""


def root() -> str | None:
    """The folder, which need not exist, or None where caching is switched off."""
    asked = os.environ.get("MS_DISPATCH_CACHE", "")
    if asked.strip().lower() in ("off", "0"):
        return None
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ms_dispatch")
    folder = os.path.expanduser(asked or default)
    # A user may have no home folder.
    return None if folder.startswith("~") else os.path.abspath(folder)


def subfolder(kind: str) -> str:
    """Where one kind of item lies. What is there gets run, so it must be absent or trusted."""
    top = root()
    if top is None:
        raise Unusable("MS_DISPATCH_CACHE switches it off")
    folder = os.path.join(top, kind)
    for each in (top, folder):
        with suppress(OSError):
            require_trusted(each, os.stat(each))
    return folder


def create(folder: str) -> None:
    """Makes a folder and its missing parents, for their owner alone, and checks who that is."""
    parent = os.path.dirname(folder)
    if parent != folder and not os.path.exists(parent):
        create(parent)
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    require_trusted(folder, os.stat(folder))


def require_trusted(path: str, status: os.stat_result) -> None:
    is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    # On Windows these fields mean nothing, and a user's own folders are closed to others.
    if hasattr(os, "geteuid") and (status.st_uid not in (os.geteuid(), 0) or is_open):
        raise Unusable(f"{path} can be written by another user")


def size_limit() -> int:
    """The most bytes that all items together may take."""
    asked = os.environ.get("MS_DISPATCH_CACHE_SIZE", "").strip() or _DEFAULT_LIMIT
    spelled = asked.upper().removesuffix("B").removesuffix("I")
    number = spelled.rstrip("".join(_UNITS))
    with suppress(ValueError, KeyError, OverflowError):
        if (limit := int(float(number) * _UNITS[spelled[len(number) :]])) >= 0:
            return limit
    raise InputError(f"MS_DISPATCH_CACHE_SIZE is {asked!r}; it must be a size such as 500M or 2G")


def mark_used(path: str) -> None:
    with suppress(OSError):
        os.utime(path)


def items() -> list[tuple[float, int, str]]:
    """When each item was last used, its bytes and its path; the least recently used first."""
    top, found = root(), []
    for kind in KINDS if top else ():
        for item in _listing(os.path.join(str(top), kind)):
            stem = item.name.partition(".")[0]
            if len(stem) in _DIGEST_LENGTHS and not stem.strip("0123456789abcdef"):
                with suppress(OSError):
                    size = sum(file.stat().st_size for file in _files_of(item))
                    found.append((item.stat().st_mtime, size, item.path))
    return sorted(found)


def has_room(size: int) -> bool:
    """Whether that many more bytes fit beside all that is there."""
    return size + sum(each for _, each, _ in items()) <= size_limit()


def make_room(size: int, within: str = "") -> None:
    """Drops the least recently used items until `size` more bytes fit, in the item `within`."""
    limit, present = size_limit(), items()
    if size + sum(each for _, each, path in present if path == within) > limit:
        raise Unusable(f"it would exceed MS_DISPATCH_CACHE_SIZE, which is {limit:,} bytes")
    excess, count = size + sum(each for _, each, _ in present) - limit, len(present)
    for _, each, path in present:
        if path != within and (excess > 0 or count >= MAX_ITEMS):
            remove(path)
            excess, count = excess - each, count - 1


def remove(item: str) -> None:
    """Removes as much of an item as it can. Whoever has its files open or mapped keeps them."""
    is_folder = os.path.isdir(item) and not os.path.islink(item)
    for file in _listing(item) if is_folder else ():
        with suppress(OSError):
            os.unlink(file)
    with suppress(OSError):
        (os.rmdir if is_folder else os.unlink)(item)


def share(item: str) -> None:
    """Lets every user read an item, and reach it."""
    subfolder = os.path.dirname(item)
    files = [file.path for file in _listing(item)]
    for path in (*files, item, subfolder, os.path.dirname(subfolder)):
        os.chmod(path, 0o755 if os.path.isdir(path) else 0o644)


def _files_of(item: os.DirEntry[str]) -> list[os.DirEntry[str]]:
    return _listing(item.path) if item.is_dir(follow_symlinks=False) else [item]


def _listing(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []
