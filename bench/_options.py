"""What the command line tells every suite."""

import dataclasses
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Options:
    small: bool = False  # tiny sizes, to check that a suite runs
    peers: bool = True  # whether to run other libraries than torch and optax
    text: Path | None = None  # for the language model
