from __future__ import annotations

from typing import NamedTuple

from pdp_lightning._compress.job import Job, State, Steps
from pdp_lightning._structure.shrink import plan_of


class Cut(NamedTuple):
    """Removes what is masked."""

    title: str = "Cutting"
    steps: int = 0

    def __call__(self, job: Job, saved: State) -> Steps:
        job.cut(plan_of(job.student, job.example), job.example)
        yield from ()
