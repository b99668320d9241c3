"""Runs random programs in each way that they can be run, and compares."""

import dataclasses
import importlib.metadata
import warnings

import numpy as np

import cinn
from cinn.errors import UnsupportedError
from cinn.prim.core.evaluator import evaluate
from tests.fuzz.generator import REJECTIONS, assigned, rounded
from tests.tracer.traces import trace_of

# Unoptimised, XLA compiles much sooner, and does not break a tie by contracting a product on one side of it.
PLAIN_XLA = {"xla_backend_optimization_level": 0}
if importlib.metadata.version("jax").startswith("0.10."):  # JAX 0.12 refuses this option.
    PLAIN_XLA["xla_cpu_use_fusion_emitters"] = False


class SymbolMeetsNumber(Exception):
    """Two axes have to agree, and do so only at some sizes."""


def for_cinn(program):
    return program.function(np=np, lax=cinn.lax, vmap=cinn.vmap, checkpoint=cinn.checkpoint, rounded=rounded)


def assert_same_bits(got, want, label):
    """Equal in type, shape, dtype, value and the sign of zeros. One NaN is as good as another."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), (
        f"{label}: {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
    )
    if want.dtype.kind == "V":
        got, want = got.astype("f4"), want.astype("f4")
    same = (got == want) | ((got != got) & (want != want))
    if want.dtype.kind == "f":
        same &= (np.signbit(got) == np.signbit(want)) | (want != 0)
    assert same.all(), f"{label}: {got[~same][:6]}, not {want[~same][:6]}, at {np.argwhere(~same)[:6].tolist()}"


def check_values(programs, targets):
    """Compares each target, and "evaluator", with NumPy. The programs are compiled as one, which is quicker."""
    functions = [for_cinn(program) for program in programs]
    expected = [program.expected() for program in programs]

    def together(arguments):
        return [function(*given) for function, given in zip(functions, arguments)]

    for target in targets:
        arguments = [program.arguments() for program in programs]
        with warnings.catch_warnings(action="ignore"):
            if target == "evaluator":
                results = evaluated(together, arguments)
            else:
                results = cinn.jit(together, target=target)(arguments)
        for program, found, given, wanted in zip(programs, results, arguments, expected):
            assert_same_results(program, [*found, *given], wanted, f"on {target}")


def assert_same_results(program, found, wanted, label):
    for name, got, want in zip([*program.outputs, *program.inputs], found, wanted, strict=True):
        assert_same_bits(got, want, f"{name} {label}")


def assert_close(found, wanted, label):
    for got, want in zip(cinn.tree.leaves(found), cinn.tree.leaves(wanted), strict=True):
        assert np.shape(got) == np.shape(want), label
        scale = np.abs(np.nan_to_num(want)).max(initial=1)
        np.testing.assert_allclose(got, want, rtol=1e-8, atol=1e-9 * scale, err_msg=label)


def evaluated(function, *arguments, **options):
    traced = trace_of(function, arguments, **options)
    return traced.runner(lambda *arrays: [np.array(x) for x in evaluate(traced.graph, *arrays)])(arguments, {})


def derivatives(library, xp, function, program):
    """A function that gives a weighted sum of the results, its gradient, and second derivatives in two modes."""
    arguments = program.arguments()
    varied = [n for n, x in enumerate(arguments) if x.dtype == np.float64]

    def weighted(arrays):
        return sum(xp.sum(x * np.cos(np.arange(x.size) + n).reshape(x.shape)) for n, x in enumerate(arrays))

    def everything(arguments):
        def loss(floats):
            given = dict(zip(varied, floats))
            return weighted(function(*(given.get(n, x) for n, x in enumerate(arguments))))

        floats = [arguments[n] for n in varied]
        if len(program.source) % 2:
            return library.jvp(library.value_and_grad(loss), (floats,), ([xp.cos(x) for x in floats],))

        def slope(floats):
            value, gradient = library.value_and_grad(loss)(floats)
            return weighted(gradient), (value, gradient)

        return library.grad(slope, has_aux=True)(floats)

    return everything


def check_derivatives(programs, targets):
    """Compares values and first and second derivatives with JAX, which runs the same text with its own functions."""
    import jax

    arguments = [program.arguments() for program in programs]
    expected = jax.jit(_on_jax(programs), compiler_options=PLAIN_XLA)(arguments)
    for target in targets:
        ours = _together([derivatives(cinn, np, for_cinn(program), program) for program in programs])
        for found, wanted in zip(cinn.jit(ours, target=target)(arguments), expected):
            assert_close(found, jax.tree.leaves(wanted), f"on {target}")


def check_imported(programs, targets):
    """The same programs on JAX's functions, under `cinn.jax.jit` and under `jax.jit`."""
    import jax

    arguments, theirs = [program.arguments() for program in programs], _on_jax(programs)
    expected = jax.jit(theirs, compiler_options=PLAIN_XLA)(arguments)
    for target in targets:
        for found, wanted in zip(cinn.jax.jit(theirs, target=target)(arguments), expected):
            assert_close(jax.device_get(jax.tree.leaves(found)), jax.tree.leaves(wanted), f"on {target}")


def _together(functions):
    return lambda arguments: [function(given) for function, given in zip(functions, arguments)]


def _on_jax(programs):
    import jax

    names = {"np": JaxNumPy(), "lax": jax.lax, "vmap": jax.vmap, "written": lambda x, key, y: x.at[key].set(y)}
    return _together([derivatives(jax, jax.numpy, program.function(**names), program) for program in programs])


class JaxNumPy:
    def __getattr__(self, name):
        import jax

        return getattr(jax.numpy, name)

    def hypot(self, x, y):
        """JAX's takes a maximum, whose slope is lost when XLA computes an operand twice and rounds it differently."""
        return self.sqrt(x * x + y * y)


def is_refusal(error):
    """Whether a program was refused for one of the two reasons that the manual gives."""
    unknown_aliasing = isinstance(error, UnsupportedError) and "reshape of the other" in str(error)
    return unknown_aliasing or isinstance(error, SymbolMeetsNumber)


def failure(check, programs, targets):
    try:
        check(programs, targets)
    except Exception as error:
        return error
    return None


def minimised(check, program, targets):
    """A program with fewer statements and results that fails with the same kind of error, and that error."""
    error = failure(check, [program], targets)
    while True:
        for smaller in simpler_programs(program):
            try:
                smaller.expected()
            except (*REJECTIONS, NameError):
                continue
            if type(found := failure(check, [smaller], targets)) is type(error):
                program, error = smaller, found
                break
        else:
            return program, error


def simpler_programs(program):
    for n in reversed(range(len(program.statements))):
        gone = assigned(program.statements[n])
        rest = program.statements[:n] + program.statements[n + 1 :]
        outputs = [name for name in program.outputs if name != gone]
        newest = [name for text in rest if (name := assigned(text)).isidentifier()][-1:]
        yield dataclasses.replace(program, statements=rest, outputs=list(dict.fromkeys(outputs + newest)))
