"""What a run will take, estimated from public facts. docs/performance.md compares it with real runs."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from topdown.common.errors import UserError
from topdown.geography.batches import BatchedGeography
from topdown.pipeline.design import Design

_SECONDS_PER_VALUE = 3e-8
_SECONDS_PER_SMALLEST_AREA = 6e-5
_SECONDS_PER_UPPER_NUMBER = 3e-7
_PROCESS_BYTES = 350 * 2**20


@dataclass(frozen=True)
class Costs:
    values: int
    """Noisy values drawn."""
    core_seconds: float
    main_bytes: int
    worker_bytes: int
    release_bytes: int
    scratch_bytes: int

    def seconds(self, workers: int) -> float:
        """A cluster takes some seconds to start, and its workers wait for each other at times."""
        return 3 + self.core_seconds if workers == 1 else 7 + self.core_seconds / (0.85 * workers)

    def memory_bytes(self, workers: int) -> int:
        return self.main_bytes + workers * self.worker_bytes

    @property
    def disk_bytes(self) -> int:
        return self.release_bytes + self.scratch_bytes


def estimate_costs(design: Design, batched: BatchedGeography) -> Costs:
    """The input is not read, so its tables are taken to be as sparse as a census's."""
    sizes, cells = [len(level) for level in batched.geography.levels], design.core.schema.size
    values, bits, widest = 0, 0.0, 0
    numbers = cells + math.prod(design.symmetry.shape)
    for size, queries, batches in zip(sizes, design.budget.levels, batched.batches, strict=True):
        answers = sum(query.margin.size for query in queries)
        values += size * answers
        bits += size * sum(
            16 + query.margin.size * (4 + math.log2(1 + query.noise.variance) / 2) for query in queries
        )
        widest = max(
            widest, max(map(len, batches)) * (2 * answers + (6 * numbers if batches[0].children else 0))
        )
    smallest, upper = sizes[-1], sum(sizes[:-1])
    seconds = values * _SECONDS_PER_VALUE + smallest * _SECONDS_PER_SMALLEST_AREA
    seconds += upper * (3e-4 + numbers * _SECONDS_PER_UPPER_NUMBER)
    rows = smallest * min(cells, 16)
    return Costs(
        values,
        seconds,
        _PROCESS_BYTES + 300 * smallest,
        _PROCESS_BYTES + 8 * widest,
        int(bits / 8) + 4 * rows + 20 * smallest,
        48 * rows + 200 * smallest + 4 * upper * numbers,
    )


def check_disk(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise UserError(
            f"{folder}: the run needs about {needed / 1e6:,.1f} MB of disk, but {free / 1e6:,.1f} MB is free"
        )
