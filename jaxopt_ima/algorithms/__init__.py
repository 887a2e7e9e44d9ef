"""The search kernels. A line here makes an algorithm known to the commands and to the contract tests."""

from jaxsweep.registry import Registry

ALGORITHMS = Registry(
    "algorithm",
    {
        "memetic": "jaxopt_ima.algorithms.memetic:Memetic",
        "msq-mode": "jaxopt_ima.algorithms.msq_mode:MSQMODE",
        "nsga2": "jaxopt_ima.algorithms.nsga2:NSGA2",
        "cmoead": "jaxopt_ima.algorithms.cmoead:CMOEAD",
        "ccmo": "jaxopt_ima.algorithms.ccmo:CCMO",
        "pps": "jaxopt_ima.algorithms.pps:PPS",
    },
)
