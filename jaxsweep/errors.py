"""The one exception for mistakes that the caller can mend."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class InputError(ValueError):
    """Bad input. The message names the cause; the commands print it and exit with status 2."""


@contextlib.contextmanager
def naming(source: object) -> Iterator[None]:
    """Begin the message of an InputError from the block with `source`, such as a file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest right spelling, or the first choices."""
    known = list(choices)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"expected one of {', '.join(known[:20])}{', ...' if len(known) > 20 else ''}"
