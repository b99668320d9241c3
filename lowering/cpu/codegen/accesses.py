"""Loads and stores of vectors: contiguous, reversed, interleaved, or one address per lane."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING

from cinn.lowering.cpu.codegen.arithmetic import memory_type
from cinn.lowering.cpu.codegen.skipping import Sides
from cinn.lowering.cpu.llvm.emit import LlvmFunction, Reg, mangled, split_type, vector
from cinn.lowering.cpu.llvm.host import HOST
from cinn.lowering.ir.kernel import Kernel
from cinn.lowering.ir.nodes import Accumulate, Load, Param, Scatter, Store, walk
from cinn.prim.base.dtypes import DType, bool_
from cinn.prim.symbolic.algebra import Expr, Index, Symbol, stride, symbols
from cinn.prim.symbolic.sizes import is_symbolic, typical

if TYPE_CHECKING:
    from cinn.lowering.cpu.codegen.frame import LoopContext

LOOKAHEAD = 2048  # Bytes by which prefetches run ahead; the processor's own stop at the end of each page.
_SHORTEST_STREAM = 512  # elements of a row that does not fill whole cache lines
MAX_INTERLEAVING = 4  # The widest stride at which picking from whole vectors always beats one access per lane.
_MAX_RECORD = 16  # The widest at which it does when most of the elements in between are wanted too.


def _variable_part(index: Index) -> tuple[Index, int]:
    constant = index.constant if isinstance(index, Expr) else index
    return index - constant, constant


class Patterns:
    """Which plain loads of a kernel differ only by a constant, and so can share their memory accesses."""

    def __init__(self, kernel: Kernel) -> None:
        self.sides = Sides(kernel)
        self._offsets: dict[tuple[Param, Index], set[int]] = defaultdict(set)
        for scalar in kernel.scalars:
            if isinstance(scalar, Load) and not scalar.mask and not scalar.operands:
                variable, constant = _variable_part(scalar.index)
                self._offsets[scalar.param, variable].add(constant)

    def distances(self, load: Load) -> list[int]:
        """From the load to each of its neighbours and to itself. One that depends on a symbolic size is left out."""
        variable, constant = _variable_part(load.index)
        return [gap for offset in self._offsets[load.param, variable] if not is_symbolic(gap := offset - constant)]

    def fills(self, load: Load, step: int) -> bool:
        """Whether the load and its neighbours, at this stride, want enough of memory for it to be read whole."""
        if is_symbolic(step):
            return False
        neighbours = sum(abs(distance) < step for distance in self.distances(load))
        return 0 < step <= MAX_INTERLEAVING or (0 < step <= _MAX_RECORD and 2 * neighbours > step)


def ramp(element: str, lanes: int) -> Reg:
    return Reg(vector(element, lanes), f"<{', '.join(f'{element} {lane}' for lane in range(lanes))}>")


def first_lanes(count: int, lanes: int) -> Reg:
    flags = ", ".join("i1 true" if lane < count else "i1 false" for lane in range(lanes))
    return Reg(vector("i1", lanes), f"<{flags}>")


def read(f: LlvmFunction, dtype: DType, address: Reg, lanes: int, mask: Reg | None = None) -> Reg:
    """Consecutive elements, or with a vector of addresses one from each. Lanes outside `mask` are zero."""
    return _from_memory(f, dtype, _read(f, dtype, address, lanes, mask))


def write(f: LlvmFunction, dtype: DType, address: Reg, value: Reg, mask: Reg | None = None) -> None:
    _write(f, dtype, address, _to_memory(f, dtype, value), mask)


def _from_memory(f: LlvmFunction, dtype: DType, raw: Reg) -> Reg:
    return f.compare("icmp ne", raw, 0) if dtype == bool_ else raw


def _to_memory(f: LlvmFunction, dtype: DType, value: Reg) -> Reg:
    return f.convert("zext", value, vector("i8", split_type(value.type)[1])) if dtype == bool_ else value


def _masked(
    f: LlvmFunction, verb: str, type_: str, dtype: DType, address: Reg, mask: Reg | None
) -> tuple[str, Reg, Reg]:
    """The intrinsic for an access, with the address and the mask that it takes."""
    lanes = split_type(type_)[1]
    if address.type != "ptr":
        verb = {"load": "gather", "store": "scatter"}[verb]
    aligned = Reg(address.type, f"align {dtype.itemsize} {address.name}")
    name = f"llvm.masked.{verb}.{mangled(type_)}.{mangled(address.type)}"
    return name, aligned, mask or f.splat(Reg("i1", "true"), lanes)


def _read(f: LlvmFunction, dtype: DType, address: Reg, lanes: int, mask: Reg | None) -> Reg:
    type_ = vector(memory_type(dtype), lanes)
    if address.type == "ptr" and not mask:
        return f.let(type_, f"load {type_}, {address}, align {dtype.itemsize}")
    return f.call(type_, *_masked(f, "load", type_, dtype, address, mask), Reg(type_, "zeroinitializer"))


def _opaque(f: LlvmFunction, mask: Reg) -> Reg:
    """The same mask, hidden from the optimiser.

    With AVX-512, LLVM folds a truncation into a masked store. If it then sees that one lane alone is on, it stores that
    lane at its width before the truncation, over the elements that follow.
    """
    bits = f"i{split_type(mask.type)[1]}"
    word = f.convert("bitcast", mask, bits)
    word = word if bits == "i64" else f.convert("zext", word, "i64")
    word = f.let("i64", f'call i64 asm "", "=r,0"({word}) nounwind memory(none)')
    return f.convert("bitcast", word if bits == "i64" else f.convert("trunc", word, bits), mask.type)


def _leading_lanes(mask: Reg) -> int:
    """The count that `first_lanes` has made this mask from, or 0."""
    count = mask.name.count("true")
    return count if count and mask == first_lanes(count, split_type(mask.type)[1]) else 0


def _picking(raw: Reg, lanes: range) -> str:
    return f"shufflevector {raw}, {raw.type} poison, <{len(lanes)} x i32> <{', '.join(f'i32 {n}' for n in lanes)}>"


def _write(f: LlvmFunction, dtype: DType, address: Reg, raw: Reg, mask: Reg | None) -> None:
    may_truncate = dtype.itemsize < 8 and memory_type(dtype).startswith("i") and "avx512f" in HOST.features
    if mask and may_truncate and address.type == "ptr" and split_type(mask.type)[1] > 1:
        mask = _opaque(f, mask)
    if address.type == "ptr" and not mask:
        f.do(f"store {raw}, {address}, align {dtype.itemsize}")
    elif address.type == "ptr" and mask and HOST.vector_bytes < 64 and (count := _leading_lanes(mask)):
        done = 0  # Before AVX-512, a masked store can cost as much as forty plain ones.
        for size in (1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1):
            piece = f.let(f"<{size} x {memory_type(dtype)}>", _picking(raw, range(done, done + size)))
            f.do(f"store {piece}, {f.address(memory_type(dtype), address, done)}, align {dtype.itemsize}")
            done += size
    else:
        name, address, mask = _masked(f, "store", raw.type, dtype, address, mask)
        f.call("void", name, raw, address, mask)


def address_of(frame: LoopContext, param: Param, index: Index) -> Reg:
    """The address of the first lane's element."""
    variable, constant = _variable_part(index)
    element = memory_type(param.dtype)
    if (param, variable) not in frame.memo:
        frame.memo[param, variable] = frame.f.address(element, frame.pointers[param.number], frame.index(variable))
    return frame.f.address(element, frame.memo[param, variable], constant)


