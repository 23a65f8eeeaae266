"""The training text, as bytes."""

import pydoc_data.topics
from pathlib import Path
from typing import NamedTuple

import numpy as np

MIN_BYTES = 10_000
_STRETCH = 1000  # bytes; every tenth stretch is held out


class TextError(ValueError):
    """The text cannot be used. The message says why and what to do."""


class Corpus(NamedTuple):
    train: np.ndarray
    validation: np.ndarray


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}. Give a text file's path.") from None


def load(path: Path | None) -> Corpus:
    """The file's bytes as they are, or without a file the help topics that Python ships."""
    topics = pydoc_data.topics.topics
    text = "\n".join(dict.fromkeys(topics.values())).encode() if path is None else _read(path)
    data = np.frombuffer(text, np.uint8)
    if data.size < MIN_BYTES or text.isspace():
        fault = f"is too short, at {data.size:,} bytes" if text.strip() else "is empty"
        raise TextError(f"{path} {fault}. Give a text of at least {MIN_BYTES:,} bytes.")
    held_out = np.resize(np.repeat(np.arange(10) == 9, _STRETCH), data.size)
    return Corpus(data[~held_out], data[held_out])


def windows(data: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    return data[starts[..., None] + np.arange(length)].astype(np.int32)
