"""Tables 1-14 of "Minimum Adversarial Examples", our figures beside the paper's.

    python -m scripts.minimum_examples [--full] [--directions] [--model NAME]... [--data DIR] [--out DIR]

Models that are not bundled are trained first: briefly and, if convolutional, narrowed, unless `--full`.
An interrupted run resumes when the command is repeated. `--data` is a folder with mnist_test.npz,
cifar10_{train,test}.npz and tiny_imagenet_{train,val}.tar.gz; MNIST and CIFAR-10 are downloaded if missing.
"""

import argparse
import functools
import itertools
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jaxattack as ja
from jaxattack.models.catalogue import model_names
from jaxsweep.errors import InputError
from jaxsweep.files import write_csv
from jaxsweep.ui.terminal import print_table
from scripts import SHARED
from scripts import minimum_examples_paper as paper
from scripts.samples import is_right, load_split

STEPS = 50
NEVER = 1e9  # a confidence that no image reaches: the paper's baselines take all their steps
HEADER = ("table", "model", "accuracy", "attack", "at", "measure", "ours", "paper", "images")
BASELINES = {
    "PGD": functools.partial(ja.PGD, steps=STEPS, stride=2.5 / STEPS, confidence=NEVER),
    "BIM": functools.partial(ja.BIM, steps=STEPS, confidence=NEVER),
    "FGSM": ja.FGSM,
}
READINGS = {  # of the paper's method: as printed, and with the trials and the walk that we add
    "Algorithm 1": functools.partial(ja.ControlledLp, steps=STEPS, growth=STEPS),
    "ControlledLp": functools.partial(ja.ControlledLp, steps=STEPS),
}


class Plan(NamedTuple):
    data: str
    scale: float  # of the paper's radii, against pixels in [0, 1]
    images: int  # in the quick setting, like the next two
    architecture: str = ""
    training_images: int = 0


PLANS = {
    "mnist-mlp": Plan("mnist", 1, 200),
    "cifar10-mlp-6x1024": Plan("cifar10", 255, 64),
    "mlp-7x1024": Plan("cifar10", 255, 32, "mlp-7x1024", 10_000),
    "mlp-6x2048": Plan("cifar10", 255, 16, "mlp-6x2048", 5_000),
    "cnn7": Plan("tiny_imagenet", 1, 8, "cnn7-8", 6_000),
    "wide-resnet": Plan("cifar10", 255, 8, "wide-resnet-8", 6_000),
    "resnext": Plan("cifar10", 255, 8, "resnext-4", 6_000),
    "densenet": Plan("cifar10", 255, 8, "densenet-4", 6_000),
}
FULL_IMAGES, FULL_EPOCHS, BOUND_IMAGES = 1000, 20, 16


class Subject:
    """A model with its first rightly classified test images."""

    def __init__(self, name, options):
        self.name, self.plan = name, PLANS[name]
        self.folder = options.out / ("full" if options.full else "quick") / name
        self.model = ja.load_model(name) if name in model_names() else self._trained(options)
        images, labels = load_split(options.data, self.plan.data, "test", None if options.full else 1000)
        right = is_right(self.model, images, labels)
        chosen = np.flatnonzero(right)[: FULL_IMAGES if options.full else self.plan.images]
        self.images, self.labels, self.accuracy = images[chosen], labels[chosen], f"{right.mean():.1%}"

    def run(self, title, attacks, count=None):
        """Each attack's columns, by its key in `attacks`."""
        named = {str(key): method for key, method in attacks.items()}
        sample = self.images[:count], self.labels[:count]
        rows = ja.sweep(jax.random.key(0), self.model, *sample, named, out=self.folder / title).rows
        return {
            key: {name: column[rows["attack"] == str(key)] for name, column in rows.items()}
            for key in attacks
        }

    def row(self, table, attack, at, measure, columns, printed=""):
        values = columns[measure]
        ours = {"success": 100 * values.mean(), "seconds": values.sum()}.get(measure, values.mean())
        return table, self.name, self.accuracy, attack, at, measure, float(ours), printed, len(values)

    def _trained(self, options):
        sample = load_split(
            options.data, self.plan.data, "train", None if options.full else self.plan.training_images
        )
        architecture, epochs = (self.name, FULL_EPOCHS) if options.full else (self.plan.architecture, 1)
        rate = 3e-4 if architecture.startswith("mlp") else 2e-3
        out = self.folder / "model"
        return ja.train(
            jax.random.key(0),
            architecture,
            *sample,
            epochs=epochs,
            learning_rate=rate,
            out=out,
            progress=True,
        )


