"""The samplers that need a loop: the gamma distribution and those made from it, and Poisson's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cinn.prim.base import dtypes
from cinn.prim.base.dtypes import DType
from cinn.prim.base.errors import ShapeError
from cinn.prim.composites import neural
from cinn.prim.composites.composite import composite
from cinn.prim.control.loop import while_loop
from cinn.prim.core.graph import build
from cinn.prim.core.ir import ArrayType, Value
from cinn.prim.ops import elementwise as e
from cinn.prim.ops import layout
from cinn.prim.ops.constants import full_like
from cinn.prim.ops.elementwise import cast, eq, select
from cinn.prim.ops.reductions import reduce
from cinn.prim.routines.special import log_gamma_tail
from cinn.prim.transforms.batching import batch
from cinn.tracer.core.promotion import Operand
from cinn.tracer.dispatch.entries import function
from cinn.tracer.random.samplers import exponential, normal, parameter, sample_shape, split, subkeys, uniform

# It is also the rate that JAX's rejection loop gives to elements below 10, which decides how many rounds it takes.
_LARGEST_SINGLE_RATE = 1e5


def _draw(key: Value, alpha: Value, logarithm: bool) -> Value:
    """Marsaglia and Tsang's method. Below 1, it draws for `alpha + 1` and scales that down."""
    dtype, direct = alpha.dtype, alpha >= 1
    d = select(direct, alpha, alpha + 1) - 1 / 3
    c = (1 / 3) / e.sqrt(d)

    def propose(state: list[Value]) -> list[Value]:
        rest, own = subkeys(state[1])
        x = normal(own, (), dtype)
        return [1 + x * c <= 0, rest, x]

    def attempt(state: list[Value]) -> list[Value]:
        rest, for_normal, for_uniform = subkeys(state[1], 3)
        x = while_loop(propose, [again, for_normal, full_like(d, 0)], None)[2]
        root, square, u = 1 + x * c, x * x, uniform(for_uniform, (), dtype)
        v = root * root * root
        return [(u >= 1 - 0.0331 * (square * square)) & (e.log(u) >= square * 0.5 + d * ((1 - v) + e.log(v))), rest, v]

    again, (key, last) = full_like(direct, True), subkeys(key)
    v = while_loop(attempt, [again, key, full_like(d, 1)], None)[2]
    if logarithm:
        shrink = -exponential(last, (), dtype)
        return e.log(d) + e.log(v) + select(direct | eq(shrink, 0), 0, shrink * (1 / alpha))
    return d * v * select(direct, 1, e.pow_(1 - uniform(last, (), dtype), 1 / alpha))


@composite
def random_gamma(key: Value, alpha: Value, *, logarithm: bool) -> Value:
    one = build(lambda own, a: [_draw(own, a, logarithm)], [key.type, ArrayType((), alpha.dtype)])
    (flat,) = batch(one, alpha.size, [split(key, alpha.size), layout.reshape(alpha, (alpha.size,))])
    return layout.reshape(flat, alpha.shape)


@random_gamma.tangent
def _(tangents: Sequence[Value], result: Value, key: Value, alpha: Value, *, logarithm: bool) -> Value:
    """The draw moves with `alpha` so as to stay at the same quantile."""
    a, drawn = cast(alpha, dtypes.float64), cast(result, dtypes.float64)
    x = e.maximum(e.exp(drawn) if logarithm else drawn, 1e-300)
    log_tail, slope = log_gamma_tail(a, x)
    relative = -slope * e.exp(log_tail - (a * e.log(x) - x - e.lgamma(a)))
    return tangents[1] * cast(relative if logarithm else relative * drawn, alpha.dtype)


@function("random.gamma")
def gamma(key: Value, a: Operand, shape: Any = None, dtype: DType | None = None) -> Value:
    return random_gamma(key, parameter(a, shape, dtype), logarithm=False)


@function("random.loggamma")
def loggamma(key: Value, a: Operand, shape: Any = None, dtype: DType | None = None) -> Value:
    return random_gamma(key, parameter(a, shape, dtype), logarithm=True)


@function("random.beta")
def beta(key: Value, a: Value, b: Value, shape: Any = None, dtype: DType | None = None) -> Value:
    sizes = sample_shape(shape, a.shape, b.shape)
    first, second = (loggamma(own, x, sizes, dtype) for own, x in zip(subkeys(key), (a, b)))
    return neural.sigmoid(first - second)


