from .errors import InputError as InputError
from .folder import Sweep as Sweep
from .folder import load as load