def _addresses(frame: LoopContext, param: Param, index: Index) -> Reg:
    """The address of every lane's element."""
    assert frame.along is not None
    element, step = memory_type(param.dtype), stride(index, frame.along)
    if step is None:
        return frame.f.address(element, frame.pointers[param.number], frame.indices(index))
    offsets = frame.f.binary("mul", ramp("i32" if abs(step) * frame.lanes < 2**31 else "i64", frame.lanes), step)
    return frame.f.address(element, address_of(frame, param, index), offsets)


def _reversed(f: LlvmFunction, value: Reg) -> Reg:
    return f.shuffle(value, value, range(split_type(value.type)[1] - 1, -1, -1))


def _all(f: LlvmFunction, conditions: Sequence[Reg | None], lanes: int) -> Reg | None:
    given = [f.splat(condition, lanes) for condition in conditions if condition]
    return reduce(lambda a, b: f.binary("and", a, b), given) if given else None


def load(frame: LoopContext, scalar: Load) -> Reg:
    f, param, index, dtype = frame.f, scalar.param, scalar.index, scalar.dtype
    element = memory_type(dtype)
    offset = frame.value(scalar.operands[0]) if scalar.operands else None
    lanes = frame.lanes if frame.varies(scalar.depends) else 1
    mask = _all(f, [*map(frame.holds, scalar.mask), frame.active if lanes > 1 else None], lanes)
    step = stride(index, frame.along) if lanes > 1 and frame.along else 1
    if offset and offset.type != "i64":
        base = _addresses(frame, param, index) if step != 0 else address_of(frame, param, index)
        return read(f, dtype, f.address(element, base, offset), lanes, mask)
    if step not in (1, -1):
        if step and not mask and not offset and frame.patterns.fills(scalar, step):
            return _from_memory(f, dtype, _deinterleaved(frame, scalar, step))
        addresses = _addresses(frame, param, index)
        if offset:
            addresses = f.address(element, addresses, f.splat(offset, lanes))
        return read(f, dtype, addresses, lanes, mask)
    address = f.address(element, address_of(frame, param, index), offset or 0)
    if lanes == 1:  # Where the mask fails, any readable memory will do.
        return read(f, dtype, f.select(mask, address, Reg("ptr", "%arguments")) if mask else address, 1)
    if step == 1:
        return read(f, dtype, address, lanes, mask)
    return _reversed(f, read(f, dtype, f.address(element, address, 1 - lanes), lanes, mask and _reversed(f, mask)))


