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
        for label in (short, f"{short}ec", f"{prefix}sec", f"{prefix}second")
    },
    "memory": {
        **dict.fromkeys(("b", "byte"), Fraction(1)),
        **{f"{prefix}b": Fraction(1000**power) for power, prefix in enumerate("kmg", 1)},
        **{f"{prefix}byte": Fraction(1000**power) for power, prefix in enumerate("kmg", 1)},
        **{
            f"{prefix}byte": Fraction(1000**power) for power, prefix in enumerate(("kilo", "mega", "giga"), 1)
        },
        **{f"{prefix}ib": Fraction(1024**power) for power, prefix in enumerate("kmg", 1)},
    },
}
# Units that have no scale here, but must not be taken for the system's own.
UNSCALED = ("cycles", "ticks", "min", "hz", "khz", "%", "bit", "bits", "kbit", "mbit", "words", "pages")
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
    text = re.sub(r"[ .]", "", unicodedata.normalize("NFKC", label or "")).lower().replace("μ", "u")
    return SCALES[quantity].get(text.removesuffix("s") if len(text) > 3 else text)


def spelled(label: str) -> str:
    """`MS` as ms and `KIB` as KiB, for reports. Other labels stay as they are."""
    usual = ("s", "ms", "us", "ns", "KiB", "MiB", "GiB")
    return next((unit for unit in usual if unit.lower() == label.lower().replace(" ", "")), label)


def is_unit(quantity: str | None, label: str) -> bool:
    """Whether `label` is a unit of "time" or "memory", with a scale or without."""
    multiple = re.sub(r"^[x×* ]*\d[\d.,]*", "", label)  # "10 ms" has no scale here, and is not ms
    return bool(quantity and (scale(quantity, multiple) or label.casefold() in UNSCALED))


def split_heading(heading: str) -> tuple[str, str]:
    """`WCET (ms)`, `wcet_ms`, `WcetMs` and `WCET in ms` all give the stem and the unit."""
    if found := re.fullmatch(r"(.+?)\s*[(\[（](?:in )?(.*)[)\]）]", heading[:200], re.DOTALL):
        # In "ms, measured" or "KiB at most", one word is the unit.
        parts = re.split(r"(?<![\d.])[ ,;]+", label := found[2].strip())
        units = [part for part in (label, *parts) if is_unit("time", part) or is_unit("memory", part)]
        return found[1], next((unit for unit in units if unit == label or unit not in UNSCALED), label)
    for gap in r" in |[\s_/,.-]+", r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[mMuUnNµμ]s$)":
        for found in re.finditer(gap, heading[:200]):
            if scale("time", label := heading[found.end() :]) or scale("memory", label):
                return heading[: found.start()], label
    return heading, ""


def split_value(field: str, text: str) -> tuple[str, str]:
    """The number and the unit in `250 ms`; the text and no unit if it ends in none of that field's."""
    found = text[-1:].isalpha() and re.fullmatch(r"(?!0[xX])(.*\d) ?([^\W\d_]+)", text)
    return (found[1], found[2]) if found and is_unit(SUFFIXED.get(field), found[2]) else (text, "")


def digits(number: Fraction) -> str:
    """Every digit of a terminating decimal, with no exponent."""
    return f"{EXACT.divide(Decimal(number.numerator), number.denominator):f}"
