"""Finds the chains of steps that can run as strips: those where each reads only rows near the ones that it writes."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cinn.lowering.ir.program import Buffer
from cinn.lowering.memory.workspace import dependencies
from cinn.lowering.strips.members import Divisible, Member, Reach

MAX_CHAIN = 64


class Chain(NamedTuple):
    """`private` has the buffers that only the members use. Cut in two, the chain would store `bytes_if_split`."""

    members: list[Member[Any]]
    private: set[Buffer]
    bytes_if_split: int


def fuse_chains(steps: Sequence[Any], large_bytes: int, cut: Callable[[Chain], Any]) -> list[Any]:
    """The steps in a valid order, with what `cut` makes in place of each chain that passes a large buffer.

    Where `cut` gives None, it is asked again about both halves.
    """
    if len(steps) < 2 or not any(buffer.nbytes >= large_bytes for step in steps for buffer in step.writes):
        return list(steps)
    graph = _Graph(steps)
    fused: list[tuple[list[int], Any]] = []
    pending = [chain for level in graph.levels() for chain in graph.connected(level)]
    while pending:
        chain = pending.pop()
        if len(chain) == 1:
            fused.append((chain, steps[chain[0]]))
            continue
        middle, stored = graph.middle(chain, large_bytes)
        worthwhile = graph.chain(chain, large_bytes, stored) if len(chain) <= MAX_CHAIN else None
        if strips := worthwhile and cut(worthwhile):
            fused.append((chain, strips))
        else:
            pending += [*graph.connected(chain[:middle]), *graph.connected(chain[middle:])]
    return list(_in_order(sorted(fused, key=lambda pair: pair[0]), graph.after))


class _Graph:
    """The steps' dependencies. One is `near` if each unit of the later step needs only a few of the earlier one."""

    def __init__(self, steps: Sequence[Any]) -> None:
        self.after = dependencies(steps)
        memo: dict[object, Reach | None] = {}
        divisible = ((n, step) for n, step in enumerate(steps) if isinstance(step, Divisible) and not step.overwrites)
        self.members = {number: Member(step, memo) for number, step in divisible}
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
        feeding = set().union(*self.near)
        for later, earlier in enumerate(edges):
            if self.near[later] or later not in feeding:  # All but the start of a chain then move as early as they can.
                level[later] = max((level[e] + gap for e, gap in earlier), default=-len(edges))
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

    def middle(self, chain: Sequence[int], large_bytes: int) -> tuple[int, int]:
        """Where to halve a chain, and the bytes that cross there. The place moves to where far fewer do."""
        places = {number: place for place, number in enumerate(chain)}
        changes = [0] * (len(chain) + 1)
        for place, number in enumerate(chain):
            for buffer in self.members[number].step.writes:
                changes[place + 1] += buffer.nbytes
                changes[max([place, *(places.get(reader, 0) for reader in self.readers[buffer])]) + 1] -= buffer.nbytes
        crossing, middle = list(itertools.accumulate(changes)), len(chain) // 2
        margin = len(chain) // 4 if len(chain) > MAX_CHAIN else 1
        near = sorted(range(margin, len(chain) - margin + 1), key=lambda at: abs(at - middle))
        least = max(min(crossing[at] for at in near), large_bytes)
        return next((at, crossing[at]) for at in near if crossing[at] <= 4 * least)

    def chain(self, chain: Sequence[int], large_bytes: int, stored: int) -> Chain | None:
        inside = set(chain)
        passed = [b for number in chain for b in self.members[number].step.writes if self.readers[b] & inside]
        if not any(buffer.nbytes >= large_bytes for buffer in passed):
            return None
        private = {buffer for buffer in passed if buffer.role == "internal" and self.readers[buffer] <= inside}
        return Chain([self.members[number] for number in chain], private, stored)


def _in_order(groups: Sequence[tuple[list[int], Any]], after: Sequence[set[int]]) -> Iterator[Any]:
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