def _deinterleaved(frame: LoopContext, scalar: Load, step: int) -> Reg:
    """Every `step`th element, picked from whole vectors that the loads of its neighbours share."""
    f, lanes, param = frame.f, frame.lanes, scalar.param
    distances = frame.patterns.distances(scalar)
    first = min(distance for distance in distances if -step < distance <= 0)
    last = max(distance for distance in distances if first <= distance < first + step)
    key = param, *_variable_part(scalar.index + first)
    if key not in frame.memo:
        count = (lanes - 1) * step + last - first + 1  # Nothing past the last element that some load needs is read.
        pieces = []
        for start in range(0, count, lanes):
            mask = first_lanes(count - start, lanes) if count - start < lanes else None
            address = address_of(frame, param, scalar.index + first + start)
            pieces.append(_read(f, scalar.dtype, address, lanes, mask))
            if param.bulky:
                prefetch(f, f.address("i8", address, LOOKAHEAD), 1)
        frame.memo[key] = _joined(f, pieces)
    joined = frame.memo[key]
    return f.shuffle(joined, joined, [lane * step - first for lane in range(lanes)])


def _joined(f: LlvmFunction, pieces: Sequence[Reg]) -> Reg:
    """The pieces end to end, followed by padding up to a power of two."""
    while len(pieces) > 1:
        lanes = split_type(pieces[0].type)[1]
        pairs = zip(pieces[::2], [*pieces[1::2], pieces[-1]])
        pieces = [f.shuffle(a, b, range(2 * lanes)) for a, b in pairs]
    return pieces[0]


def is_interleaved(index: Index, along: Symbol) -> bool:
    step = stride(index, along) or 0
    return not is_symbolic(step) and 1 < step <= _MAX_RECORD


