"""`jaxattack models`"""

from typing import Annotated

import typer

from jaxsweep.files import to_json
from jaxsweep.ui.cli import JsonOption
from jaxsweep.ui.terminal import print_table


def command(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Only these names or trained folders.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """List the models that --model knows by name. With --json, print their whole cards."""
    from jaxattack.models.catalogue import find_card, model_names
    from jaxattack.models.loading import kind_of
    from jaxsweep.errors import InputError

    if others := [name for name in names or () if kind_of(name) != "card"]:
        raise InputError(f"{others[0]} has no card: only named models and trained folders have one")
    cards = {name: find_card(name) for name in names or model_names()}
    if json:
        print(to_json({"models": [{"name": name, **card.model_dump()} for name, card in cards.items()]}))
        return
    rows = []
    for name, card in cards.items():
        shape = " x ".join(map(str, card.input_shape))
        accuracy = "" if card.accuracy is None else f"{card.accuracy:.2%}"
        rows.append((name, card.architecture, shape, card.classes, card.data, accuracy))
    print_table("Models", ("name", "architecture", "input", "classes", "data", "test accuracy"), rows)
    for name, card in cards.items():
        if remarks := f"{card.robustness()} {card.notes}".strip():
            print(f"{name}: {remarks}")
