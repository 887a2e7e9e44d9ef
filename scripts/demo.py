"""Solve the paper's system, then certify and attack the bundled digits. Pictures go to out/demo."""

import argparse
import math
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxattack as ja
import jaxopt_ima as ima
from jaxsweep.ui.pages import new_figure, save_figure
from jaxsweep.ui.terminal import print_table
from scripts.fronts import points

DIGITS, SHOWN, TAU, EPSILON = 64, 8, 0.6, 0.1


def schedule(key: jax.Array) -> Figure:
    system = ima.example()
    proved, heuristic = ima.solve(key, system), ima.solve(key, system, "msq-mode")
    rows = [
        (
            level.level,
            level.method,
            level.status,
            len(level.front),
            level.front[0].utilization,
            level.front[-1].cost,
        )
        for solution in (proved, heuristic)
        for level in solution
    ]
    header = ["level", "method", "status", "points", "least utilization", "least time or delay"]
    print_table("The paper's system", header, rows)
    figure = ima.fronts_figure(proved)
    for axes, level in zip(figure.axes, heuristic):
        axes.lines[0].set_label("proved front")
        axes.plot(*points(level).T, "x", color="tab:red", label="MSQ-MODE, one run")
        axes.legend()
    return figure


def robustness(key: jax.Array) -> Figure:
    model, (images, labels) = ja.load_model("mnist-mlp"), ja.load_data("digits", limit=DIGITS)
    radius = ja.certify(model, images, labels, norm=2).radius
    methods = {f"ControlledLp at ε_NNS + {TAU}": ja.ControlledLp(tau=TAU), "AS-ES, 2 × 2, L2 ≤ 1": ja.ASES()}
    results = {
        name: ja.attack(key, model, images, labels, each, floors=radius) for name, each in methods.items()
    }
    rows = [
        (name, f"{result.success_rate:.0%}", int(result.queries.mean())) for name, result in results.items()
    ]
    title = f"{DIGITS} digits on mnist-mlp; mean certified L2 radius {radius.mean():.3f}"
    print_table(title, ["attack", "broken", "mean queries"], rows)

    result = next(iter(results.values()))
    figure = new_figure(1.45 * SHOWN, 4.9)
    for column, index in zip(figure.subplots(3, SHOWN).T, np.flatnonzero(result.success)):
        clean, example = images[index, ..., 0], result.adversarial[index, ..., 0]
        column[0].imshow(clean, cmap="gray", vmin=0, vmax=1)
        column[1].imshow(example - clean, cmap="RdBu_r", vmin=-0.25, vmax=0.25)
        column[2].imshow(example, cmap="gray", vmin=0, vmax=1)
        titles = (
            f"{labels[index]}, safe to {radius[index]:.2f}",
            f"change of {result.l2[index]:.2f}",
            f"taken for {result.predicted[index]}",
        )
        for axes, text in zip(column, titles):
            axes.set_title(text, fontsize="medium")
            axes.set(xticks=[], yticks=[])
    return figure


def remedy(key: jax.Array) -> None:
    images, labels = ja.load_data("digits", limit=DIGITS)
    rows = []
    for name, method in (("mnist-mlp", "crown"), ("mnist-certified", "ibp")):
        model = ja.load_model(name)
        radius = ja.certify(model, images, labels, math.inf, method=method).radius
        attacked = ja.attack(key, model, images, labels, ja.PGD(EPSILON, math.inf)).adversarial
        shares = (model(images).argmax(1) == labels, model(attacked).argmax(1) == labels, radius >= EPSILON)
        rows.append((name, *(f"{np.mean(share):.0%}" for share in shares)))
    title = f"Ordinary and certified training: accuracy on {DIGITS} digits at L∞ {EPSILON}"
    print_table(title, ["model", "clean", "under PGD", "certified"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/demo"))
    out, key = parser.parse_args().out, jax.random.key(0)
    save_figure(out / "fronts.png", schedule(key))
    save_figure(out / "digits.png", robustness(key))
    remedy(key)
    print(f"Wrote {out / 'fronts.png'} and {out / 'digits.png'}")


if __name__ == "__main__":
    main()
