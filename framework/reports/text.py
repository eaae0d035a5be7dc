"""Sanitises user-supplied names. Imports no third-party package."""


def replace_unprintable(text: str) -> str:
    """Replace control characters with spaces: a terminal would interpret them, and SVG forbids them."""
    return "".join(character if character.isprintable() else " " for character in text)
