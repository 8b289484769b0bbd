"""Decides which part of a list of paths is a stem, and so worth caching."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice

from umbel.engine.engine import Branch, Engine, Job
from umbel.ops.interface import Floats
from umbel.tree.ids import Ids, join, shared_length

# Paths that share fewer tokens are still computed as one tree, but their shared part is not kept.
LONG_STEM = 64


def _grouped(paths: Mapping[int, Ids]) -> list[list[int]]:
    """One group for each long shared start, and one for the rest."""
    by_start: dict[bytes, list[int]] = defaultdict(list)
    for index, path in paths.items():
        by_start[path[:LONG_STEM].tobytes() if len(path) >= LONG_STEM else b""].append(index)
    rest = by_start.pop(b"", []) + [members[0] for members in by_start.values() if len(members) == 1]
    return [members for members in by_start.values() if len(members) > 1] + ([rest] if rest else [])


def jobs_for(paths: Sequence[Ids]) -> tuple[list[Job], list[int]]:
    """Also returns which path each branch is, job after job."""
    groups, jobs = _grouped(dict(enumerate(paths))), []
    for members in groups:
        first = paths[members[0]]
        depth = min(shared_length(first, paths[index]) for index in members)
        jobs.append(Job(join(first[:depth]), [Branch(paths[index][depth:]) for index in members]))
    return jobs, [index for members in groups for index in members]


def rows_in_passing(engine: Engine, jobs: Sequence[Job]) -> list[list[Floats]]:
    """Each job's rows, for stems that will not come again. Only what several share, or the cache has, is kept."""
    parts = _grouped({index: job.stem for index, job in enumerate(jobs) if not len(job.looks)})
    parts += [[index] for index, job in enumerate(jobs) if len(job.looks)]
    results: list[list[Floats]] = [[] for _ in jobs]
    outcomes = engine.run([_as_one(engine, [jobs[index] for index in own]) for own in parts])
    for own, outcome in zip(parts, outcomes, strict=True):
        rows = iter(outcome.rows)
        for index in own:
            results[index] = list(islice(rows, len(jobs[index].branches) + bool(len(jobs[index].looks))))
    return results


def _as_one(engine: Engine, jobs: Sequence[Job]) -> Job:
    first = jobs[0].stem
    if len(jobs[0].looks):
        return jobs[0]
    depth = min(shared_length(first, job.stem) for job in jobs) if len(jobs) > 1 else engine.cached_depth(first)
    branches = []
    for job in jobs:
        leads = {id(branch.lead): branch.lead for branch in job.branches}
        longer = {key: join(job.stem[depth:], lead) for key, lead in leads.items()}
        branches += [branch._replace(lead=longer[id(branch.lead)]) for branch in job.branches]
    return Job(join(first[:depth]), branches)
