"""`jaxattack certify`: the radius around each image within which its class is proved to hold."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from jaxattack.cli.evaluate import parse_epsilons, parse_norm
from jaxattack.cli.options import Inputs, with_inputs
from jaxsweep.files import to_json, write_csv, write_json
from jaxsweep.ui.cli import ForceOption, JsonOption
from jaxsweep.ui.terminal import print_table

if TYPE_CHECKING:
    from jaxattack.driver.certification import Certificate
    from jaxattack.driver.subject import Subject

FORMAT_VERSION = 1
LISTED_IMAGES = 20


@with_inputs
def command(
    inputs: Inputs,
    norm: Annotated[str, typer.Option(metavar="1|2|inf", help="The norm of the change.")] = "2",
    method: Annotated[
        Literal["ibp", "crown", "tight", "complete"], typer.Option(help="From the quickest to the tightest.")
    ] = "crown",
    epsilon: Annotated[
        list[str] | None,
        typer.Option(
            metavar="E", help="Also give the certified accuracy at these sizes: 0.5, or 1/255,2/255."
        ),
    ] = None,
    box: Annotated[bool, typer.Option(help="Use that pixels lie in [0, 1].")] = True,
    inner: Annotated[
        Literal["auto", "backward", "forward", "interval"],
        typer.Option(
            help="How to bound hidden layers. auto takes the tightest that the network's size allows."
        ),
    ] = "auto",
    memory: Annotated[
        int | None, typer.Option(min=1, metavar="MIB", help="The budget for working arrays.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="The most images in a model call.")] = None,
    json: JsonOption = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write certificates.json and certificates.csv here.")
    ] = None,
    force: ForceOption = False,
) -> None:
    """Prove, for each image, a radius within which no change alters its class."""
    from jaxattack.data.outputs import CERTIFICATES

    order, epsilons = parse_norm(norm), parse_epsilons(epsilon) or []
    subject = inputs.open(batch_size=batch_size)
    results = inputs.reserve(out, force, CERTIFICATES)

    from jaxattack.driver.certification import certify_subject

    certificate = certify_subject(
        subject, order, method, box, inner, memory and memory * 2**20, progress=True, interruptible=True
    )
    summary = _summary(subject, certificate, box, epsilons)
    if results:
        rows = summary["results"]
        with results.replacing(CERTIFICATES) as staging:
            write_json(staging / "certificates.json", summary)
            write_csv(staging / "certificates.csv", list(rows[0]), [row.values() for row in rows])
    if json:
        print(to_json(summary))
    else:
        _show(summary)
    if "interrupted" in certificate.status:
        raise typer.Exit(130)


def _summary(
    subject: "Subject", certificate: "Certificate", box: bool, epsilons: list[float]
) -> dict[str, Any]:
    import numpy as np

    columns: dict[str, Any] = {"index": range(len(subject.labels))}
    columns |= {"file": subject.files} if subject.files else {}
    columns |= {"label": subject.labels, "predicted": subject.predicted}
    columns |= {"radius": certificate.radius, "status": certificate.status}
    correct = (subject.predicted == subject.labels) & (certificate.status != "interrupted")
    radii = certificate.radius[correct].astype(float)
    return {
        "version": FORMAT_VERSION,
        "model": subject.model_name,
        "data": subject.data_name,
        "notes": subject.notes,
        "norm": certificate.norm,
        "method": certificate.method,
        "inner": certificate.inner,
        "box": box,
        "images": len(correct),
        "clean_accuracy": subject.accuracy,
        **{
            f"{f.__name__}_radius": f(radii) if radii.size else None
            for f in (np.mean, np.median, np.min, np.max)
        },
        "robustness": [
            {"epsilon": size, "certified_accuracy": np.sum((radii >= size) & (radii > 0)) / len(correct)}
            for size in epsilons
        ],
        "statuses": {status: np.sum(certificate.status == status) for status in certificate.messages},
        "messages": certificate.messages,
        "results": [dict(zip(columns, row)) for row in zip(*columns.values())],
    }


def _show(summary: dict[str, Any]) -> None:
    from jaxattack.core.norms import Norm

    if summary["images"] <= LISTED_IMAGES:
        rows = [{**row, "radius": float(row["radius"])} for row in summary["results"]]
        print_table("Each image", list(rows[0]), [list(row.values()) for row in rows])
    if summary["mean_radius"] is not None:
        names = ["mean", "median", "min", "max"]
        norm = Norm.of(summary["norm"])
        title = f"Certified {norm.name} radius of the rightly classified images, in pixel units"
        how = [summary["method"], summary["inner"]]
        print_table(
            title, [*names, "method", "hidden layers"], [[summary[f"{n}_radius"] for n in names] + how]
        )
    if summary["robustness"]:
        shares = [(float(at["epsilon"]), f"{at['certified_accuracy']:.2%}") for at in summary["robustness"]]
        print_table("Certified accuracy", ["ε", "of all images"], shares)
    counts = [(status, count, summary["messages"][status]) for status, count in summary["statuses"].items()]
    print_table("Statuses", ["status", "images", "meaning"], counts)
