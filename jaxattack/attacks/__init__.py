"""The attack kernels. A line here makes an attack known to the commands and to the contract tests."""

from jaxsweep.registry import Registry

ATTACKS = Registry(
    "attack",
    {
        "controlled-lp": "jaxattack.attacks.controlled_lp:ControlledLp",
        "controlled-ssim": "jaxattack.attacks.controlled_ssim:ControlledSSIM",
        "minimum-norm": "jaxattack.attacks.minimum_norm:MinimumNorm",
        "fgsm": "jaxattack.attacks.pgd:FGSM",
        "bim": "jaxattack.attacks.pgd:BIM",
        "pgd": "jaxattack.attacks.pgd:PGD",
        "deepfool": "jaxattack.attacks.deepfool:DeepFool",
        "as-es": "jaxattack.attacks.ases:ASES",
        "patch-search": "jaxattack.attacks.patch_search:PatchSearch",
        "random-patch": "jaxattack.attacks.random_patch:RandomPatch",
        "square": "jaxattack.attacks.square:Square",
        "one-pixel": "jaxattack.attacks.one_pixel:OnePixel",
        "corner-search": "jaxattack.attacks.corner_search:CornerSearch",
        "sparse-rs": "jaxattack.attacks.sparse_rs:SparseRS",
        "zoo": "jaxattack.attacks.zoo:ZOO",
        "autozoom": "jaxattack.attacks.zoo:AutoZOOM",
    },
)
