"""The units that headings may name, and that export converts to seconds and bytes."""

import unicodedata
from decimal import Decimal
from fractions import Fraction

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
QUANTITIES = {"memory": "memory", **dict.fromkeys(("wcet", "period", "deadline", "frame"), "time")}


def scale(quantity: str, label: str | None) -> Fraction | None:
    """Seconds or bytes in one `label`, or None where that is no unit of `quantity`."""
    return SCALES[quantity].get(unicodedata.normalize("NFKC", label or "").lower().replace("μ", "u"))


def digits(number: Fraction) -> str:
    """Every digit of a terminating decimal, with no exponent."""
    return f"{EXACT.divide(Decimal(number.numerator), number.denominator):f}"
