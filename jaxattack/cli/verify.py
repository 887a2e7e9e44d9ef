"""`jaxattack verify`: decide a VNN-LIB property of an ONNX network, and answer as VNN-COMP requires."""

import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from jaxsweep.errors import InputError
from jaxsweep.files import to_json, write_text
from jaxsweep.ui.cli import JsonOption

FORMAT_VERSION = 1
RESULTS = (b"", b"unsat", b"sat", b"timeout", b"unknown", b"error", b"holds", b"violated")  # of any verifier


def command(
    network: Annotated[Path, typer.Argument(metavar="NETWORK.onnx", help="The network.")],
    property: Annotated[Path, typer.Argument(metavar="PROPERTY.vnnlib", help="What must not happen.")],
    time_limit: Annotated[
        float, typer.Option(metavar="SECONDS", help="For everything, compilation included.")
    ] = 300,
    result: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the answer here.")] = None,
    split: Annotated[
        Literal["auto", "inputs", "neurons"],
        typer.Option(help="What branch and bound splits. auto takes the inputs if there are up to 10."),
    ] = "auto",
    json: JsonOption = False,
    force: Annotated[
        bool, typer.Option("--force", help="Let --result replace a file that holds no earlier answer.")
    ] = False,
) -> None:
    """Prove a VNN-LIB property of a network (unsat), or find a counterexample (sat)."""
    began = time.monotonic()
    if result and result.exists() and not result.is_file():
        raise InputError(f"--result must name a file, and {result} is not one")
    if result and result.exists() and not force:
        with result.open("rb") as file:
            if file.readline(20).strip() not in RESULTS:
                raise InputError(f"{result} holds something other than an answer; --force replaces it")

    from jaxattack.driver.properties import verify_property

    left = max(time_limit - (time.monotonic() - began), 1e-9) if time_limit > 0 else time_limit
    answer = verify_property(network, property, left, split)
    print(to_json({"version": FORMAT_VERSION, **vars(answer)}) if json else answer)
    if result:
        write_text(result, f"{answer}\n")
