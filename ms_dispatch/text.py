"""Names from models, files and plugins, made fit to show."""


def printable(text: str) -> str:
    """Spells out control characters, so that a name can neither steer a terminal nor add a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
