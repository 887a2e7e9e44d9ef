"""Write docs/reference.md from the code: public names, parameters and options."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import typer

import jaxattack
import jaxopt_ima
import jaxsweep
from jaxattack.attacks import ATTACKS
from jaxopt_ima.algorithms import ALGORITHMS
from jaxsweep.files import write_text
from jaxsweep.registry import Registry
from jaxsweep.ui.cli import application

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference.md"
INTRODUCTION = """# Reference

`python -m scripts.reference` writes this page from the code. `help(name)` and `COMMAND --help` say more.

Both commands exit with 0 when done; with 1 if there is no feasible allocation or a check failed; and with 2 \
on bad input, which Python callers get as `jaxsweep.InputError`. With `--json`, standard output is one JSON \
document. Progress goes to standard error.

A parameter in **bold** is static: each new value compiles again. The others are traced."""


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def table(title: str, *header: str) -> Iterator[str]:
    yield from ("", title, "", row(*header), row(*["---"] * len(header)))


def summary(thing: Any) -> str:
    """The first sentence of a docstring."""
    paragraph = " ".join(inspect.cleandoc(thing.__doc__ or "").split("\n\n")[0].split())
    return re.split(r"(?<=[a-z)\]`]\.) (?=[A-Z`])", paragraph)[0]


def names(package: ModuleType, methods: list[type]) -> Iterator[str]:
    yield from table(f"## {package.__name__}", "Name", "What it is")
    for name in package.__all__:
        thing = getattr(package, name)
        if thing in methods or inspect.ismodule(thing):
            continue
        if not inspect.isclass(thing):
            bare = [
                each.replace(annotation=each.empty) for each in inspect.signature(thing).parameters.values()
            ]
            name += str(inspect.Signature(bare))
        yield row(f"`{name}`", summary(thing))


def parameters(title: str, registry: Registry) -> Iterator[str]:
    yield from table(f"### {title}", "Class", "In commands", "Parameters and defaults")
    for name, kind in registry.items():
        texts = [
            ("**`{}={!r}`**" if field.metadata.get("static") else "`{}={!r}`").format(
                field.name, field.default
            )
            for field in dataclasses.fields(kind)
        ]
        yield row(f"`{kind.__name__}`", f"`{name}`", ", ".join(texts))


def commands(package: ModuleType, name: str) -> Iterator[str]:
    yield from table(f"### The `{name}` command", "Subcommand", "What it does", "Options")
    group: Any = typer.main.get_command(application(f"{package.__name__}.cli", ""))
    for word, command in group.commands.items():
        arguments = [each.metavar or each.name.upper() for each in command.params if each.opts[0][0] != "-"]
        options = [f"`{each.opts[0]}`" for each in command.params if each.opts[0][0] == "-"]
        yield row(f"`{' '.join([word, *arguments])}`", summary(command.callback), " ".join(options))


def page() -> str:
    lines = [INTRODUCTION]
    for package, title, registry, command in (
        (jaxopt_ima, "Algorithms", ALGORITHMS, "jaxopt-ima"),
        (jaxattack, "Attacks", ATTACKS, "jaxattack"),
    ):
        lines += [*names(package, list(registry.values())), *parameters(title, registry)]
        lines += commands(package, command)
    return "\n".join([*lines, *names(jaxsweep, []), ""])


if __name__ == "__main__":
    write_text(PAGE, page())
