"""Tables 1-5 of the AS-ES paper, our figures beside the paper's, and PatchSearch against its rivals.

    python -m scripts.as_es [--full] [--images N] [--data FOLDER] [--out FOLDER] [STUDY ...]

An interrupted run resumes when the command is repeated. `--data` is a folder with mnist_test.npz,
cifar10_test.npz and tiny_imagenet_val.tar.gz; the first two are downloaded if missing.
"""

import argparse
import functools
import math
from pathlib import Path
from typing import NamedTuple

import jax

import jaxattack as ja
from jaxattack.reports.findings import MEASURES, measures
from jaxsweep.errors import InputError
from jaxsweep.files import write_csv
from jaxsweep.ui.terminal import print_table
from scripts import SHARED
from scripts.samples import load_split, rightly_classified

EARLY = 50  # the budget at which ρ is taken
PAPER_IMAGES = 1000
HEADER = ("attack", "source", "images", "ASR", "AQ", "L0", "L1", "L2", "L∞", "SSIM", "ρ")
BLANK = ""
# Each entry is the paper's ASR, AQ, L0, L1, L2 and ρ; a blank is not printed there.
MNIST = {
    "ZOO": (0.001, 832, 784, 2.458, 48.764, BLANK),
    "AutoZOOM": (0.063, 586, 784, 1.653, 29.451, 4202.85),
    "Square": (0.412, 301, 274.47, 32.178, 2.977, 10.904),
    "CornerSearch": (0.045, 657, 1.089, 1.078, 1.026, BLANK),
    "AS-ES": (0.585, 164, 4, 1.043, 0.925, 3.069),
}
CIFAR = {
    "ZOO": (0.092, 758, 3072, 4.913, 56.748, 14183.75),
    "AutoZOOM": (0.316, 625, 3072, 3.704, 32.152, 1284.81),
    "Square": (0.784, 417, 1758.57, 29.067, 2.974, 13.123),
    "CornerSearch": (0.462, 854, 3.275, 2.025, 1.171, BLANK),
    "One-Pixel": (0.002, 897, 3, 1.902, 0.945, BLANK),
    "AS-ES": (0.818, 168, 27, 1.773, 0.913, 1.892),
}
IMAGENET = {
    "ZOO": (0.005, 914, 12288, 11.318, 65.472, BLANK),
    "AutoZOOM": (0.347, 896, 12288, 7.762, 43.823, 504.581),
    "Square": (0.614, 386, 8923.097, 189.115, 4.972, 12.634),
    "One-Pixel": (0.011, 852, 3, 1.795, 1.102, BLANK),
    "AS-ES": (0.763, 154, 108, 5.413, 0.948, 1.706),
}
CIFAR_SIDES = {
    1: (0.411, 187, 3, BLANK, BLANK, 2.988),
    2: (0.564, 182, 9, BLANK, BLANK, 1.973),
    3: (0.818, 168, 27, BLANK, BLANK, 1.892),
    4: (0.824, 150, 48, BLANK, BLANK, 2.062),
    5: (0.881, 126, 75, BLANK, BLANK, 2.221),
}
IMAGENET_SIDES = {
    3: (0.575, 168, 27, BLANK, BLANK, 3.178),
    6: (0.763, 154, 108, BLANK, BLANK, 1.706),
    9: (0.774, 152, 243, BLANK, BLANK, 4.153),
    12: (0.812, 138, 432, BLANK, BLANK, 6.347),
    15: (0.843, 133, 675, BLANK, BLANK, 7.206),
}
WINDOWS = {  # the column headed L0 holds L2
    10: (0.769, 171, BLANK, BLANK, 0.942, 1.936),
    20: (0.755, 176, BLANK, BLANK, 0.949, 1.981),
    30: (0.818, 168, BLANK, BLANK, 0.913, 1.892),
    50: (0.733, 184, BLANK, BLANK, 0.953, 1.955),
    100: (0.797, 189, BLANK, BLANK, 0.968, 1.978),
}


class Study(NamedTuple):
    title: str
    model: str | Path
    data: str
    images: int  # in the quick setting
    budgets: tuple[int, ...]  # the paper's is the last
    attacks: dict[str, tuple]  # each attack, and the paper's figures or None


def comparison(figures, square_radius):
    attacks = {
        "ZOO": ja.ZOO(),
        "AutoZOOM": ja.AutoZOOM(),
        "Square": ja.Square(square_radius, 2),
        "CornerSearch": ja.CornerSearch(),
        "One-Pixel": ja.OnePixel(),
        "AS-ES": ja.ASES(),
    }
    return {name: (attacks[name], printed) for name, printed in figures.items()} | {
        "PatchSearch": (ja.PatchSearch(), None)
    }


