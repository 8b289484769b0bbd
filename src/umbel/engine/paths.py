"""Decides which part of a list of paths is a stem, and so worth caching."""

from collections import defaultdict
from collections.abc import Sequence

from umbel.engine.engine import Branch, Job
from umbel.tree.ids import Ids, join, shared_length

# Paths that share fewer tokens are still computed as one tree, but their shared part is not kept.
LONG_STEM = 64


def jobs_for(paths: Sequence[Ids]) -> tuple[list[Job], list[int]]:
    """One job for each long shared start and one for the rest; and which path each branch is, job after job."""
    by_start: dict[bytes, list[int]] = defaultdict(list)
    for index, path in enumerate(paths):
        by_start[path[:LONG_STEM].tobytes() if len(path) >= LONG_STEM else b""].append(index)
    rest = by_start.pop(b"", []) + [members[0] for members in by_start.values() if len(members) == 1]
    groups = [members for members in by_start.values() if len(members) > 1] + ([rest] if rest else [])
    jobs = []
    for members in groups:
        first = paths[members[0]]
        depth = min(shared_length(first, paths[index]) for index in members)
        jobs.append(Job(join(first[:depth]), [Branch(paths[index][depth:]) for index in members]))
    return jobs, [index for members in groups for index in members]
