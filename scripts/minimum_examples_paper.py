"""The figures printed in Du, Liu and Yan, "Minimum Adversarial Examples", Entropy 24, 396 (CC BY 4.0).

Success rates are in per cent. The paper's radii for CIFAR-10 are kept on its own scale.
"""

from typing import NamedTuple


class Series(NamedTuple):
    """One attack over an experiment's radii."""

    table: int
    values: tuple[float, ...]


class FixedRadius(NamedTuple):
    """One model at several L2 radii. "paper's method" is the row that the paper calls "Our L2"."""

    model: str
    radii: tuple[float, ...]
    distances: dict[str, Series]  # mean L2 of the change
    successes: dict[str, Series]


OURS = "paper's method"
_CIFAR_RADII, _DEEP_RADII = (20, 25, 30, 37), (1, 5, 10, 30, 60, 80)


def _cifar_mlp(model, iterated, single, pgd, bim, fgsm, ours):
    distances = {"PGD": Series(2, iterated), "BIM": Series(2, iterated), "FGSM": Series(2, single)}
    successes = {"PGD": Series(4, pgd), "BIM": Series(4, bim), OURS: Series(4, ours), "FGSM": Series(6, fgsm)}
    return FixedRadius(model, _CIFAR_RADII, distances, successes)


def _convolutional(model, table, radii, fgsm, ours):
    distances = {"FGSM": Series(table, tuple(radius - 0.001 for radius in radii))}
    return FixedRadius(
        model, radii, distances, {"FGSM": Series(table + 1, fgsm), OURS: Series(table + 1, ours)}
    )


FIXED_RADIUS = (
    FixedRadius(
        "mnist-mlp",
        (0.4, 0.8, 1.2, 1.4),
        {
            "PGD": Series(1, (0.399, 0.799, 1.199, 1.399)),
            "BIM": Series(1, (0.399, 0.799, 1.199, 1.399)),
            "FGSM": Series(1, (0.399, 0.494, 1.018, 1.191)),
        },
        {
            "PGD": Series(3, (10.27, 22.48, 77.31, 86.26)),
            "BIM": Series(3, (10.27, 39.36, 77.51, 86.57)),
            OURS: Series(3, (22.40, 72.96, 91.62, 95.01)),
        },
    ),
    FixedRadius(
        "mnist-mlp",
        (0.399, 0.494, 1.018, 1.191),
        {},
        {"FGSM": Series(5, (7.12, 39.60, 49.54, 61.85)), OURS: Series(5, (22.00, 40.26, 90.00, 91.62))},
    ),
    _cifar_mlp(
        "cifar10-mlp-6x1024",
        (19.573, 24.062, 28.070, 32.630),
        (19.568, 24.065, 28.058, 32.619),
        (17.36, 24.86, 31.99, 38.39),
        (17.36, 24.86, 31.99, 38.39),
        (17.36, 25.04, 31.99, 38.39),
        (66.80, 69.20, 72.80, 79.00),
    ),
    _cifar_mlp(
        "mlp-7x1024",
        (19.703, 24.130, 28.002, 32.636),
        (19.703, 24.123, 27.993, 32.624),
        (22.28, 28.10, 32.40, 39.22),
        (22.28, 28.17, 32.41, 39.22),
        (22.28, 28.10, 32.40, 39.22),
        (83.60, 88.00, 94.00, 90.20),
    ),
    _cifar_mlp(
        "mlp-6x2048",
        (19.776, 24.347, 28.598, 33.613),
        (19.774, 24.345, 28.593, 33.604),
        (18.19, 27.38, 34.45, 41.34),
        (18.19, 27.38, 34.45, 41.34),
        (18.19, 27.38, 34.45, 41.34),
        (73.60, 78.00, 81.60, 86.80),
    ),
    _convolutional("cnn7", 9, (1, 2, 4, 6), (50.4, 64.5, 75.5, 79.3), (22.0, 55.5, 80.5, 88.0)),
    _convolutional(
        "wide-resnet", 11, _DEEP_RADII, (28.5, 44.5, 51, 68, 87.5, 87), (25, 47.5, 66, 90.5, 99.5, 100)
    ),
    _convolutional(
        "resnext", 11, _DEEP_RADII, (23.5, 30.5, 34, 51.5, 67.5, 74), (21.5, 41, 51.5, 87.5, 93.5, 90)
    ),
    _convolutional("densenet", 11, _DEEP_RADII, (25.5, 33, 36, 43.5, 53.5, 55.5), (30, 38.5, 51, 70, 77, 77)),
)

# Tables 7 and 8: each baseline's mean L2, its success, and the success of the paper's method at that L2.
FREE_RADIUS = {
    "mnist-mlp": {"Square": (6.020, 99.89, 100.0), "DeepFool": (14.935, 100.0, 100.0)},
    "cifar10-mlp-6x1024": {"Square": (41.424, 80.80, 85.28), "DeepFool": (41.942, 95.61, 95.90)},
    "mlp-7x1024": {"Square": (47.846, 82.83, 85.57), "DeepFool": (60.050, 94.29, 95.00)},
    "mlp-6x2048": {"Square": (41.356, 81.45, 85.00), "DeepFool": (41.717, 96.81, 97.28)},
}

# Table 13: success at each SSIM.
SIMILARITY = {
    "mnist-mlp": {0.5: 100.0, 0.7: 96.6, 0.9: 42.0},
    "cifar10-mlp-6x1024": {0.5: 100.0, 0.7: 100.0, 0.9: 31.0},
    "mlp-7x1024": {0.5: 100.0, 0.7: 100.0, 0.9: 36.5},
    "mlp-6x2048": {0.5: 100.0, 0.7: 100.0, 0.9: 36.0},
}

# Table 14, on mnist-mlp: success, SSIM and seconds for each radius and α.
DCT_TERM = {
    (0.5, 0): (38.71, 0.77, 8.33),
    (0.5, 1): (12.9, 0.82, 9.33),
    (1.0, 0): (85.16, 0.61, 7.22),
    (1.0, 1): (43.5, 0.67, 9.19),
    (1.2, 0): (91.62, 0.57, 6.82),
    (1.2, 1): (51.9, 0.62, 9.34),
    (2.4, 0): (98.19, 0.42, 7.07),
    (2.4, 1): (74.7, 0.52, 9.31),
}