def studies():
    def on(model, data, budget):
        return lambda title, images, attacks: Study(title, model, data, images, (EARLY, budget), attacks)

    def sides(figures):
        return {f"m = {side}": (ja.ASES(side), printed) for side, printed in figures.items()}

    def rivals(model, images, *budgets):
        patches = {"PatchSearch": ja.PatchSearch(), "RandomPatch": ja.RandomPatch(), "AS-ES": ja.ASES()}
        attacks = {name: (method, None) for name, method in patches.items()}
        return Study("One 3 × 3 patch, L2 ≤ 1", model, "cifar10", images, budgets, attacks)

    mnist, cifar = on("mnist-vgg16", "mnist", 1000), on("cifar10-vgg16", "cifar10", 1000)
    imagenet = on("tiny-imagenet-vgg16", "tiny_imagenet", 500)
    windows = {f"W = {window}": (ja.ASES(window=window), printed) for window, printed in WINDOWS.items()}
    windows["no UCB"] = ja.ASES(temperature=1e9), None
    return {
        "table-1": mnist("Table 1", 32, comparison(MNIST, 3.0)),
        "table-2": cifar("Table 2", 12, comparison(CIFAR, 3.0)),
        "table-3": imagenet("Table 3", 6, comparison(IMAGENET, 5.0)),
        "table-4-cifar": cifar("Table 4", 12, sides(CIFAR_SIDES)),
        "table-4-imagenet": imagenet("Table 4", 6, sides(IMAGENET_SIDES)),
        "table-5": cifar("Table 5", 6, windows),
        "patches-resnet": rivals(SHARED / "models" / "cifar10_resnet20.onnx", 200, EARLY, 200, 1000),
        "patches-lenet": rivals(SHARED / "models" / "cifar10_lenet.onnx", 200, EARLY, 200, 1000),
        "patches-vgg": rivals("cifar10-vgg16", 100, EARLY, 200, 1000),
    }


@functools.cache
def sample(source, data, count, folder):
    """A model and its first `count` rightly classified test images."""
    model = ja.load_model(source)
    images, labels = load_split(folder, data, "test", 4 * count + 100)
    return model, *rightly_classified(model, images, labels, count)


def run(name, study, options):
    """Each attack's measures at each budget. Each budget is a run of its own, since attacks plan for it."""
    count = options.images or (PAPER_IMAGES if options.full else study.images)
    methods = {
        f"{attack} at {budget}": method.replace(queries=budget)
        for attack, (method, _) in study.attacks.items()
        for budget in study.budgets
    }
    subject = sample(study.model, study.data, count, options.data)
    rows = ja.sweep(
        jax.random.key(0), *subject, methods, out=options.out / f"{name}-{count}", progress=True
    ).rows

    def measured(method):
        return measures({column: values[rows["attack"] == method] for column, values in rows.items()})

    return {
        attack: [measured(f"{attack} at {budget}") for budget in study.budgets] for attack in study.attacks
    }


def beside_paper(study, found):
    for attack, (early, late) in found.items():
        rho = early["mean_l2"] / early["success_rate"] if early["successes"] else math.nan  # Eq. 22
        ours = late["success_rate"], *(late[f"mean_{measure}"] for measure in MEASURES), rho
        yield attack, "ours", late["attacked"], *(BLANK if math.isnan(value) else value for value in ours)
        if printed := study.attacks[attack][1]:
            yield attack, "paper", PAPER_IMAGES, *printed[:5], BLANK, BLANK, printed[5]


def main():
    known = studies()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"of {', '.join(known)}; all by default")
    parser.add_argument("--full", action="store_true", help="the paper's 1,000 images: for a GPU")
    parser.add_argument("--images", type=int, help="this many images in each study")
    parser.add_argument("--data", type=Path, default=SHARED / "data")
    parser.add_argument("--out", type=Path, default=Path("results/as-es"))
    options = parser.parse_args()
    if unknown := set(options.studies) - set(known):
        parser.error(f"unknown study {min(unknown)!r}")
    for name in options.studies or known:
        study = known[name]
        try:
            found = run(name, study, options)
        except InputError as error:
            print(f"{name} is left out: {error}")
            continue
        if name.startswith("table"):
            header, rows = HEADER, list(beside_paper(study, found))
        else:
            header = "attack", "images", *(f"ASR at {budget}" for budget in study.budgets)
            rows = [
                (attack, at[0]["attacked"], *(each["success_rate"] for each in at))
                for attack, at in found.items()
            ]
        print_table(f"{study.title}, {Path(study.model).stem}", header, rows)
        write_csv(options.out / f"{name}.csv", header, rows)


if __name__ == "__main__":
    main()
