"""Gradient attacks against Foolbox and torchattacks, on the same weights and rightly classified images."""

import functools
import json
import math
import tempfile

import jax
import numpy as np

import jaxattack as ja
from jaxattack.core.inputs import as_images
from jaxattack.core.norms import Norm
from scripts import SHARED
from scripts.benchmarks.harness import Row, command, timed
from scripts.samples import CIFAR, RESNET, rightly_classified

STEPS = 50
NEVER = 1e9  # a confidence that no image reaches, so that every one takes all its steps


class Bench:
    """One model and its images, for both frameworks."""

    def __init__(self, source, data, count):
        import foolbox
        import torch

        from scripts.benchmarks.torch_twins import twin

        self.model, self.twin = ja.load_model(source), twin(source)
        self.foolbox = foolbox.PyTorchModel(self.twin, bounds=(0, 1))
        images, labels = (array[: 3 * count] for array in ja.load_data(data))
        self.images, self.labels = rightly_classified(self.model, as_images(images), labels, count)
        self.tensors = (
            torch.tensor(self.images.transpose(0, 3, 1, 2).copy()),
            torch.tensor(self.labels).long(),
        )
        np.testing.assert_allclose(self.twin(self.tensors[0]), self.model(self.images), atol=1e-3)
        self.name = f"{len(self.images)} images, {getattr(source, 'stem', source)}"
        torch.manual_seed(0)

    def ours(self, method):
        return ja.attack(jax.random.key(0), self.model, self.images, self.labels, method).adversarial

    def peer(self, attack, epsilon=None):
        return attack(self.foolbox, *self.tensors, epsilons=epsilon)[1].permute(0, 2, 3, 1).numpy()

    def distances(self, examples, norm):
        """Of the examples that the PyTorch model misclassifies; infinite for the others."""
        tensor = self.tensors[0].new_tensor(examples.transpose(0, 3, 1, 2))
        fooled = self.twin(tensor).argmax(1).numpy() != self.labels
        changes = (examples - self.images).reshape(len(examples), -1)
        return np.where(fooled, np.linalg.norm(changes, norm, axis=1), np.inf)

    def broken(self, examples):
        return f"{np.isfinite(self.distances(examples, 2)).sum()} broken"

    def closest(self, norm, examples):
        distances = self.distances(examples, norm)
        return f"median {np.median(distances):.4g}, {np.isfinite(distances).sum()} broken"

    def rows(self, work, judge, ours, peers):
        for solver, call in (ours | peers).items():
            first, warm, examples = timed(call, repeats=1)
            yield Row(f"{work}, {self.name}", solver, first, warm, judge(examples), peer=solver in peers)


def _fixed_radius(bench, radius):
    import foolbox
    import torchattacks

    stride = 2.5 / STEPS
    torch_pgd = torchattacks.PGDL2(bench.twin, radius, stride * radius, STEPS)
    foolbox_pgd = foolbox.attacks.L2PGD(rel_stepsize=stride, steps=STEPS)
    ours = {
        "PGD": lambda: bench.ours(ja.PGD(radius, 2, STEPS)),
        "PGD, the peers' stride, no early stop": lambda: bench.ours(ja.PGD(radius, 2, STEPS, stride, NEVER)),
        "ControlledLp": lambda: bench.ours(ja.ControlledLp(radius, steps=STEPS)),
    }
    peers = {
        "torchattacks PGD": lambda: torch_pgd(*bench.tensors).permute(0, 2, 3, 1).numpy(),
        "Foolbox PGD": lambda: bench.peer(foolbox_pgd, radius),
    }
    return bench.rows(f"L2 ≤ {radius}, {STEPS} steps", bench.broken, ours, peers)


def _minimum(bench, norm):
    from foolbox import attacks

    peer = {1: attacks.L1FMNAttack, 2: attacks.DDNAttack, math.inf: attacks.LInfFMNAttack}[norm]()
    return bench.rows(
        f"Closest example in {Norm.of(norm).name}",
        functools.partial(bench.closest, norm),
        {"MinimumNorm": lambda: bench.ours(ja.MinimumNorm(norm))},
        {f"Foolbox {'DDN' if norm == 2 else 'FMN'}": lambda: bench.peer(peer)},
    )


def case_pgd_mnist():
    return _fixed_radius(Bench("mnist-mlp", "digits", 200), 1.2)


def case_pgd_cifar_mlp():
    return _fixed_radius(Bench("cifar10-mlp-6x1024", CIFAR, 100), 0.5)


def case_pgd_resnet():
    return _fixed_radius(Bench(RESNET, CIFAR, 32), 0.12)


def case_pgd_resnet18():
    return _fixed_radius(Bench("timm/resnet18.a1_in1k", SHARED / "data/imagenet_224_sample.npz", 8), 0.3)


def case_minimum_norm_mnist():
    bench = Bench("mnist-mlp", "digits", 200)
    for norm in (2, 1, math.inf):
        yield from _minimum(bench, norm)


def case_minimum_norm_resnet():
    return _minimum(Bench(RESNET, CIFAR, 32), 2)


def case_evaluate_command():
    with tempfile.TemporaryDirectory() as folder:
        first, warm, text = timed(
            lambda: command("jaxattack", "evaluate", "--json", "--out", folder), repeats=1
        )
    quality = "median bracket {lower:.3f} to {upper:.3f}".format(**json.loads(text)["median_bracket"])
    yield Row("jaxattack evaluate --out, 256 images, mnist-mlp", "command", first, warm, quality)
