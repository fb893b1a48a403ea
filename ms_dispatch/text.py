"""Changes to text: names made fit to show, and words in another case."""

from collections.abc import Callable


def printable(text: str) -> str:
    """Spells out control characters, so that a name can neither steer a terminal nor add a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def lowered(word: str) -> str:
    return _in_case(str.lower, word)


def raised(word: str) -> str:
    return _in_case(str.upper, word)


def _in_case(change: Callable[[str], str], word: str) -> str:
    """Character for character, so "ß" does not become "SS", nor a last "Σ" a final sigma."""
    changed = change(word)
    if len(changed) == len(word) and "Σ" not in word:
        return changed
    return "".join(changed if len(changed := change(c)) == 1 else c for c in word)
