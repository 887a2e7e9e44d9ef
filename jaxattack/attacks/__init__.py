"""The attack kernels. A line here makes an attack known to the commands and to the contract tests."""

from jaxsweep.registry import Registry

ATTACKS = Registry(
    "attack",
    {
        "controlled-lp": "jaxattack.attacks.gradient.controlled_lp:ControlledLp",
        "controlled-ssim": "jaxattack.attacks.gradient.controlled_ssim:ControlledSSIM",
        "minimum-norm": "jaxattack.attacks.gradient.minimum_norm:MinimumNorm",
        "fgsm": "jaxattack.attacks.gradient.pgd:FGSM",
        "bim": "jaxattack.attacks.gradient.pgd:BIM",
        "pgd": "jaxattack.attacks.gradient.pgd:PGD",
        "apgd": "jaxattack.attacks.gradient.apgd:APGD",
        "deepfool": "jaxattack.attacks.gradient.deepfool:DeepFool",
        "as-es": "jaxattack.attacks.score.ases:ASES",
        "patch-search": "jaxattack.attacks.score.patch_search:PatchSearch",
        "random-patch": "jaxattack.attacks.score.random_patch:RandomPatch",
        "square": "jaxattack.attacks.score.square:Square",
        "one-pixel": "jaxattack.attacks.score.one_pixel:OnePixel",
        "corner-search": "jaxattack.attacks.score.corner_search:CornerSearch",
        "sparse-rs": "jaxattack.attacks.score.sparse_rs:SparseRS",
        "zoo": "jaxattack.attacks.score.zoo:ZOO",
        "autozoom": "jaxattack.attacks.score.zoo:AutoZOOM",
    },
)
