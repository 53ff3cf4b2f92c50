"""Makes text safe for a terminal. Names come from untrusted files, so none may become an escape sequence."""


def printable(text: str) -> str:
    """The text, with every control character spelled out as Python spells it."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
