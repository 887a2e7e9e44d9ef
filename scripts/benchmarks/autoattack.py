"""`evaluate` beside torchattacks' AutoAttack, on the same weights and images.

The benchmark case times the three robust networks. `python -m scripts.benchmarks.autoattack [NAME ...]`
prints both attacked accuracies for every network and defence, in L∞ and L2.
"""

import math
import sys

import jax
import numpy as np

import jaxattack as ja
from jaxattack.core.inputs import as_images
from jaxattack.core.norms import Norm
from scripts.benchmarks import defences
from scripts.benchmarks.harness import Row, timed

ROBUST = ("mnist_cnn_a_adv", "mnist_madry_tiny", "cifar10_cnn_a_mix")


def solvers(name, norm):
    """Two functions that give the attacked accuracy: ours, and AutoAttack's."""
    subject = defences.SUBJECTS[name]
    model, twin, epsilon = defences.model(subject), defences.twin(subject), subject.epsilons[norm]
    images, labels = ja.load_data(subject.data, limit=subject.count)
    images = as_images(images)

    def ours():
        evaluation = ja.evaluate(jax.random.key(0), model, images, labels, norm, [epsilon], method="none")
        return evaluation.attacked_accuracy(epsilon)

    return ours, lambda: np.mean(defences.autoattack(twin, images, labels, norm, epsilon))


def case_autoattack():
    for name in ROBUST:
        ours, peer = solvers(name, math.inf)
        work = f"Attacked accuracy in L∞, 200 images, {name}"
        first, warm, accuracy = timed(ours, repeats=1)
        yield Row(work, "evaluate", first, warm, f"{accuracy:.1%}")
        _, seconds, accuracy = timed(peer, repeats=0)
        yield Row(work, "torchattacks AutoAttack", math.nan, seconds, f"{accuracy:.1%}", peer=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or defences.SUBJECTS:
        for norm, epsilon in defences.SUBJECTS[name].epsilons.items():
            ours, peer = solvers(name, norm)
            print(f"{name}, {Norm.of(norm).name} {epsilon:.4g}: ours {ours():.1%}, AutoAttack {peer():.1%}")
