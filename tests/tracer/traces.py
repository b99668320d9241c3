"""A call's trace alone, for tests that evaluate its graph or ask its guards."""

import dataclasses

from cinn._private.options import Options
from cinn.tracer.driver import trace_call


def trace_of(function, arguments, every_result=False, **options):
    request = Options(function, options | {"strict": True}).request(tuple(arguments), {}, None)
    return trace_call(dataclasses.replace(request, every_result=every_result))
