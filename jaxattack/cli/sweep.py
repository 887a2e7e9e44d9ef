"""`jaxattack sweep`."""

from typing import Annotated

import typer

from jaxattack.cli.options import DEFAULT_MODEL, Inputs, with_inputs
from jaxattack.driver.methods import METHODS
from jaxsweep.errors import InputError
from jaxsweep.registry import parse_settings, parse_vary
from jaxsweep.results import ResultFolder
from jaxsweep.runs import command as shared
from jaxsweep.ui.cli import ForceOption, JsonOption, SeedOption, SetOption


@with_inputs
def command(
    inputs: Inputs,
    out: shared.OutOption,
    attack: Annotated[
        list[str], typer.Option("--attack", "--method", help=f"May be repeated: {', '.join(METHODS)}.")
    ],
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SOURCE", help="A bundled name, a folder, FILE.onnx or module:function; may be repeated."
        ),
    ] = None,
    seeds: shared.SeedsOption = 1,
    vary: shared.VaryOption = None,
    settings: SetOption = None,
    quantize: Annotated[bool, typer.Option("--quantize", help="Search among 8-bit images.")] = False,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="The most images in a call of the model.")
    ] = None,
    seed: SeedOption = 0,
    chunk_size: shared.ChunkOption = None,
    as_json: JsonOption = False,
    distributed: shared.DistributedOption = False,
    coordinator: shared.CoordinatorOption = None,
    processes: shared.ProcessesOption = None,
    process: shared.ProcessOption = None,
    force: ForceOption = False,
) -> None:
    """Run attacks, certify, verify or evaluate over a grid of settings, into a folder that resumes."""
    axes, fixed = parse_vary(vary), parse_settings(settings)
    shared.join(distributed, coordinator, processes, process)
    subjects = {source: inputs.open(source) for source in model or [DEFAULT_MODEL]}
    import jax
    import numpy as np

    from jaxattack.driver.sweeping import sweep

    first, *others = subjects.values()
    if not all(
        np.array_equal(each.labels, first.labels) and np.array_equal(each.images, first.images)
        for each in others
    ):
        raise InputError(
            "the models read the data in different sizes or with different labels: sweep them apart"
        )
    result = sweep(
        jax.random.key(seed),
        {source: subject.model for source, subject in subjects.items()},
        first.images,
        first.labels,
        METHODS.build_all(attack, fixed),
        seeds=seeds,
        vary=axes,
        batch_size=batch_size,
        quantize=quantize,
        out=ResultFolder(out, force),
        chunk_size=chunk_size,
        progress=True,
    )
    shared.report(result, as_json)
