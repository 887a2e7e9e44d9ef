"""`jaxattack evaluate`: clean, certified and attacked accuracy."""

import math
import sys
import time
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
_MOMENT = 1e-9  # seconds that are left when loading alone has used up the time limit


@with_inputs
def command(
    inputs: Inputs,
    norm: Annotated[str, typer.Option(metavar="1|2|inf", help="The norm of the change.")] = "2",
    epsilon: Annotated[
        list[str] | None,
        typer.Option(metavar="E", help="Sizes to report at, with pixels in [0, 1]: 0.5, or 2/255,8/255."),
    ] = None,
    method: Annotated[
        Literal["auto", "crown", "ibp", "tight", "complete", "none"],
        typer.Option(help="How to certify. auto is crown, then branch and bound; less on large networks."),
    ] = "auto",
    steps: Annotated[
        int | None,
        typer.Option(min=4, help="Gradients an image in the first search: 40, or 100 in L1."),
    ] = None,
    queries: Annotated[
        int, typer.Option(min=1, help="Queries an image and radius, in attacks on scores.")
    ] = 1000,
    time_limit: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Stop after this long; branch and bound uses what is left."),
    ] = None,
    surrogate: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="Also transfer examples from this model. An ONNX file gets the same options.",
        ),
    ] = None,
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

    if time_limit is not None and not time_limit > 0:
        raise InputError(f"--time-limit must be a number of seconds above 0, not {time_limit}")
    start = time.monotonic()
    order, epsilons, least = parse_norm(norm), parse_epsilons(epsilon), _share(fail_under)
    subject = inputs.open(batch_size=batch_size)
    other = None if surrogate is None else inputs.open(surrogate, batch_size).model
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
        method=method,
        steps=steps,
        queries=queries,
        progress=True,
        time_limit=time_limit and max(time_limit - (time.monotonic() - start), _MOMENT),
        surrogate=other,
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
    if evaluation.bracket.interruption is not None:
        raise evaluation.bracket.interruption
    if least is not None:
        # The default sizes run from harmless to ruinous, so only the middle one is judged.
        judged = summary["robustness"][-1 if epsilons else len(summary["robustness"]) // 2]
        accuracy = judged[f"{fail_on}_accuracy"]
        verdict = "is below" if accuracy < least else "meets"
        print(
            f"The {fail_on} accuracy at ε = {judged['epsilon']:.4g}, {accuracy:.2%}, {verdict} {least:.2%}.",
            file=sys.stderr,
        )
        unfinished = (
            fail_on == "attacked" and not summary["attacks_finished"] and judged["certified_accuracy"] < least
        )
        if unfinished and accuracy >= least:
            print("That is no pass, since the time limit cut the attacks short.", file=sys.stderr)
        if accuracy < least or unfinished:
            raise typer.Exit(1)


def _show(summary: dict[str, Any], norm: str) -> None:
    print(f"Clean accuracy: {summary['clean_accuracy']:.1%} of {summary['images']:,} images\n")
    rows = []
    for at in summary["robustness"]:
        certified, attacked = at["certified_accuracy"], at["attacked_accuracy"]
        shares = (f"{share:.1%}" for share in (certified, attacked - certified, attacked))
        causes = (
            ", ".join(f"{name} {count}" for name, count in at[key].items())
            for key in ("proved_by", "broken_by")
        )
        rows.append([at["epsilon"], *shares, *causes])
    print_table(
        f"Accuracy under a change in {norm}",
        ["ε", "certified", "undecided", "attacked", "proved by", "broken by"],
        rows,
    )
    lower, upper = summary["median_bracket"].values()
    if summary["clean_accuracy"]:
        found = f"{upper:.4g} (closest example found)" if math.isfinite(upper) else "no example found"
        print(f"Median bracket: {lower:.4g} (certified radius) to {found}")
    for note in summary["notes"] + summary["missing"]:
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
