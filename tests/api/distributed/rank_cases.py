"""What each rank runs: `python rank_cases.py GROUP...`. Every rank knows all ranks' data, and so what to expect."""

import collections
import functools
import os
import re
import sys
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import cinn
from cinn import distributed as dist
from cinn.errors import ConcretizationError, DisagreementError
from cinn.prim.distributed.transfers import _exchange

RANK, SIZE = dist.rank(), dist.size()
LAST = SIZE - 1
GROUPS = collections.defaultdict(list)


def case(*groups):
    def add(function):
        for group in groups:
            GROUPS[group].append(function)
        return function

    return add


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(SIZE, *shape))


def assert_close(got, wanted, tolerance=1e-11):
    for ours, theirs in zip(cinn.tree.leaves(got), cinn.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)


def piece(x, rank, axis):
    return np.split(x, SIZE, axis)[rank]


# Each collective on a rank's array, and what it gives rank `r` in one process that holds the stack `xs` of all.
TWINS = [
    (dist.all_reduce, lambda xs, r: xs.sum(0)),
    (lambda x: dist.all_reduce(x, "mean"), lambda xs, r: xs.mean(0)),
    (lambda x: dist.all_reduce(x, "max"), lambda xs, r: xs.max(0)),
    (lambda x: dist.all_reduce(x, "min"), lambda xs, r: xs.min(0)),
    (lambda x: dist.all_reduce(x, "prod"), lambda xs, r: xs.prod(0)),
    (lambda x: dist.broadcast(x, LAST), lambda xs, r: xs[LAST]),
    (lambda x: dist.all_gather(x, axis=-1), lambda xs, r: np.concatenate(list(xs), -1)),
    (lambda x: dist.reduce_scatter(x, axis=1), lambda xs, r: piece(xs.sum(0), r, 1)),
    (lambda x: dist.reduce_scatter(x, "mean"), lambda xs, r: piece(xs.mean(0), r, 0)),
    (lambda x: dist.reduce_scatter(x, "max"), lambda xs, r: piece(xs.max(0), r, 0)),
    (lambda x: dist.scatter(x, LAST, axis=1), lambda xs, r: piece(xs[LAST], r, 1)),
    (lambda x: dist.split(x, axis=1), lambda xs, r: piece(xs[r], r, 1)),
    (
        lambda x: dist.all_to_all(x, split_axis=1, concat_axis=0),
        lambda xs, r: np.concatenate([piece(x, r, 1) for x in xs], 0),
    ),
]
SHAPE = (SIZE, 2 * SIZE)


def everything(x):
    return [ours(x) for ours, _ in TWINS]


def loss(x):
    return (RANK + 1) * sum(np.sin(y + number).sum() for number, y in enumerate(everything(x)))


def joint_loss(xs):
    return sum((r + 1) * np.sin(twin(xs, r) + n).sum() for r in range(SIZE) for n, (_, twin) in enumerate(TWINS))


def evaluated(function, *arrays):
    """By NumPy alone, since compiling every reference on every rank would take most of the time."""
    with mock.patch.dict(os.environ, CINN_DISABLE_JIT="1"):
        return function(*arrays)


@case("host", "device", "alone", "simulator")
def values_match_one_process():
    compiled = cinn.jit(everything)
    for seed in range(3):
        xs = normal(*SHAPE, seed=seed)
        wanted = [twin(xs, RANK) for _, twin in TWINS]
        assert_close(compiled(xs[RANK]), wanted)
        assert_close(everything(np.asfortranarray(xs[RANK])), wanted)
    assert_close(dist.all_gather(RANK), np.arange(SIZE))


@case("host", "device", "alone")
def a_gradient_is_that_of_the_sum_of_all_losses():
    xs = normal(*SHAPE)
    xs[:, 0, 0], xs[0, 0, 1] = 0.5, 0  # a tie in max and min, and a zero in prod
    assert_close(cinn.jit(cinn.grad(loss))(xs[RANK]), evaluated(cinn.grad(joint_loss), xs)[RANK])


