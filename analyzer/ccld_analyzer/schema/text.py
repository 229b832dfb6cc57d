LONGEST_NAME = 200


def plain(text: str, longest: int = LONGEST_NAME) -> str:
    """Users' text is kept as it is, but for its length and for characters that would act on a terminal or a log."""
    text = text[:longest]
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else "\N{REPLACEMENT CHARACTER}" for letter in text)
