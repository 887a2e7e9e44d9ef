from .errors import InputError as InputError
from .runs.folder import Sweep as Sweep
from .runs.folder import load as load
