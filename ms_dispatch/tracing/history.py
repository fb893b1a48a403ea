"""What earlier compilations of a function saw, which tells what changes from call to call."""

from __future__ import annotations

from collections.abc import Hashable

#: After so many numbers have changed, the others are expected to.
_MAX_SURPRISES = 3
#: What decides the structure may take so many values, each with a variant of its own.
_MAX_PINNED = 6


class History:
    """A size or a number is taken for a constant until it is seen to change."""

    def __init__(self) -> None:
        #: Whether to rely on what is usual. That ends where runs fail for nothing.
        self.speculates = True
        #: Whether it takes a loop to make a trip, which tells its results from what it began with.
        self.expects_trips = False
        #: The lines at which it has ended already.
        self.unusual: set[str] = set()
        #: How often it was compiled, and how often that ended in an exception which was real.
        self.compilations = self.errors = 0
        self._round = 0
        self._seen: dict[Hashable, dict[int, Hashable]] = {}
        self._written: set[Hashable] = set()
        self._pinned: dict[Hashable, set[Hashable]] = {}
        self._changed: set[Hashable] = set()

    def start_compilation(self) -> None:
        self.compilations += 1
        self._round += 1

    def distrust(self, line: str) -> None:
        """Ends speculation on that line, or everywhere if that has been tried."""
        self.speculates = line not in self.unusual and len(self.unusual) < _MAX_SURPRISES
        self.unusual.add(line)

    def has_changed(self, path: Hashable, content: Hashable) -> bool:
        """Notes what is there now, and tells whether anything else ever was, or will be."""
        seen = self._seen.setdefault(path, {})
        seen[self._round] = content
        return path in self._written or len(set(seen.values())) > 1

    def is_variable(self, path: Hashable, number: object) -> bool:
        """The same for a number."""
        if self.has_changed(path, repr(number)):
            if path not in self._written:
                self._changed.add(path)
            return True
        return isinstance(number, float) and len(self._changed) >= _MAX_SURPRISES

    def may_pin(self, path: Hashable, content: Hashable) -> bool:
        """Whether another variant for this very content is likely to pay."""
        pinned = self._pinned.setdefault(path, set())
        pinned.add(content)
        return len(pinned) <= _MAX_PINNED

    def record(self, path: Hashable) -> Hashable:
        """Equal for two places that have always had equal contents."""
        return tuple(self._seen[path].items())

    def expect_change(self, path: Hashable) -> None:
        self._written.add(path)
