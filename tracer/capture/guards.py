"""The guards that can be written only once the function has run, and the checks of what the trace assumed."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cinn.prim.base.errors import UnsupportedError
from cinn.tracer.capture import objects
from cinn.tracer.capture.arrays import ArrayRead
from cinn.tracer.capture.callees import facts
from cinn.tracer.capture.logs import LogIsRead
from cinn.tracer.capture.overlaps import can_write, overlapping, overlaps_itself, placement, spans_for
from cinn.tracer.capture.reader import Reader
from cinn.tracer.capture.results import Maker
from cinn.tracer.capture.strategy import Retry, unstage
from cinn.tracer.core.frames import refuse
from cinn.tracer.core.locations import current_observer


def close(reader: Reader, epilogue: Maker, used: list[ArrayRead]) -> None:
    """Adds the last guards of a trace or a stage, or raises if this attempt cannot go on. The graph has the `used`."""
    if any(log.is_read for log in reader.logs):
        raise LogIsRead
    _check_flow(reader)
    codes = [code for space in reader.functions.spaces.values() for code in space.codes]
    tests_bools = reader.has_traced_bools and any(facts(code).compares_to_bools for code in codes)
    if tests_bools and not reader.strategy.real_bools:
        raise Retry(reader.strategy, real_bools=True)
    reader.watcher.close(codes)
    compares = any(facts(code).compares_identities for code in codes if code.co_filename != "<string>")
    if compares or reader.uses_identities or reader.script.in_stages:
        _guard_identities(reader)
    _guard_sentinels(reader, {name for code in codes for name in facts(code).identity_names})
    _check_spans(reader)
    if any(read.tracer.storage.written for read in used):
        _guard_written_arrays(reader, used, epilogue.written)
    if epilogue.changed:
        _guard_changed_objects(reader, epilogue)
    _guard_layouts(reader)


def _check_flow(reader: Reader) -> None:
    """What compiled loops and branches have assumed about the rest of the function."""
    flow, handlers = reader.trace.flow, current_observer.get()
    for verdict in flow.verdicts:
        verdict()
    if flow.has_options and flow.has_unseen_tests:
        unstage(reader.strategy, flow.staged, "It gives a value that may be None, and some code has no source.")
    if (showing := flow.showing & flow.staged) and (flow.may_bail or getattr(handlers, "may_catch", False)):
        unstage(reader.strategy, showing, "It prints or logs, which a call that Python took over would do again.")


def _guard_sentinels(reader: Reader, names: set[str]) -> None:
    """A traced number is not the object that was passed, so `p is np.inf` is right only if `p` is another object."""
    spaces = [vars(np), vars(math), *(space.real for space in reader.functions.spaces.values())]
    found = [space.get(name) for space in spaces for name in names]
    found += [reader.functions.free_variables.get(name) for name in names]
    sentinels = {id(x): x for x in found if type(x) in (int, float, complex)}
    numbers = {source: pair for source, pair in reader.numbers.items() if type(pair[0]) in map(type, found)}
    if any(id(number) in sentinels for number, _ in numbers.values()):
        raise Retry(reader.strategy, sentinels=reader.strategy.sentinels | sentinels.keys())
    for source, (_, about) in numbers.items() if sentinels else ():
        reader.script.require(f"id({source}) not in {reader.script.pin(sentinels)}", f"the value of {about}")


def _check_spans(reader: Reader) -> None:
    """A span is raw memory, which is safe to use only if this attempt read the same arrays as the one that found it."""
    placed = {placement(array) for read in reader.arrays for array, _, _ in read.members or ()}
    if placed != reader.strategy.spans.keys():
        refuse("The function writes to arrays that overlap in memory, and makes views of them anew on each run.")


def _guard_written_arrays(reader: Reader, used: list[ArrayRead], stored: list[ArrayRead]) -> None:
    """A write to one array must not change another that the trace took to be separate."""
    reads, script = [read for read in used if not read.tracer.scalar], reader.script
    reads.sort(key=lambda read: (not read.is_changed, not read.tracer.storage.written))
    arrays, count = [read.array for read in reads], sum(read.tracer.storage.written for read in reads)
    for read in stored:
        if overlaps_itself(read.array):
            refuse(f"The function writes to {read.about}, whose elements overlap in memory.", "Pass a copy.")
    if pair := overlapping(arrays, count):
        first, second = (reads[number] for number in pair)
        if first.array is second.array and not reader.shared:
            raise Retry(reader.strategy, shared=True)
        spans = {} if reader.trace.dynamic else spans_for(arrays, [first.array, second.array])
        is_outer = not (first.is_from_call or second.is_from_call)
        if (
            spans
            and is_outer
            and first.members is second.members is None
            and spans.keys().isdisjoint(reader.strategy.spans)
        ):
            raise Retry(reader.strategy, spans={**reader.strategy.spans, **spans})
        raise UnsupportedError(
            f"The function writes to {first.about}, which overlaps {second.about} in memory.",
            advice="Pass the array that holds both and take the views inside the function, or pass a copy.",
        )
    listed = "".join(f"{read.source}, " for read in reads)
    about = "the memory of an array that is written to"
    if stored:
        script.require_late(f"{script.pin(can_write)}(({listed}), {len(stored)})", about)
    if count > len(stored) and len(reads) > 1:  # A transform has kept some writes to itself.
        script.require(f"not {script.pin(overlapping)}(({listed}), {count})", about)


def _guard_changed_objects(reader: Reader, epilogue: Maker) -> None:
    """The same for the containers and objects that the function changes."""
    reals, script = _containers_and_objects(reader), reader.script
    names = {source: source for source in reals}
    for state in map(objects.state_of, reader.proxies):  # An object and its `vars()` are one thing.
        if state.source and hasattr(reals[state.source], "__dict__"):
            names[state.source], reals[state.source] = f"{state.source}.__dict__", vars(reals[state.source])
    others = [source for source in reals if source not in epilogue.changed]
    if not _apart([reals[source] for source in epilogue.changed], [reals[source] for source in others]):
        if reader.shared and not reader.strategy.logs:
            refuse("The function changes an object, and also uses the dict of that object's attributes.")
        raise Retry(reader.strategy, shared=True, logs=frozenset())
    groups = (f"[{', '.join(map(names.__getitem__, group))}]" for group in (epilogue.changed, others))
    script.require(f"{script.pin(_apart)}({', '.join(groups)})", "which arguments are the same object")


def _guard_layouts(reader: Reader) -> None:
    """Byte orders and strides are guarded only if a result depends on them."""
    script = reader.script
    for read in (read for read in reader.arrays if read.tracer.storage.reinterpreted):
        if not read.array.dtype.isnative:
            refuse(f"The function views the bytes of {read.about}, which are not in this machine's order.")
        script.require(f"{read.source}.dtype.isnative", f"the byte order of {read.about}")
    if reader.trace.layout_matters and not script.in_stages:
        for read in reader.arrays:
            layout = "flags.c_contiguous" if read.array.flags.c_contiguous else f"strides == {read.array.strides}"
            script.require(f"{read.source}.{layout}", f"the memory layout of {read.about}")


def _containers_and_objects(reader: Reader) -> dict[str, Any]:
    reals = {read.source: read.real for read in reader.containers} | {log.source: log.real for log in reader.logs}
    return reals | {state.source: state.real for state in map(objects.state_of, reader.proxies)}  # type: ignore[attr-defined, return-value]


def _guard_identities(reader: Reader) -> None:
    """For `is` and `deepcopy`: things are the same in the trace exactly if they are the same in the call."""
    arrays = {read.source: read.array for read in reader.arrays if not (read.tracer.scalar or read.is_from_call)}
    for reals in (arrays, _containers_and_objects(reader)):
        if not _apart(list(reals.values()), []):
            if not reader.shared:
                raise Retry(reader.strategy, shared=True)
        elif len(reals) > 1:
            listed = ", ".join(f"id({source})" for source in reals)
            reader.script.require(f"len({{{listed}}}) == {len(reals)}", "which arguments are the same object")


def _apart(changed: list[Any], others: list[Any]) -> bool:
    identities = set(map(id, changed))
    return len(identities) == len(changed) and identities.isdisjoint(map(id, others))
