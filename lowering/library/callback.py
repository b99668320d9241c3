"""The routines behind `cinn.debug.callback` and `cinn.pure_callback`."""

from __future__ import annotations

import functools
from typing import Any

from cinn.lowering.library.routines import on_gpu, on_host
from cinn.prim.control.callback import CALLBACK, PURE_CALLBACK
from cinn.prim.core.ir import Primitive


def _through_host(primitive: Primitive, cupy: Any, *inputs: Any, **params: Any) -> list[Any]:
    return list(map(cupy.asarray, primitive.evaluate(*(array.get() for array in inputs), **params)))


for _primitive in (CALLBACK, PURE_CALLBACK):
    on_host(_primitive, is_quiet=False)
    on_gpu(_primitive)(functools.partial(_through_host, _primitive))
