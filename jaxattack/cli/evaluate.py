"""`jaxattack evaluate`: clean, certified and attacked accuracy."""

import math
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from jaxattack.cli.options import Inputs, with_inputs
from jaxsweep.errors import InputError
from jaxsweep.files import to_json
from jaxsweep.numbers import parse_value
from jaxsweep.ui.cli import ForceOption, JsonOption, SeedOption
from jaxsweep.ui.terminal import print_table

MANY_IMAGES = 2000


@with_inputs
def command(
    inputs: Inputs,
    norm: Annotated[str, typer.Option(metavar="1|2|inf", help="The norm of the change.")] = "2",
    epsilon: Annotated[
        list[str] | None,
        typer.Option(metavar="E", help="Sizes to report at, with pixels in [0, 1]: 0.5, or 2/255,8/255."),
    ] = None,
    method: Annotated[
        Literal["auto", "crown", "ibp", "tight", "none"],
        typer.Option(help="How to certify. auto is crown, loosened where that would take too long."),
    ] = "auto",
    steps: Annotated[
        int | None, typer.Option(min=4, help="Gradients an image; by default 40 in L2, more in others.")
    ] = None,
    queries: Annotated[int, typer.Option(min=1, help="With no gradients: queries for each radius.")] = 1000,
    fail_under: Annotated[
        str | None,
        typer.Option(
            metavar="SHARE", help="Exit with 1 if accuracy at an --epsilon is below this: 0.8 or 80%."
        ),
    ] = None,
    fail_on: Annotated[
        Literal["attacked", "certified"], typer.Option(help="The accuracy that --fail-under judges.")
    ] = "attacked",
    batch_size: Annotated[int | None, typer.Option(min=1, help="The most images in a model call.")] = None,
    seed: SeedOption = 0,
    json: JsonOption = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write JSON, a CSV, the examples and a report here.")
    ] = None,
    force: ForceOption = False,
) -> None:
    """Bracket each image's distance to a misclassification, and report certified and attacked accuracy."""
    from jaxattack.data.outputs import ATTACK_RESULTS

    order, epsilons, least = parse_norm(norm), parse_epsilons(epsilon), _share(fail_under)
    subject = inputs.open(batch_size=batch_size)
    results = inputs.reserve(out, force, ATTACK_RESULTS)
    if inputs.limit is None and len(subject.labels) > MANY_IMAGES:
        print(
            f"Evaluating all {len(subject.labels):,} images; --limit 200 gives a first look.", file=sys.stderr
        )

    import jax

    from jaxattack.core.norms import Norm
    from jaxattack.reports.evaluation import evaluate_subject

    evaluation = evaluate_subject(
        jax.random.key(seed),
        subject,
        order,
        epsilons,
        method=None if method == "none" else method,
        steps=steps,
        queries=queries,
        progress=True,
    )
    summary = evaluation.summary()
    if results:
        evaluation.save(results)
    if json:
        print(to_json(summary))
    else:
        _show(summary, Norm.of(order).name)
    if out is not None:
        print(f"The report is {out / 'report.html'}", file=sys.stderr)
    if least is not None:
        # The default sizes run from harmless to ruinous, so only the middle one is judged.
        judged = summary["robustness"][-1 if epsilons else len(summary["robustness"]) // 2]
        accuracy = judged[f"{fail_on}_accuracy"]
        verdict = "is below" if accuracy < least else "meets"
        print(
            f"The {fail_on} accuracy at ε = {judged['epsilon']:.4g}, {accuracy:.2%}, {verdict} {least:.2%}.",
            file=sys.stderr,
        )
        if accuracy < least:
            raise typer.Exit(1)


def _show(summary: dict[str, Any], norm: str) -> None:
    print(f"Clean accuracy: {summary['clean_accuracy']:.1%} of {summary['images']:,} images\n")
    rows = []
    for at in summary["robustness"]:
        certified, attacked = at["certified_accuracy"], at["attacked_accuracy"]
        rows.append([at["epsilon"], f"{certified:.1%}", f"{attacked - certified:.1%}", f"{attacked:.1%}"])
    print_table(f"Accuracy under a change in {norm}", ["ε", "certified", "undecided", "attacked"], rows)
    lower, upper = summary["median_bracket"].values()
    if summary["clean_accuracy"]:
        found = f"{upper:.4g} (closest example found)" if math.isfinite(upper) else "no example found"
        print(f"Median bracket: {lower:.4g} (certified radius) to {found}")
    for note in summary["missing"]:
        print(note)


def parse_norm(text: str) -> float:
    order = parse_value(text.lower().removeprefix("l"))
    if order not in (1, 2, math.inf) or order is True:
        raise InputError(f"--norm must be 1, 2 or inf, not {text!r}")
    return order if order == math.inf else int(order)


def parse_epsilons(texts: list[str] | None) -> list[float] | None:
    values = [parse_value(part) for text in texts or [] for part in text.split(",")]
    for value in values:
        if isinstance(value, str | bool) or not 0 <= value < math.inf:
            raise InputError(f"--epsilon must be a number from 0, such as 0.5 or 8/255, not {value!r}")
    return values or None


def _share(text: str | None) -> float | None:
    if text is None:
        return None
    value = parse_value(text.removesuffix("%"))
    if isinstance(value, str | bool) or not 0 <= value <= 100:
        raise InputError(f"--fail-under must be a share such as 0.8 or 80%, not {text!r}")
    return value / 100 if text.endswith("%") or value > 1 else value
