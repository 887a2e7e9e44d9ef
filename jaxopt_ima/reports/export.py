"""A node's configuration, from a Jinja template: ARINC 653 XML by default."""

import collections
import json
import math
import re
import traceback
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from jaxopt_ima.formats.documents import read_text
from jaxopt_ima.formats.units import digits, scale
from jaxopt_ima.reports.processes import processes, refusals
from jaxopt_ima.spec.design import Design
from jaxopt_ima.spec.system import Units
from jaxsweep.errors import InputError, suggest
from jaxsweep.files import StrPath

BUNDLED = {"arinc653": "arinc653.xml.jinja", "a653rs-linux": "a653rs-linux.yaml.jinja"}
NAME_LENGTH = 30  # of ARINC 653's NameType


def configuration(
    design: Design, node: str, template: StrPath = "arinc653", *, aperiodic: bool = False
) -> str:
    """The text that configures one node. Raises InputError for a design that breaks a rule.

    So do the bundled templates for what their kernel would refuse; the message says what to change.

    Args:
        design: As `check` gives it, for a system that names its unit of time.
        node: The node's name.
        template: "arinc653", "a653rs-linux", or the path of a Jinja file.
        aperiodic: Tasks that can't be periodic processes run as aperiodic ones, bar `release: window`.

    >>> import jaxopt_ima as ima
    >>> rows = {"partitions": [{"name": "p", "frame": 5}], "nodes": [{"name": "n", "frame": 20}]}
    >>> design = ima.check(ima.System(**rows, units={"time": "ms"}), {"partitions": {"p": "n"}})
    >>> 'MajorFrameSeconds="0.02"' in ima.configuration(design, "n")
    True
    """
    if not design.feasible:
        raise InputError(f"the allocation breaks a rule: {design.violations[0].message}")
    path = template_path(template)
    environment = SandboxedEnvironment(
        autoescape=not {".xml", ".html"}.isdisjoint(suffix.lower() for suffix in path.suffixes),
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: digits(Fraction(value)) if isinstance(value, Fraction | Decimal) else value,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= _filters(design.system.units)
    source, context = read_text(path), _context(design, node, aperiodic)
    try:
        return environment.from_string(source).render(context, refuse=_refuse)
    except InputError:
        raise
    except Exception as error:  # a template is the user's program, and may raise anything
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.lineno and frame.filename == "<template>"]
        line = getattr(error, "lineno", None) or max(lines, default=1)
        raise InputError(f"{path}, line {line}: {error}") from None


def template_path(template: StrPath) -> Path:
    if str(template) in BUNDLED:
        return Path(__file__).parents[1] / "templates" / BUNDLED[str(template)]
    if not Path(template).is_file():
        raise InputError(f"template {template}: no such file; the bundled ones are {', '.join(BUNDLED)}")
    return Path(template)


def file_names(nodes: list[str], template: StrPath) -> dict[str, str]:
    """A distinct file name for each node. The extension is the template's, before any .jinja or .j2."""
    suffixes = [end for end in template_path(template).suffixes if end not in (".jinja", ".jinja2", ".j2")]
    names: dict[str, str] = {}
    for node in nodes:
        stem = re.sub(r"[^\w-]", "_", node)[:50]
        while stem.casefold() in map(str.casefold, names.values()):
            stem += "_"
        names[node] = stem
    return {node: stem + (suffixes[-1] if suffixes else ".txt") for node, stem in names.items()}


def _context(design: Design, name: str, aperiodic: bool) -> dict[str, Any]:
    system = design.sized
    nodes = {node.name: node for node in system.nodes}
    if name not in nodes:
        raise InputError(f"{name!r} is not among the nodes; {suggest(name, nodes)}")
    if not design.windows[name]:
        raise InputError(f"{name} holds no partition, so there is nothing to configure")
    node, plan, tasks = nodes[name], design.schedules[name], collections.defaultdict(list)
    for row in processes(design, name, aperiodic):
        tasks[row["partition"]].append(row)
    windows = [{"id": index, **vars(window)} for index, window in enumerate(design.windows[name], 1)]
    partitions = [
        {
            "id": index,
            "name": partition.name,
            "short_name": _short(partition.name, index),
            "period": plan.budgets[partition.name].period,
            "frame": plan.budgets[partition.name].frame,
            "memory": Fraction(partition.memory or 0),
            "windows": own,
            "tasks": tasks[partition.name],
            "whole": _whole(own, plan.budgets[partition.name].period, plan.length),
            "refusals": refusals(partition.name, tasks[partition.name]),
        }
        for index, partition in enumerate(system.partitions, 1)
        if partition.name in plan.budgets
        and (own := [row for row in windows if row["partition"] == partition.name])
    ]
    index = list(nodes).index(name) + 1
    module = {"id": index, "name": name, "short_name": _short(name, index), "frame": plan.length}
    module["memory"] = Fraction(node.memory or 0)
    return {"node": module, "partitions": partitions, "windows": windows, "units": dict(system.units)}


def _whole(windows: list[dict[str, Any]], period: Fraction, length: Fraction) -> bool:
    """Whether these are one window, at the same place in each period."""
    return (
        len(windows) * period == length
        and len({(row["start"] % period, row["duration"]) for row in windows}) == 1
    )


def _short(name: str, index: int) -> str:
    return name if len(name) <= NAME_LENGTH else f"{name[: NAME_LENGTH - len(str(index)) - 1]}~{index}"


def _filters(units: Units) -> dict[str, Any]:
    def seconds(time: Any) -> Fraction:
        if (second := scale("time", units.time)) is None:
            found = f"{units.time!r} is not one" if units.time else "set units.time or pass --time-unit"
            raise InputError(f"export needs the time unit, s, ms, us or ns: {found}")
        return Fraction(str(time)) * second

    def duration(time: Any) -> str:
        for label in ("s", "ms", "us", "ns"):
            if (count := seconds(time) / (scale("time", label) or 1)).denominator == 1:
                return f"{count}{label}"
        _refuse(f"{digits(seconds(time))} s is not a whole number of nanoseconds")

    def in_bytes(memory: Any) -> int:
        size = scale("memory", units.memory or "B")
        if memory and size is None:
            known = "B, kB, KiB, MB, MiB, GB or GiB"
            _refuse(f"can't turn {units.memory!r} into bytes; set units.memory to {known}")
        return math.ceil(Fraction(str(memory)) * (size or 0))

    quoted = json.JSONEncoder(ensure_ascii=False).encode
    return {"seconds": seconds, "duration": duration, "bytes": in_bytes, "quoted": quoted}


def _refuse(reason: str) -> NoReturn:
    raise InputError(reason)
