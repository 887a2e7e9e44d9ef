"""The units that headings may name, and that export converts to seconds and bytes."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from jaxsweep.numbers import EXACT

SCALES = {
    "time": {
        label: Fraction(1, 1000**power)
        for power, (short, prefix) in enumerate((("s", ""), ("ms", "milli"), ("us", "micro"), ("ns", "nano")))
        for label in (short, f"{short}ec", f"{prefix}second", f"{prefix}seconds")
    },
    "memory": {
        **dict.fromkeys(("b", "byte", "bytes"), Fraction(1)),
        **{f"{prefix}b": Fraction(1000**power) for power, prefix in enumerate("kmg", 1)},
        **{f"{prefix}byte": Fraction(1000**power) for power, prefix in enumerate("kmg", 1)},
        **{f"{prefix}ib": Fraction(1024**power) for power, prefix in enumerate("kmg", 1)},
    },
}
# Units that have no scale here, but must not be taken for the system's own.
UNSCALED = ("cycles", "ticks", "min", "hz", "%", "bit", "bits", "kbit", "mbit", "words", "pages")
TIMES = ("wcet", "period", "deadline", "frame", "jitter", "blocking", "offset", "switch", "tick")
QUANTITIES = {"memory": "memory", **dict.fromkeys(TIMES, "time")}
# A delay may be any cost, so it is converted only where the value itself names a unit of time.
SUFFIXED = {**QUANTITIES, "delay": "time"}


class Measure(NamedTuple):
    """A value that names its own unit, such as 250ms, until it is converted."""

    number: Decimal
    label: str


def scale(quantity: str, label: str | None) -> Fraction | None:
    """Seconds or bytes in one `label`, or None where that is no unit of `quantity`."""
    return SCALES[quantity].get(unicodedata.normalize("NFKC", label or "").lower().replace("μ", "u"))


def is_unit(quantity: str | None, label: str) -> bool:
    """Whether `label` is a unit of "time" or "memory", with a scale or without."""
    return bool(quantity and (scale(quantity, label) or label.casefold() in UNSCALED))


def split_heading(heading: str) -> tuple[str, str]:
    """`WCET (ms)`, `wcet_ms`, `WcetMs` and `WCET in ms` all give the stem and the unit."""
    if found := re.fullmatch(r"(.+?)\s*[(\[（](?:in )?(.*)[)\]）]", heading[:200], re.DOTALL):
        return found[1], found[2].strip()
    for gap in r" in |[\s_/,.-]+", r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[mMuUnNµμ]s$)":
        for found in re.finditer(gap, heading[:200]):
            if scale("time", label := heading[found.end() :]) or scale("memory", label):
                return heading[: found.start()], label
    return heading, ""


def split_value(field: str, text: str) -> tuple[str, str]:
    """The number and the unit in `250 ms`; the text and no unit if it ends in none of that field's."""
    found = re.fullmatch(r"(?!0[xX])(.*\d) ?([^\W\d_]+)", text)
    return (found[1], found[2]) if found and is_unit(SUFFIXED.get(field), found[2]) else (text, "")


def digits(number: Fraction) -> str:
    """Every digit of a terminating decimal, with no exponent."""
    return f"{EXACT.divide(Decimal(number.numerator), number.denominator):f}"