@case("host")
def higher_derivatives_match_one_process():
    def steeper(function):
        return lambda x: np.sin(cinn.grad(function)(x) / 50).sum()

    xs, ts = normal(*SHAPE), normal(*SHAPE, seed=1)
    second = evaluated(cinn.grad(steeper(joint_loss)), xs)
    assert_close(cinn.grad(steeper(loss))(xs[RANK]), second[RANK])
    _, ours = evaluated(cinn.jvp, cinn.grad(steeper(loss)), (xs[RANK],), (ts[RANK],))
    _, theirs = evaluated(cinn.jvp, cinn.grad(steeper(joint_loss)), (xs,), (ts,))
    assert_close(ours, theirs[RANK], 1e-9)


@case("host")
def vmap_sends_the_whole_batch_at_once():
    xs = normal(4, *SHAPE)
    wanted = [np.stack([twin(xs[:, item], RANK) for item in range(4)]) for _, twin in TWINS]
    assert_close(cinn.vmap(everything)(xs[RANK]), wanted)
    slopes = np.stack([evaluated(cinn.grad(joint_loss), xs[:, item])[RANK] for item in range(4)])
    assert_close(evaluated(cinn.vmap(cinn.grad(loss)), xs[RANK]), slopes)
    partly = cinn.jit(cinn.vmap(lambda x, y: dist.all_gather((x, y)), (0, None), (0, None)))
    assert_close(partly(xs[RANK], xs[RANK, 0]), (np.concatenate(xs, 1), np.concatenate(xs[:, 0])))
    assert transfers(partly, xs[RANK], xs[RANK, 0]) == (SIZE > 1)


def transfers(compiled, *args):
    return sum(getattr(step, "op", None) == "transfer" for step in compiled.lower(*args).instructions)


