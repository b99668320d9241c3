"""The table of functions as users get it: complete, and able to run outside a trace."""

import copyreg

from cinn.tracer.dispatch import entries
from cinn.tracer.dispatch.entries import TABLE as TABLE
from cinn.tracer.eager import evaluate_call


def lookup(name: str) -> entries.Function:
    """A pickled entry is a call of this function, which makes the process that opens it load the table."""
    return entries.lookup(name)


entries.Function.evaluate = evaluate_call
for _kind in (entries.Function, entries.Ufunc):
    copyreg.pickle(_kind, lambda entry: (lookup, (entry.name,)))
