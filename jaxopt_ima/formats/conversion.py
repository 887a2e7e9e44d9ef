"""Bring every time and every amount of memory into the system's own unit."""

import contextlib
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from jaxopt_ima.formats.tables import Table
from jaxopt_ima.formats.units import (
    QUANTITIES,
    SCALES,
    SUFFIXED,
    Measure,
    digits,
    scale,
    spelled,
    split_value,
)
from jaxopt_ima.spec.consistency import as_name
from jaxopt_ima.spec.system import FIELDS
from jaxsweep.errors import InputError
from jaxsweep.numbers import EXACT

Slot = tuple[str, dict[str, Any], str]  # a part of the system, a row of it, and a field


def convert_units(path: Path, data: dict[str, Any], tables: Mapping[str, Table]) -> None:
    """Convert, in `data`, the columns and the single values that name a unit.

    A number that names none is in the system's unit. Where `units` doesn't state that, columns that all
    agree do. Failing both, every number must name its own, and the smallest becomes the system's.
    """
    units = data.get("units") or {}
    if not isinstance(units, dict):
        return
    for quantity in SCALES:
        slots = list(_slots(data, quantity))
        for part, row, field in slots:
            label = tables[part].units.get(field) if part in tables else None
            if label and isinstance(row[field], Decimal):
                row[field] = Measure(row[field], label)
            elif isinstance(row[field], str) and part not in tables and not row[field][-1:].isdigit():
                number, label = split_value(field, row[field].strip())
                with contextlib.suppress(ArithmeticError):  # validation names it
                    row[field] = Measure(Decimal(number), label) if label else row[field]
        measured = [(part, row, field) for part, row, field in slots if isinstance(row[field], Measure)]
        if not measured:
            continue
        target = as_name(units.get(quantity)) or spelled(_implied_unit(path, quantity, slots, tables))
        data["units"] = units = {**units, quantity: target}
        factors: dict[str, Decimal] = {}
        for part, row, field in measured:
            number, label = row[field]
            if label not in factors:
                factors[label] = factor(tables[part].source if part in tables else path, field, label, target)
            row[field] = number if factors[label] == 1 else _product(number, factors[label])


def _product(number: Decimal, factor: Decimal) -> Decimal:
    """Exact, and 250 rather than 250.000. One that overflows is left for validation to refuse."""
    try:
        return EXACT.add(EXACT.multiply(number, factor).normalize(EXACT), 0)
    except ArithmeticError:
        return number


def _slots(data: Mapping[str, Any], quantity: str) -> Iterator[Slot]:
    for part, fields in FIELDS.items():
        own = [field for field in fields if SUFFIXED.get(field) == quantity]
        for row in data[part] if own and isinstance(data.get(part), list) else ():
            yield from (
                (part, row, field) for field in own if isinstance(row, dict) and row.get(field) is not None
            )


def _implied_unit(path: Path, quantity: str, slots: list[Slot], tables: Mapping[str, Table]) -> str:
    """The system's unit, where the file doesn't state it."""
    headed = [
        (table.source, field, label)
        for table in tables.values()
        for field, label in table.units.items()
        if QUANTITIES[field] == quantity
    ]
    if headed and all(factor(*column, headed[0][2]) == 1 for column in headed):
        return headed[0][2]
    named = sorted({row[field].label for _, row, field in slots if isinstance(row[field], Measure)})
    label = min(named, key=lambda label: scale(quantity, label) or 0)
    for part, row, field in slots:
        if field in QUANTITIES and not isinstance(row[field], Measure) and str(row[field]) != "0":
            raise InputError(
                f"{path}: {part}, {field}: {row[field]!s:.40} names no unit, and other numbers are in "
                f"{' and '.join(named)}; set units.{quantity} to the unit of those that name none"
            )
    return label


def factor(source: object, field: str, label: str, target: str) -> Decimal:
    """How many of the unit `target` make one `label`. `source` and `field` are for the message."""
    have, want = scale(SUFFIXED[field], label), scale(SUFFIXED[field], target)
    if have and want:
        return Decimal(digits(have / want))
    if label.casefold() != target.casefold():
        raise InputError(f"{source}: can't convert {field} from {label} to {target}")
    return Decimal(1)
