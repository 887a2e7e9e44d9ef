"""What a sweep can run, by name."""

from jaxattack.attacks import ATTACKS

ANALYSES = {name: f"jaxattack.driver.analyses:{name.title()}" for name in ("certify", "verify", "evaluate")}
METHODS = ATTACKS.including(ANALYSES)
