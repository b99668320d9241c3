"""An array compiler for Python."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from cinn._private import old_pickles as _old_pickles  # noqa: F401

if TYPE_CHECKING:
    from cinn._private.array import Array as Array
    from cinn._private.callbacks import pure_callback as pure_callback
    from cinn._private.contexts import default_matmul_precision as default_matmul_precision
    from cinn._private.contexts import disable_jit as disable_jit
    from cinn._private.contexts import ensure_compile_time_eval as ensure_compile_time_eval
    from cinn._private.contexts import named_call as named_call
    from cinn._private.contexts import named_scope as named_scope
    from cinn._private.custom_ops import custom_op as custom_op
    from cinn._private.custom_ops import register_kernel as register_kernel
    from cinn._private.derivatives import checkpoint as checkpoint
    from cinn._private.derivatives import closure_convert as closure_convert
    from cinn._private.derivatives import custom_gradient as custom_gradient
    from cinn._private.derivatives import custom_jvp as custom_jvp
    from cinn._private.derivatives import custom_vjp as custom_vjp
    from cinn._private.derivatives import hessian as hessian
    from cinn._private.derivatives import jacfwd as jacfwd
    from cinn._private.derivatives import jacobian as jacobian
    from cinn._private.derivatives import jacrev as jacrev
    from cinn._private.derivatives import linear_transpose as linear_transpose
    from cinn._private.derivatives import linearize as linearize
    from cinn._private.derivatives import remat as remat
    from cinn._private.devices import block_until_ready as block_until_ready
    from cinn._private.devices import device_get as device_get
    from cinn._private.devices import device_put as device_put
    from cinn._private.jit import jit as jit
    from cinn._private.jit import make_graph as make_graph
    from cinn._private.reports import explain as explain
    from cinn._private.reports import profile as profile
    from cinn._private.shapes import ShapeDtypeStruct as ShapeDtypeStruct
    from cinn._private.shapes import eval_shape as eval_shape
    from cinn._private.transforms import grad as grad
    from cinn._private.transforms import jvp as jvp
    from cinn._private.transforms import value_and_grad as value_and_grad
    from cinn._private.transforms import vjp as vjp
    from cinn._private.transforms import vmap as vmap

# Each public name, by the module that defines it. A module is loaded when one of its names is first used.
_NAMES = {
    "cinn._private.array": ("Array",),
    "cinn._private.callbacks": ("pure_callback",),
    "cinn._private.contexts": (
        "default_matmul_precision",
        "disable_jit",
        "ensure_compile_time_eval",
        "named_call",
        "named_scope",
    ),
    "cinn._private.custom_ops": ("custom_op", "register_kernel"),
    "cinn._private.derivatives": (
        "checkpoint",
        "closure_convert",
        "custom_gradient",
        "custom_jvp",
        "custom_vjp",
        "hessian",
        "jacfwd",
        "jacobian",
        "jacrev",
        "linear_transpose",
        "linearize",
        "remat",
    ),
    "cinn._private.devices": ("block_until_ready", "device_get", "device_put"),
    "cinn._private.jit": ("jit", "make_graph"),
    "cinn._private.reports": ("explain", "profile"),
    "cinn._private.shapes": ("ShapeDtypeStruct", "eval_shape"),
    "cinn._private.transforms": ("grad", "jvp", "value_and_grad", "vjp", "vmap"),
    "cinn.lowering.compiler": ("Compiler",),
    "cinn.prim.passes.simplify": ("decompose",),
}
_MODULES = (
    "checkpoint_policies",
    "config",
    "debug",
    "distributed",
    "errors",
    "flatten_util",
    "lax",
    "nn",
    "numpy",
    "ops",
    "random",
    "scipy",
    "testing",
    "tree",
    "tree_util",
    "typing",
)
_ONLY_IN_JAX = {"device_count", "devices", "experimental", "image", "make_jaxpr", "pmap", "shard_map", "sharding"}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = [*_HOMES, *_MODULES]

if os.environ.get("PMI_SIZE", "1") != "1":  # Under MPICH, a rank may fail even before it has used `distributed`.
    importlib.import_module("cinn.prim.distributed.launcher").end_job_on_exception()


def __getattr__(name: str) -> Any:
    if name in _MODULES or name == "jax":  # `from cinn import *` must work where JAX is not installed.
        return importlib.import_module(f"cinn.{name}")
    if name in _ONLY_IN_JAX:
        raise importlib.import_module("cinn.tracer.dispatch.entries").MissingError(f"`cinn.{name}` is not supported.")
    if name not in _HOMES:
        raise AttributeError(f"module 'cinn' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
