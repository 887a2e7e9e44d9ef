"""The one exception for mistakes that the caller can mend."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the cause; the commands print it and exit with status 2."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest right spelling, or the first choices."""
    known = list(choices)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"expected one of {', '.join(known[:20])}{', ...' if len(known) > 20 else ''}"
