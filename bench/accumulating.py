"""Fine-tunes distilgpt2 with 8 micro-batches: int8 gradients and factored state beside float32."""

from collections.abc import Iterator

from bench._options import Options
from bench._recipes import ACCUMULATING
from bench._table import Table
from bench.pretrained import compare


def run(options: Options) -> Iterator[Table]:
    return compare(options, ACCUMULATING, (1e-5, 1e-4), 45, 8, seeds=2)
