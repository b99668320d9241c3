"""Finds the chains of steps that can run as strips: those where each reads only rows near the ones that it writes."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

from cinn.lowering.cpu.host import HOST
from cinn.lowering.cpu.strips import Member, Reach, Strips, cut
from cinn.lowering.cpu.work import Step, Work
from cinn.lowering.memory import dependencies
from cinn.lowering.program import Buffer, LibraryCall

MAX_CHAIN = 64


def fuse_chains(steps: Sequence[Step | LibraryCall], threads: int) -> list[Work | LibraryCall]:
    """The same work in a valid order, with strips in place of the chains that gain from them."""
    if len(steps) < 2 or not any(_is_large(buffer) for step in steps for buffer in step.writes):
        return list(steps)
    graph = _Graph(steps)
    fused: list[tuple[list[int], Work | LibraryCall]] = []
    pending = [chain for level in graph.levels() for chain in graph.connected(level)]
    while pending:
        chain = pending.pop()
        if len(chain) == 1:
            fused.append((chain, steps[chain[0]]))
        elif len(chain) <= MAX_CHAIN and (strips := graph.strips(chain, threads)):
            fused.append((chain, strips))
        else:
            middle = len(chain) // 2
            pending += [*graph.connected(chain[:middle]), *graph.connected(chain[middle:])]
    return list(_in_order(sorted(fused, key=lambda pair: pair[0]), graph.after))


def _is_large(buffer: Buffer) -> bool:
    """Whether a step that writes all of the buffer would push much else out of the cache."""
    return buffer.nbytes >= HOST.l2_bytes // 4


class _Graph:
    """The steps' dependencies. One is `near` if each unit of the later step needs only a few of the earlier one."""

    def __init__(self, steps: Sequence[Step | LibraryCall]) -> None:
        self.after = dependencies(steps)
        memo: dict[object, Reach | None] = {}
        self.members = {n: Member(s, memo) for n, s in enumerate(steps) if isinstance(s, Step) and not s.overwrites}
        self.writers: dict[Buffer, set[int]] = defaultdict(set)
        self.readers: dict[Buffer, set[int]] = defaultdict(set)
        for number, step in enumerate(steps):
            for buffer in step.writes:
                self.writers[buffer].add(number)
            for buffer in step.reads:
                self.readers[buffer].add(number)
        self.near = [{e for e in earlier if self._is_near(e, later)} for later, earlier in enumerate(self.after)]

    def _is_near(self, earlier: int, later: int) -> bool:
        if earlier not in self.members or later not in self.members:
            return False
        writer, reader = self.members[earlier], self.members[later]
        passed = [buffer for buffer in writer.step.writes if later in self.readers[buffer]]
        if not passed or any(earlier in self.readers[b] or earlier in self.writers[b] for b in reader.step.writes):
            return False
        reaches = (member.reach(buffer) for buffer in passed for member in (writer, reader))
        return all(len(self.writers[buffer]) == 1 for buffer in passed) and all(r and r.is_narrow for r in reaches)

    def levels(self) -> list[list[int]]:
        """Sorts the steps into levels. Every dependency goes to an earlier level, or is near and may stay in one."""
        edges = [[(e, e not in near) for e in earlier] for earlier, near in zip(self.after, self.near)]
        level: list[int] = []
        for earlier in edges:
            level.append(max((level[e] + gap for e, gap in earlier), default=0))
        # A chain starts as late as it can, so that the small steps that prepare its later members do not break it.
        level = [max(level)] * len(level)
        for later in reversed(range(len(edges))):
            for e, gap in edges[later]:
                level[e] = min(level[e], level[later] - gap)
        members: dict[int, list[int]] = defaultdict(list)
        for later, earlier in enumerate(edges):
            if self.near[later]:
                level[later] = max(level[e] + gap for e, gap in earlier)
            members[level[later]].append(later)
        return list(members.values())

    def connected(self, numbers: Sequence[int]) -> list[list[int]]:
        """Splits steps into the sets that near dependencies join, each in order."""
        parent = {number: number for number in numbers}

        def root(number: int) -> int:
            while parent[number] != number:
                parent[number] = parent[parent[number]]
                number = parent[number]
            return number

        for later in numbers:
            for earlier in self.near[later]:
                if earlier in parent:
                    parent[root(later)] = root(earlier)
        chains: dict[int, list[int]] = defaultdict(list)
        for number in numbers:
            chains[root(number)].append(number)
        return list(chains.values())

    def strips(self, chain: Sequence[int], threads: int) -> Strips | None:
        inside = set(chain)
        passed = [b for number in chain for b in self.members[number].step.writes if self.readers[b] & inside]
        if not any(map(_is_large, passed)):
            return None
        private = {buffer for buffer in passed if buffer.role == "internal" and self.readers[buffer] <= inside}
        return cut([self.members[number] for number in chain], private, threads)


def _in_order(
    groups: Sequence[tuple[list[int], Work | LibraryCall]], after: Sequence[set[int]]
) -> Iterator[Work | LibraryCall]:
    """The groups of steps in a valid order, as close to the given one as can be."""
    group_of = {number: group for group, (numbers, _) in enumerate(groups) for number in numbers}
    waiting = [{group_of[e] for n in numbers for e in after[n]} - {group} for group, (numbers, _) in enumerate(groups)]
    followers: list[list[int]] = [[] for _ in groups]
    for group, earlier in enumerate(waiting):
        for other in earlier:
            followers[other].append(group)
    ready = [group for group, earlier in enumerate(waiting) if not earlier]
    while ready:
        group = heapq.heappop(ready)
        yield groups[group][1]
        for follower in followers[group]:
            waiting[follower].remove(group)
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    assert not any(waiting), "chains of one level cannot depend on each other in a circle"
