"""Cleaning of text that comes from users' jobs."""

MAX_NAME_LENGTH = 200


def plain(text: str, max_length: int = MAX_NAME_LENGTH) -> str:
    """Cut the text to `max_length`, and replace the characters that could control a terminal or forge a log line."""
    text = text[:max_length]
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else "\N{REPLACEMENT CHARACTER}" for letter in text)
