"""Reading, checking and reporting: what a scheduling command costs besides its search."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import openpyxl
import yaml

import jaxopt_ima as ima
from jaxsweep.files import write_json
from scripts import SHARED
from scripts.benchmarks.harness import Row, command, timed

HUGE = SHARED / "ima" / "huge.json"


def case_reading() -> Iterator[Row]:
    system = ima.load(HUGE)
    data = system.model_dump(mode="json", exclude_defaults=True)
    book = openpyxl.Workbook(write_only=True)
    for part, rows in data.items():
        sheet = book.create_sheet(part)
        for row in rows if part == "separate" else [rows[0], *(record.values() for record in rows)]:
            sheet.append(list(row))
    with tempfile.TemporaryDirectory() as folder:
        as_yaml, as_xlsx = Path(folder, "huge.yaml"), Path(folder, "huge.xlsx")
        as_yaml.write_text(yaml.safe_dump(data))
        book.save(as_xlsx)
        for path in HUGE, as_yaml, as_xlsx:
            first, warm, loaded = timed(lambda path=path: ima.load(path))
            yield Row(
                f"Read `{path.name}`", "`load`", first, warm, "equal" if loaded == system else "differs"
            )


def case_checking() -> Iterator[Row]:
    system = ima.generate(0, 2000, 120, 16, periodic=True)
    pairs = {"tasks": system.partitions, "partitions": system.nodes}
    allocation = {
        kind: {item.name: bins[index % len(bins)].name for index, item in enumerate(getattr(system, kind))}
        for kind, bins in pairs.items()
    }
    first, warm, found = timed(lambda: ima.check(system, allocation).violations)
    yield Row("Check 2,000 periodic tasks", "`check`", first, warm, f"{len(found)} broken rules")
    with tempfile.TemporaryDirectory() as folder:
        paper, saved = SHARED / "ima" / "paper.json", Path(folder, "allocation.json")
        write_json(saved, ima.allocation_of(ima.solve(0, ima.example())))
        for work, extra in ("Check", ()), ("Check and report", ("--out", folder)):
            first, warm, _ = timed(
                lambda extra=extra: command("jaxopt_ima", "check", paper, saved, *extra), 1
            )
            yield Row(f"{work} the paper's system", "`jaxopt-ima check`", first, warm, "feasible")
