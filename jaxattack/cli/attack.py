"""`jaxattack attack`: one attack, its success against queries, and where its changes fell."""

import dataclasses
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxattack.attacks import ATTACKS
from jaxattack.cli.options import Inputs, with_inputs
from jaxsweep.errors import InputError, suggest
from jaxsweep.files import to_json
from jaxsweep.numbers import parse_value
from jaxsweep.registry import parse_settings
from jaxsweep.ui.cli import ForceOption, JsonOption, SeedOption, SetOption
from jaxsweep.ui.terminal import print_table

if TYPE_CHECKING:
    from jaxattack.attacks.base import Attack
    from jaxattack.driver.results import AttackResult
    from jaxattack.driver.subject import Subject

FORMAT_VERSION = 1
BAR_WIDTH = 40
MAP_SIDE = 32  # the most cells a side in the terminal
SHADES = ".-+*#"


def _number(summary: str) -> Any:
    return typer.Option(metavar="NUMBER", help=summary)


@with_inputs
def command(
    inputs: Inputs,
    name: Annotated[
        str, typer.Option("--attack", "--method", metavar="NAME", help=f"One of {', '.join(ATTACKS)}.")
    ] = "patch-search",
    epsilon: Annotated[
        str | None, _number("The largest change, with pixels in [0, 1]: 0.5 or 8/255.")
    ] = None,
    norm: Annotated[str | None, typer.Option(metavar="1|2|inf", help="The norm of the change.")] = None,
    queries: Annotated[int | None, typer.Option(min=1, help="The budget of each image.")] = None,
    patch: Annotated[int | None, typer.Option(min=1, help="The side of the patch.")] = None,
    pixels: Annotated[int | None, typer.Option(min=1, help="The most pixels changed.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Steps of a gradient attack.")] = None,
    radius: Annotated[str | None, _number("controlled-lp: the exact size of the change.")] = None,
    tau: Annotated[str | None, _number("controlled-lp: the size beyond the certified radius.")] = None,
    ssim: Annotated[str | None, _number("controlled-ssim: the exact SSIM.")] = None,
    settings: SetOption = None,
    target: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The class to reach. Its own images are left out.")
    ] = None,
    quantize: Annotated[
        bool | None, typer.Option(help="Search among 8-bit images: the default for a black box.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="The most images in a model call.")] = None,
    seed: SeedOption = 0,
    json: JsonOption = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write JSON, a CSV, the examples and a report here.")
    ] = None,
    force: ForceOption = False,
) -> None:
    """Run one attack, and show its success against queries and where on the image its changes fell."""
    from jaxattack.data.outputs import ATTACK_RESULTS

    if name not in list(ATTACKS):
        raise InputError(f"unknown attack {name!r}: {suggest(name, ATTACKS)}")
    options = {"epsilon": epsilon, "radius": radius, "tau": tau, "ssim": ssim, "queries": queries}
    options |= {"patch": patch, "pixels": pixels, "steps": steps}
    options["norm"] = norm and norm.lower().removeprefix("l")
    parameters = _parameters(options, parse_settings(settings))
    subject = inputs.open(batch_size=batch_size)
    method = ATTACKS.build(name, parameters)
    wanted = None if target is None else _class_index(target, subject)
    clean = {"images": len(subject.labels), "clean_accuracy": subject.accuracy}
    indices = (subject.labels != wanted).nonzero()[0]
    # A black box gets no query beyond its budget, so only a search among 8-bit images gives PNG files.
    quantize = subject.model.whole_levels or (
        hasattr(subject.model, "predict") if quantize is None else quantize
    )
    if not indices.size:
        raise InputError(f"every image has the label {wanted} already: choose another --target")
    subject = subject.take(indices).quantized() if quantize else subject.take(indices)
    results = inputs.reserve(out, force, ATTACK_RESULTS)

    import jax

    from jaxattack.driver.attacking import attack_subject

    key = jax.random.key(seed)
    result = attack_subject(key, subject, method, wanted, quantize, progress=True)
    summary: dict[str, Any] = {"version": FORMAT_VERSION, "model": subject.model_name}
    summary |= {"data": subject.data_name, "attack": name, "seed": seed, "target": wanted, **clean}
    summary |= {"quantize": quantize, "notes": subject.notes} | _findings(subject, indices, method, result)
    if results:
        from jaxattack.reports.attack import eight_bit_examples, write_attack

        pngs = eight_bit_examples(key, subject, method, wanted, result)
        with results.replacing(ATTACK_RESULTS) as staging:
            write_attack(staging, summary, subject, result, pngs, wanted)
    if json:
        print(to_json(summary))
    else:
        _show(summary)
    if out is not None:
        print(f"The report is {out / 'report.html'}", file=sys.stderr)
    if result.interruption is not None:
        left = summary["statuses"].get("interrupted", 0)
        print(f"Stopped by {result.interruption!r}: {left} images are unfinished.", file=sys.stderr)
        raise typer.Exit(130 if isinstance(result.interruption, KeyboardInterrupt) else 1)