def fixed_radius(subject):
    """Tables 1-6 and 9-12."""
    scale = subject.plan.scale
    for number, experiment in enumerate(each for each in paper.FIXED_RADIUS if each.model == subject.name):
        makers = {
            name: BASELINES[name] for name in BASELINES if name in experiment.distances | experiment.successes
        }
        makers |= READINGS
        found = subject.run(
            f"fixed-{number}",
            {
                (name, radius): make(radius / scale)
                for name, make in makers.items()
                for radius in experiment.radii
            },
        )
        for name, series in experiment.distances.items():
            for radius, printed in zip(experiment.radii, series.values):
                yield subject.row(
                    series.table, name, radius / scale, "l2", found[name, radius], printed / scale
                )
        for listed, series in experiment.successes.items():
            for name in READINGS if listed == paper.OURS else [listed]:
                for radius, printed in zip(experiment.radii, series.values):
                    yield subject.row(
                        series.table, name, radius / scale, "success", found[name, radius], printed
                    )


def telling_radii(subject):
    """Table 4 again, at the radii within which 20, 50 and 80% of the images have an example."""
    closest = subject.run("closest", {"closest": ja.MinimumNorm()})["closest"]["l2"]
    radii = [float(f"{radius:.2g}") for radius in np.quantile(closest, [0.2, 0.5, 0.8])]
    makers = {"FGSM": ja.FGSM, "PGD": functools.partial(ja.PGD, stride=2.5 / STEPS), **READINGS}
    attacks = {(name, radius): make(radius) for name, make in makers.items() for radius in radii}
    for (name, radius), columns in subject.run("telling", attacks).items():
        yield subject.row(4, name, radius, "success", columns)


def free_radius(subject):
    """Tables 7 and 8: the paper's method at each baseline's mean distance."""
    table, scale, figures = (
        7 if subject.name == "mnist-mlp" else 8,
        subject.plan.scale,
        paper.FREE_RADIUS[subject.name],
    )
    baselines = subject.run(
        "free", {"Square": ja.Square(figures["Square"][0] / scale), "DeepFool": ja.DeepFool()}
    )
    radii = {name: float(columns["l2"].mean()) for name, columns in baselines.items()}
    attacks = {
        (name, baseline): make(radius)
        for name, make in READINGS.items()
        for baseline, radius in radii.items()
    }
    matched = subject.run("matched", attacks)
    for baseline, (distance, success, ours) in figures.items():
        yield subject.row(table, baseline, "", "l2", baselines[baseline], distance / scale)
        yield subject.row(table, baseline, radii[baseline], "success", baselines[baseline], success)
        for name in READINGS:
            yield subject.row(table, name, radii[baseline], "success", matched[name, baseline], ours)


def similarity(subject):
    """Table 13."""
    figures = paper.SIMILARITY[subject.name]
    for target, columns in subject.run(
        "ssim", {target: ja.ControlledSSIM(target) for target in figures}
    ).items():
        yield subject.row(13, "ControlledSSIM", target, "ssim", columns, target)
        yield subject.row(13, "ControlledSSIM", target, "success", columns, figures[target])


def dct_term(subject):
    """Table 14. Our seconds are for all the images; the paper doesn't say what its own are for."""
    attacks = {
        (radius, alpha): READINGS["Algorithm 1"](radius, alpha=float(alpha))
        for radius, alpha in paper.DCT_TERM
    }
    for (radius, alpha), columns in subject.run("dct", attacks).items():
        for measure, printed in zip(
            ("l2", "success", "ssim", "seconds"), (radius, *paper.DCT_TERM[radius, alpha])
        ):
            yield subject.row(14, f"Algorithm 1, α = {alpha}", radius, measure, columns, printed)


def directions(subject):
    """Table 3 again, with Algorithm 1 along the bound gap's gradient and along the margin's, at ε_NNS + τ."""
    attacks = {
        (direction, tau): ja.ControlledLp(tau=tau, steps=5, growth=5, direction=direction)
        for direction, tau in itertools.product(("bound", "margin"), (0.6, 0.9))
    }
    for (direction, tau), columns in subject.run("directions", attacks, BOUND_IMAGES).items():
        yield subject.row(3, f"Algorithm 1, 5 steps, {direction}", f"τ = {tau}", "success", columns)


def experiments(name, options):
    yield fixed_radius
    if name in paper.FREE_RADIUS:
        yield from (free_radius, similarity)
        yield dct_term if name == "mnist-mlp" else telling_radii
    if name == "mnist-mlp" and (options.directions or options.full):
        yield directions


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--full", action="store_true", help="full-size models and 1,000 images: for a GPU")
    parser.add_argument("--model", action="append", choices=PLANS, help="only this model's rows")
    parser.add_argument("--directions", action="store_true", help="add the bound gap's direction: slow")
    parser.add_argument("--data", type=Path, default=SHARED / "data")
    parser.add_argument("--out", type=Path, default=Path("results/minimum-examples"))
    options = parser.parse_args()
    rows = []
    for name in options.model or PLANS:
        try:
            subject = Subject(name, options)
        except InputError as error:
            print(f"{name} is left out: {error}")
            continue
        rows += [row for experiment in experiments(name, options) for row in experiment(subject)]
    rows.sort(key=lambda row: row[0])
    for table, group in itertools.groupby(rows, lambda row: row[0]):
        print_table(f"Table {table}", HEADER[1:], (row[1:] for row in group))
    write_csv(options.out / "tables.csv", HEADER, rows)


if __name__ == "__main__":
    main()
