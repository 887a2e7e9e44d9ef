"""`jaxattack train`"""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from jaxattack.cli.evaluate import parse_norm
from jaxattack.cli.options import DataOption, DataOptions, with_inputs
from jaxsweep.errors import InputError
from jaxsweep.files import to_json
from jaxsweep.numbers import parse_value
from jaxsweep.ui.cli import JsonOption, SeedOption


@with_inputs
def command(
    reading: DataOptions,
    data: DataOption,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for checkpoints and the model.")],
    architecture: Annotated[
        str,
        typer.Option(
            "--architecture",
            "--arch",
            metavar="NAME",
            help="mlp-DEPTHxWIDTH, vgg16, cnn4, cnn7, wide-resnet, resnext or densenet; or NAME-WIDTH.",
        ),
    ] = "mlp-3x1024",
    test_data: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE",
            help="For the card's accuracy; by default the source's test split, else a tenth held out.",
        ),
    ] = None,
    epochs: Annotated[float, typer.Option(help="Passes over the data; may be a fraction.")] = 10,
    batch_size: int = 128,
    learning_rate: Annotated[float, typer.Option(help="AdamW's peak rate.")] = 1e-3,
    head_rate_factor: Annotated[float, typer.Option(help="Multiplies the last layer's rate.")] = 1,
    weight_decay: float = 0.01,
    label_smoothing: float = 0,
    dropout: Annotated[float, typer.Option(help="Before the last layer.")] = 0,
    shift: Annotated[int, typer.Option(help="Move images by up to this many pixels.")] = 0,
    flip: Annotated[bool, typer.Option("--flip", help="Mirror half of the images.")] = False,
    start: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Copy the layers that fit from this name or folder.")
    ] = None,
    freeze: Annotated[
        list[str] | None,
        typer.Option(metavar="PREFIX", help="Keep these copied layers, such as features/conv1."),
    ] = None,
    robust: Annotated[
        Literal["pgd", "certified"] | None,
        typer.Option(help="Learn from PGD's examples, or from interval bounds."),
    ] = None,
    epsilon: Annotated[
        str | None, typer.Option(metavar="RADIUS", help="With --robust: such as 0.1 or 8/255.")
    ] = None,
    norm: Annotated[
        str, typer.Option(metavar="1|2|inf", help="With --robust: the norm of --epsilon.")
    ] = "inf",
    attack_steps: Annotated[int, typer.Option(help="With --robust pgd: gradients for each batch.")] = 7,
    int8: Annotated[
        bool, typer.Option("--int8", help="Store the weights in a quarter of the space.")
    ] = False,
    checkpoint_seconds: Annotated[float, typer.Option(min=0, help="Time between checkpoints.")] = 60,
    seed: SeedOption = 0,
    json: JsonOption = False,
) -> None:
    """Train a network into a folder that --model opens. Repeat the command to resume it."""
    from jaxattack.data.splitting import open_for_training
    from jaxattack.models.card import Recipe, parse_architecture, read_card

    settings = {name: value for name, value in locals().items() if name in Recipe.model_fields}
    threat = {"epsilon": epsilon and parse_value(epsilon), "norm": parse_norm(norm)}
    recipe = Recipe.checked(**settings | threat | {"freeze": freeze or ()})
    parse_architecture(architecture)
    if out.is_file():
        raise InputError(f"--out {out} is a file, not a folder")
    learn, test = open_for_training(data, test_data, **dataclasses.asdict(reading))
    for note in (*learn.notes, f"Training on {len(learn.labels):,} images of shape {learn.images.shape[1:]}"):
        print(note, file=sys.stderr)

    import jax

    from jaxattack.training.trainer import train

    train(
        jax.random.key(seed),
        architecture,
        learn.images,
        learn.labels,
        test=(test.images, test.labels) if test else None,
        out=out,
        int8=int8,
        class_names=learn.class_names,
        data=Path(data).resolve().name,
        checkpoint_seconds=checkpoint_seconds,
        progress=True,
        **recipe.model_dump(),
    )
    card = read_card(out)
    if json:
        print(to_json({"model": str(out), **card.model_dump()}))
    else:
        score = f": {card.accuracy:.2%} of {card.test_images:,} unseen images" if card.test_images else ""
        print(f"{out} holds {architecture}{score}")
        if card.robust_accuracy is not None:
            print(card.robustness())