def _parameters(options: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    given = {name: parse_value(str(value)) for name, value in options.items() if value is not None}
    if twice := given.keys() & settings.keys():
        raise InputError(f"{min(twice)} is given both as an option and with --set")
    return given | settings


def _class_index(text: str, subject: "Subject") -> int:
    names = subject.class_names
    if text in names:
        return names.index(text)
    if text.isdecimal() and int(text) < len(names):
        return int(text)
    raise InputError(f"--target must be a class's name or number, not {text!r}: {suggest(text, names)}")


def _findings(subject: "Subject", indices: Any, method: "Attack", result: "AttackResult") -> dict[str, Any]:
    from jaxattack.attacks.base import ScoreAttack
    from jaxattack.attacks.score.patches import PatchAttack
    from jaxattack.attacks.score.pixels import PixelAttack
    from jaxattack.reports.findings import changed_pixels, measures, success_curve

    columns = {"index": indices, "label": subject.labels, **result.columns()}
    if subject.files:
        columns["file"] = subject.files
    changed = changed_pixels(result, subject.images)
    if isinstance(method, PatchAttack):
        for edge, axis in (("patch_row", 1), ("patch_column", 0)):
            columns[edge] = [pixels.any(axis).argmax() if pixels.any() else None for pixels in changed]
    return {
        "parameters": {field.name: getattr(method, field.name) for field in dataclasses.fields(method)},
        **measures(result.columns()),
        "total_queries": result.queries.sum(),
        "statuses": dict(Counter(result.status.tolist()).most_common()),
        "curve": success_curve(result, method.queries) if isinstance(method, ScoreAttack) else None,
        "map": changed.sum(0) if isinstance(method, PatchAttack | PixelAttack) else None,
        "results": [dict(zip(columns, row)) for row in zip(*columns.values())],
    }


def _show(summary: dict[str, Any]) -> None:
    from jaxattack.driver.results import STATUSES
    from jaxattack.reports.findings import MEASURES

    rate = f" ({summary['success_rate']:.1%})" if summary["attacked"] else ""
    print_table(
        f"{summary['attack']} broke {summary['successes']} of {summary['attacked']} "
        f"rightly classified images{rate}",
        ["status", "images", "meaning"],
        [(status, count, STATUSES[status]) for status, count in summary["statuses"].items()],
    )
    if not summary["successes"]:
        return
    means = [summary[f"mean_{measure}"] for measure in MEASURES]
    print_table("Means over the successes", ["queries", "L0", "L1", "L2", "L∞", "SSIM"], [means])
    if summary["curve"] is not None:
        print_table("Success against queries", ["queries", "success", ""], _bars(**summary["curve"]))
    if summary["map"] is not None:
        print(f"Where the changes fell ({SHADES[0]} none, {SHADES[-1]} most)")
        print(*_shaded(summary["map"]), sep="\n")


def _bars(queries: Any, success_rate: Any) -> list[tuple[int, str, str]]:
    budget = int(queries[-1])
    marks = [step * 10**power for power in range(1, 10) for step in (1, 2, 5) if step * 10**power < budget]
    rates = {mark: success_rate[queries <= mark][-1] for mark in (*marks, budget)}
    return [(mark, f"{rate:.1%}", "#" * round(BAR_WIDTH * rate)) for mark, rate in rates.items()]


def _shaded(counts: Any) -> list[str]:
    import numpy as np

    cell = -(-max(counts.shape) // MAP_SIDE)
    for axis, size in enumerate(counts.shape):
        counts = np.maximum.reduceat(counts, np.arange(0, size, cell), axis)
    levels = np.ceil(counts / max(counts.max(), 1) * (len(SHADES) - 1)).astype(int)
    return [" ".join(SHADES[level] for level in row) for row in levels]