@case("host", "device")
def every_dtype_is_reduced_and_moved_exactly():
    dtypes = [*map(np.dtype, "?bBhHiIlLefdFD"), np.dtype(ml_dtypes.bfloat16)]
    counts = np.random.default_rng(0).integers(-3, 4, (SIZE, 6))
    stacks = [(counts * (1 + 2j) if dtype.kind == "c" else counts).astype(dtype) for dtype in dtypes]
    ordered = [xs for xs in stacks if xs.dtype.kind != "c"]

    def reductions(tree, real):
        reduced = [dist.all_reduce(real if op in ("max", "min") else tree, op) for op in ("sum", "prod", "max", "min")]
        return [*reduced, dist.all_gather(tree)]

    def total(ufunc, xs):
        return ufunc.reduce(xs, dtype=np.int64 if xs.dtype == bool else xs.dtype)

    wanted = [[total(ufunc, xs) for xs in stacks] for ufunc in (np.add, np.multiply)]
    wanted += [[ufunc.reduce(xs) for xs in ordered] for ufunc in (np.maximum, np.minimum)]
    wanted += [[xs.ravel() for xs in stacks]]
    for function in (reductions, cinn.jit(reductions)):
        got = function([xs[RANK] for xs in stacks], [xs[RANK] for xs in ordered])
        for ours, theirs in zip(cinn.tree.leaves(got), cinn.tree.leaves(wanted), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
    assert_close(dist.all_reduce(counts[RANK], "mean"), counts.mean(0))
    assert_close(dist.all_reduce(np.float16(60000), "mean"), np.float16(60000))


@case("several")
def a_large_transfer_goes_in_pieces_that_mpi_3_can_count():
    sizes = []

    def measured(job, route, given, wanted):
        sizes.append((max(given.nbytes, wanted.nbytes), route.kind))
        _exchange(job, route, given, wanted)

    with mock.patch.multiple("cinn.prim.distributed.transfers", MOST_MESSAGE_BYTES=56, _exchange=measured):
        values_match_one_process()
    assert max(sizes)[0] <= 56 and len({kind for _, kind in sizes}) == 6


@case("host")
def a_nan_on_any_rank_wins_max_and_min():
    xs = normal(SIZE + 2).astype(np.float32)
    xs[range(SIZE), range(SIZE)] = [np.nan, -np.nan, np.nan][:SIZE]
    xs[0, -2:] = np.inf, -np.inf
    extremes = cinn.jit(lambda x: (dist.all_reduce(x, "max"), dist.all_reduce(x, "min")))
    assert_close(extremes(xs[RANK]), (xs.max(0), xs.min(0)), 0)


@case("host")
def a_tree_travels_in_a_few_buffers():
    stacks = {f"w{n}": normal(n, 3, seed=n).astype("f4" if n % 2 else "f8") for n in range(12)}
    tree, total = {name: xs[RANK] for name, xs in stacks.items()}, {name: xs.sum(0) for name, xs in stacks.items()}
    summed = cinn.jit(dist.all_reduce)
    assert_close(summed(tree), total, 1e-6)
    assert transfers(summed, tree) == 2 * (SIZE > 1)
    energy = cinn.jit(cinn.grad(lambda tree: sum(x.sum() for x in dist.broadcast(tree).values())))
    assert transfers(energy, tree) == 4 * (SIZE > 1)
    with mock.patch("cinn.prim.distributed.collectives.BUCKET_BYTES", 128):
        assert_close(dist.all_reduce(tree), total, 1e-6)
        assert transfers(cinn.jit(lambda tree: dist.all_reduce(tree, "max")), tree) == 9 * (SIZE > 1)
    assert dist.all_reduce({}) == {}
    assert_close(summed(np.ones((0, 3))), np.ones((0, 3)))


@case("host")
def an_unused_leaf_adds_nothing_to_a_gradient():
    slope = cinn.grad(lambda x: dist.all_reduce((x.sum(), np.sqrt(x)))[0])(np.zeros(3))
    assert_close(slope, np.full(3, float(SIZE)))


@case("host")
def a_collective_runs_even_where_its_result_is_unused():
    def step(x):
        first = dist.all_reduce(x * 2)
        dist.barrier()
        second = dist.all_reduce(x)
        return (second, first) if RANK == 0 else second

    xs = normal(3)
    assert_close(cinn.jit(step)(xs[RANK]), (xs.sum(0), 2 * xs.sum(0)) if RANK == 0 else xs.sum(0))


@case("host", "device")
def collectives_work_in_loops_and_checkpoints():
    def looped(mean, x):
        step = cinn.checkpoint(lambda x: np.tanh(x - 0.5 * mean(x)))
        x = cinn.lax.fori_loop(0, 3, lambda _, x: step(x), x)
        return cinn.lax.cond(mean(x).sum() < 1e9, lambda: (mean(x * x) * x).sum(), lambda: x.sum())

    xs = normal(5)
    ours = cinn.jit(cinn.grad(lambda x: looped(lambda x: dist.all_reduce(x, "mean"), x)))(xs[RANK])
    assert_close(ours, evaluated(cinn.grad(lambda xs: looped(lambda xs: xs.mean(0), xs)), xs)[RANK])


@case("host")
def collectives_work_in_custom_derivatives():
    @cinn.custom_vjp
    def replicated(x):
        return x

    @cinn.custom_jvp
    def doubled(x):
        return 2 * dist.all_reduce(x)

    replicated.defvjp(lambda x: (x, None), lambda _, cotangent: (dist.all_reduce(cotangent),))
    doubled.defjvp(lambda primals, tangents: (doubled(*primals), 2 * dist.all_reduce(*tangents)))
    xs = normal(3)
    for function, factor in ((replicated, 1), (doubled, 2)):
        slope = cinn.grad(lambda x, function=function: (function(x) * xs[RANK]).sum())(np.ones(3))
        assert_close(slope, factor * xs.sum(0))


@case("host", "alone")
def a_sharded_vocabulary_matches_the_whole():
    rng, starts = np.random.default_rng(0), np.cumsum([0, *range(3, 3 + SIZE)])
    table, ids = rng.normal(size=(starts[-1], 4)), np.arange(2 * starts[-1]).reshape(2, -1) % starts[-1]
    labels, mine = rng.permutation(ids, 1), slice(*starts[RANK : RANK + 2])

    def sharded(shard, ids, labels):
        return dist.cross_entropy(dist.embedding(ids, shard) @ shard.T + 1000, labels) / SIZE

    def whole(table):
        return -np.take_along_axis(cinn.nn.log_softmax(table[ids] @ table.T + 1000), labels[..., None], -1).mean()

    compiled = cinn.jit(cinn.value_and_grad(sharded))
    value, slope = evaluated(cinn.value_and_grad(whole), table)
    assert_close(compiled(table[mine], ids, labels), (value / SIZE, slope[mine]))
    curved = evaluated(cinn.grad(lambda shard: (cinn.grad(sharded)(shard, ids, labels) ** 2).sum()), table[mine])
    assert_close(curved, evaluated(cinn.grad(lambda table: (cinn.grad(whole)(table) ** 2).sum()), table)[mine])
    assert_close(evaluated(cinn.vmap(dist.embedding, (0, None)), ids - 2, table[mine]), table[ids - 2])
    logits, padded = rng.normal(size=(*ids.shape, starts[-1])), np.where(ids % 3, labels, -100)
    for reduction in ("mean", "sum", "none"):
        options = {"ignore_index": -100, "reduction": reduction}
        got = evaluated(functools.partial(dist.cross_entropy, **options), logits[..., mine], padded)
        assert_close(got, cinn.nn.cross_entropy(logits, padded, **options))
    with pytest.raises(IndexError, match=f"Index {starts[-1]} is outside the vocabulary of `embedding`"):
        compiled(table[mine], ids + 1, labels)
    with pytest.raises(IndexError, match="Index -99 is outside the vocabulary of `cross_entropy`"):
        compiled(table[mine], ids, np.full_like(labels, -99))
    if SIZE > 1:
        with pytest.raises(DisagreementError, match="The ids of `embedding` differ between the ranks"):
            compiled(table[mine], np.roll(ids, RANK), labels)


@case("several", "simulator", "device")
def ranks_that_disagree_are_named_on_every_rank():
    if SIZE == 1:
        return
    others = "rank 0 is" if SIZE == 2 else "ranks 0, 1 are"
    odd = RANK == LAST
    with pytest.raises(DisagreementError) as caught:
        cinn.jit(dist.all_reduce)({"b": np.ones(2), "w": np.ones((3, 2) if odd else (2, 3))})
    message = str(caught.value).replace(", on a GPU,", "")
    assert f"{others} at all_reduce(op='sum') of float64[2,3] at ['w'] (rank_cases.py:" in message
    assert f"rank {LAST} is at all_reduce(op='sum') of float64[3,2] at ['w'] (" in message
    for call, text in [
        (lambda: dist.all_gather(np.ones(2, "i4" if odd else "f4")), "int32[2]"),
        (lambda: dist.all_gather(np.ones(0 if odd else 2)), "float64[0]"),
        (lambda: dist.broadcast(1.0, RANK), f"broadcast(root={LAST})"),
        (lambda: dist.all_reduce(1.0, "mean" if odd else "sum"), "op='mean'"),
        (lambda: dist.barrier() if odd else dist.all_reduce(np.int32(0)), "barrier()"),
    ]:
        with pytest.raises(DisagreementError, match=f"rank {LAST} is at .*{re.escape(text)}"):
            call()
    with pytest.raises(ValueError, match=f"into {SIZE} equal pieces"):
        dist.scatter(np.ones(SIZE + 1))
    assert dist.all_reduce(1) == SIZE


@case("host")
def collectives_take_symbolic_sizes():
    compiled = cinn.jit(lambda x: (everything(x), cinn.grad(loss)(x)), dynamic_axes={"x": {0: "n"}})
    for rows in (4 * SIZE, 5 * SIZE, SIZE):
        xs = normal(rows, 2 * SIZE)
        wanted = [twin(xs, RANK) for _, twin in TWINS], evaluated(cinn.grad(joint_loss), xs)[RANK]
        assert_close(compiled(xs[RANK]), wanted)
    assert compiled.cache_info().misses == 1


@case("several")
def ranks_compare_the_values_of_symbolic_sizes():
    mean = cinn.jit(lambda x: dist.all_reduce(x.sum(0)) / dist.all_reduce(len(x)), dynamic_axes={"x": {0: "n"}})
    for step in range(3):
        rows = [9 + step * rank**2 * 5 for rank in range(SIZE)]
        xs = normal(max(rows), 3)
        assert_close(mean(xs[RANK, : rows[RANK]]), np.concatenate([x[:n] for x, n in zip(xs, rows)]).mean(0))
    total = cinn.jit(dist.all_reduce, dynamic_axes={0: {0: "n", 1: "m"}})
    for shape in [(9, 10), (1, 10), (0, 10)]:  # A rank that is compiled for a fixed size has to agree too.
        assert_close(total(np.ones(shape)), np.full(shape, float(SIZE)))
    assert_close((total if RANK else dist.all_reduce)(np.ones((9, 10))), np.full((9, 10), float(SIZE)))
    for shape in [(10, 9), (11, 10)]:
        with pytest.raises(DisagreementError, match=rf"rank 0 is at .* float64\[{shape[0]},{shape[1]}\]"):
            total(np.ones((9, 10) if RANK else shape))


@case("several")
def a_result_is_never_baked_into_a_trace():
    with pytest.raises(ConcretizationError):
        cinn.jit(lambda x: x if dist.all_reduce(1) > 0 else x[1:], strict=True)(np.ones(2))
    signed = cinn.jit(lambda x: x if dist.all_reduce(x[0]) > 0 else -x)
    for last in (1.0, -100.0, 2.0, -100.0):  # Only one rank's argument changes.
        mine = np.array([last if RANK == 0 else 1.0])
        assert signed(mine) == mine * np.sign(last)
    assert cinn.grad(lambda x: 2 * x if dist.all_reduce(x) > 0 else x)(1.0) == 2

    def nosy(x):
        total = dist.all_reduce(x)
        return total if RANK or [False, True][int(total > 0)] else x

    with pytest.raises(DisagreementError, match=r"rank 0 is at .* whose value Python needs"):
        cinn.grad(nosy)(1.0)


@case("several")
def a_profile_makes_as_many_calls_on_every_rank():
    with mock.patch("cinn.lowering.report.rows._ENOUGH_SECONDS", RANK):
        assert "transfer" in str(cinn.profile(dist.all_reduce, np.ones(3)))
    dist.barrier()


@case("several")
def a_rank_takes_its_share_of_the_cores():
    from cinn.lowering.library.threads import thread_count

    with mock.patch.dict(os.environ, CINN_NUM_THREADS=""):
        assert dist.all_reduce(thread_count()) <= max(SIZE, len(os.sched_getaffinity(0)))


@case("several")
def a_child_of_a_rank_cannot_take_part():
    child = os.fork()
    if not child:
        try:
            dist.barrier()
        except cinn.errors.TargetError:
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def main(groups):
    for group in groups:
        for function in GROUPS[group]:
            function()
    print(f"rank {RANK} of {SIZE} passed {sum(len(GROUPS[group]) for group in groups)} cases\n", end="", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