@function("random.dirichlet")
def dirichlet(key: Value, alpha: Value, shape: Any = None, dtype: DType | None = None) -> Value:
    if not alpha.ndim:
        raise ShapeError("The concentrations of `dirichlet` need an axis.")
    sizes = sample_shape(shape, alpha.shape[:-1])
    return neural.softmax(loggamma(key, alpha, (*sizes, alpha.shape[-1]), dtype), axes=(len(sizes),))


@function("random.chisquare")
def chisquare(key: Value, df: Operand, shape: Any = None, dtype: DType | None = None) -> Value:
    return 2 * e.exp(loggamma(key, parameter(df, shape, dtype) / 2, None, dtype))


@function("random.t")
def student(key: Value, df: Operand, shape: Any = None, dtype: DType | None = None) -> Value:
    half, (for_normal, for_gamma) = parameter(df, shape, dtype) / 2, subkeys(key)
    return normal(for_normal, half.shape, dtype) * e.sqrt(half / gamma(for_gamma, half, None, dtype))


def _any(flags: Value) -> Value:
    return reduce("or", flags, range(flags.ndim))


def _counted(key: Value, rate: Value) -> Value:
    """Knuth's method: how many uniform draws can be multiplied before the product falls below `exp(-rate)`."""

    def step(state: list[Value]) -> list[Value]:
        _, key, count, logarithm = state
        rest, own = subkeys(key)
        lower = logarithm + e.log(uniform(own, rate.shape, rate.dtype))
        return [_any(lower > -rate), rest, count + cast(logarithm > -rate, rate.dtype), lower]

    return while_loop(step, [_any(rate > 0), key, full_like(rate, -1), full_like(rate, 0)], None)[2]


def _proposal(rate: Value, u: Value, v: Value) -> tuple[Value, Value]:
    """A count from two uniform draws, by Hörmann's transformed rejection, and whether it is accepted."""
    b = 0.931 + 2.53 * e.sqrt(rate)
    a, scale, squeeze = -0.059 + 0.02483 * b, 1.1239 + 1.1328 / (b - 3.4), 0.9277 - 3.6224 / (b - 2)
    margin = 0.5 - e.abs_(u)
    k = e.floor((2 * a / margin + b) * u + rate + 0.43)
    below = e.log(v * scale / (a / (margin * margin) + b)) <= -rate + k * e.log(rate) - e.lgamma(k + 1)
    hopeless = (k < 0) | ((margin < 0.013) & (v > margin))
    return k, ((margin >= 0.07) & (v <= squeeze)) | (below & ~hopeless)


def _by_rejection(key: Value, rate: Value) -> Value:
    """For float64 rates from 10 up. JAX works in float32, which skews the distribution at large rates."""
    single = rate <= _LARGEST_SINGLE_RATE

    def step(state: list[Value]) -> list[Value]:
        _, key, result, done = state
        rest, first, second = subkeys(key, 3)
        u, v = uniform(first, rate.shape, dtypes.float32) - 0.5, uniform(second, rate.shape, dtypes.float32)
        narrow = _proposal(cast(rate, dtypes.float32), u, v)
        wide = _proposal(rate, cast(u, rate.dtype), cast(v, rate.dtype))
        k, accepted = (select(single, cast(x, y.dtype), y) for x, y in zip(narrow, wide))
        return [_any(~(done | accepted)), rest, select(accepted, k, result), done | accepted]

    nothing = full_like(rate < 0, False)
    return while_loop(step, [_any(~nothing), key, full_like(rate, -1), nothing], None)[2]


@function("random.poisson")
def poisson(key: Value, lam: Operand, shape: Any = None, dtype: DType | None = None) -> Value:
    exact = e.stop_gradient(parameter(lam, shape, dtypes.float64))
    rate = cast(exact, dtypes.float32)
    large = rate >= 10
    few = cast(_counted(key, select(large, 0, rate)), dtypes.float64)
    drawn = select(large, _by_rejection(key, select(large, exact, _LARGEST_SINGLE_RATE)), few)
    return cast(select(eq(rate, 0), 0, drawn), dtype or dtypes.int64)