def stores(frame: LoopContext, statements: Sequence[Store]) -> None:
    """Runs the stores of a stage at one point, or at one vector of points."""
    groups: dict[object, list[Store]] = defaultdict(list)
    for store in statements:
        together = (
            type(store) is Store and frame.along and not frame.active and is_interleaved(store.index, frame.along)
        )
        groups[(store.param, _variable_part(store.index)[0]) if together and frame.lanes > 1 else store].append(store)
    for group in groups.values():
        group.sort(key=lambda store: _variable_part(store.index)[1])
        first = group[0]
        complete = all(store.index == first.index + phase for phase, store in enumerate(group))
        if len(group) > 1 and complete and frame.along and stride(first.index, frame.along) == len(group):
            _interleave(frame, group)
            continue
        for store in group:
            if isinstance(store, Scatter):
                _scatter(frame, store)
            else:
                _store(frame, store)


def _interleave(frame: LoopContext, group: Sequence[Store]) -> None:
    f, lanes, (param, index) = frame.f, frame.lanes, (group[0].param, group[0].index)
    joined = _joined(f, [_to_memory(f, param.dtype, frame.wide(store.value)) for store in group])
    picks = [phase * lanes + lane for lane in range(lanes) for phase in range(len(group))]
    for start in range(0, len(picks), lanes):
        piece = f.shuffle(joined, joined, picks[start : start + lanes])
        _write_whole(f, group[0], address_of(frame, param, index + start), piece)


def _store(frame: LoopContext, store: Store) -> None:
    f, param, lanes, mask = frame.f, store.param, frame.lanes, frame.active
    value = frame.wide(store.value)
    step = stride(store.index, frame.along) if lanes > 1 and frame.along else 1
    address = address_of(frame, param, store.index) if step in (1, -1) else _addresses(frame, param, store.index)
    if step == -1:
        address = f.address(memory_type(param.dtype), address, 1 - lanes)
        value, mask = _reversed(f, value), mask and _reversed(f, mask)
    if isinstance(store, Accumulate):
        (value,) = frame.combine(store.combiner, [read(f, param.dtype, address, lanes, mask)], [value])
    if step == 1 and not mask:
        _write_whole(f, store, address, _to_memory(f, param.dtype, value))
    else:
        write(f, param.dtype, address, value, mask)


def streams(store: Store) -> bool:
    """Whether a store should bypass the cache, which saves reading each line before it is written."""
    if not (HOST.is_x86 and store.param.bulky and type(store) is Store):
        return False
    row = min((typical(x.extent) for x in symbols(store.index) if stride(store.index, x) == 1), default=0)
    if 0 < row < _SHORTEST_STREAM and row * store.param.dtype.itemsize % 64:
        return False  # A line that both kinds of store write to goes to memory in pieces.
    # A gather instruction among such stores ran about ten times slower than among plain ones.
    return not any(isinstance(scalar, Load) and scalar.operands for scalar in walk([store.value]))


def _write_whole(f: LlvmFunction, store: Store, address: Reg, raw: Reg) -> None:
    dtype = store.param.dtype
    if not streams(store) or split_type(raw.type)[1] * dtype.itemsize < HOST.vector_bytes:
        _write(f, dtype, address, raw, None)
        return
    excess = f.binary("and", f.convert("ptrtoint", address, "i64"), HOST.vector_bytes - 1)
    label = f.fresh("stream")
    f.do(f"br {f.compare('icmp eq', excess, 0)}, label %{label}, label %{label}.cached")
    f.start(label)
    f.do(f"store {raw}, {address}, align {HOST.vector_bytes}, !nontemporal !{{i32 1}}")
    f.do(f"br label %{label}.end")
    f.start(f"{label}.cached")
    f.do(f"store volatile {raw}, {address}, align {dtype.itemsize}")  # Or LLVM might merge the two stores.
    f.do(f"br label %{label}.end")
    f.start(f"{label}.end")


