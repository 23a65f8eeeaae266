"""What the command line tells every suite."""

import dataclasses
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Options:
    small: bool = False  # tiny sizes, to check that a suite runs
    peers: bool = True  # whether to run torchao, heavyball and optimi, which compile slowly
    text: Path | None = None  # for the language model