def _scatter(frame: LoopContext, store: Scatter) -> None:
    f, dtype, lanes = frame.f, store.param.dtype, frame.lanes
    element = memory_type(dtype)

    def put(address: Reg, value: Reg, mask: Reg | None) -> list[Reg]:
        if store.combiner:
            (value,) = frame.combine(
                store.combiner, [read(f, dtype, address, split_type(value.type)[1], mask)], [value]
            )
        write(f, dtype, address, value, mask)
        return []

    value, offset, condition = frame.wide(store.value), frame.value(store.offset), frame.value(store.condition)
    if lanes == 1 or (frame.along and stride(store.index, frame.along) == 1 and (offset.type, condition.type) == _ONE):
        address = f.address(element, address_of(frame, store.param, store.index), offset)
        f.when(condition, lambda: put(address, value, frame.active))
        return
    if frame.along and stride(store.index, frame.along) == 1 and offset.type == "i64":
        address = f.address(element, address_of(frame, store.param, store.index), offset)
        mask = _all(f, [condition, frame.active], lanes)
        assert mask is not None
        # Some processors take long over a masked store, even of nothing.
        is_wanted = f.compare("icmp ne", f.convert("bitcast", mask, f"i{lanes}"), 0)
        in_part = partial(f.when, is_wanted, lambda: put(address, value, mask))
        f.either(_holds_in_all(f, mask), lambda: put(address, value, None), in_part)
        return
    varying = frame.along in symbols(store.index)
    base = _addresses(frame, store.param, store.index) if varying else address_of(frame, store.param, store.index)
    offsets, wanted = f.splat(offset, lanes), _all(f, [condition, frame.active], lanes)
    assert wanted is not None

    def one_by_one() -> list[Reg]:
        """Lanes may collide, so they go in order."""
        slots = [f.stack(type_, lanes) for type_ in ("ptr", element, "i8")]
        f.do(f"store {f.address(element, base, offsets)}, {slots[0]}, align 8")
        write(f, dtype, slots[1], value)
        write(f, bool_, slots[2], wanted)
        with f.loop(0, lanes) as loop:
            address = f.let("ptr", f"load ptr, {f.address('ptr', slots[0], loop.index)}")
            item = read(f, dtype, f.address(element, slots[1], loop.index), 1)
            f.when(read(f, bool_, f.address("i8", slots[2], loop.index), 1), lambda: put(address, item, None))
        return []

    if varying or len(store.offset.depends) < 2:
        one_by_one()
        return
    # The elements of a window follow one another, though only their indices at run time say so.
    first = f.let("i64", f"extractelement {offsets}, i32 0")
    in_line = f.compare("icmp eq", offsets, f.binary("add", f.splat(first, lanes), ramp("i64", lanes)))
    is_window = _holds_in_all(f, f.binary("and", in_line, wanted))
    f.either(is_window, lambda: put(f.address(element, base, first), value, None), one_by_one)


def _holds_in_all(f: LlvmFunction, mask: Reg) -> Reg:
    return f.compare("icmp eq", f.convert("bitcast", mask, f"i{split_type(mask.type)[1]}"), -1)


_ONE = ("i64", "i1")


def prefetch_vector(frame: LoopContext, load: Load, distance: int, level: int) -> None:
    """Asks for each line of the vector that lies `distance` elements on. Every other line is worse than none."""
    for lane in range(0, frame.lanes, 64 // load.dtype.itemsize):
        prefetch(frame.f, address_of(frame, load.param, load.index + distance + lane), level)


def prefetch(f: LlvmFunction, address: Reg, level: int, to_write: bool = False) -> None:
    """Asks for the line at `address`, which need not exist, to be brought to cache `level`."""
    flags = (int(to_write), 4 - level, 1)
    f.call("void", "llvm.prefetch.p0", address, *(Reg("i32", str(flag)) for flag in flags))
