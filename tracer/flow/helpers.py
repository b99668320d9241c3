"""What rewritten code calls."""

from __future__ import annotations

import builtins
from typing import Any

from cinn.tracer.capture import text
from cinn.tracer.capture.builtins import FUNCTIONS
from cinn.tracer.core.frames import current_frame
from cinn.tracer.flow import activation, conditions, regions, walks
from cinn.tracer.flow.lists import Indexed

Activation, walk = activation.Activation, walks.walk
raised, assertion = regions.raised, AssertionError
all_of, any_of, and_, or_ = conditions.all_of, conditions.any_of, conditions.and_, conditions.or_
not_, choose, compare, traced_truth = conditions.not_, conditions.choose, conditions.compare, conditions.traced_truth
present, resolved = conditions.present, conditions.resolved
field, joined, percent, text_method = text.field, text.joined, text.percent, text.method


def indexable(thing: Any) -> Any:
    is_sequence = type(thing) is list or type(thing) is tuple
    return Indexed(thing) if is_sequence and (frame := current_frame.get()) and frame.region else thing


def is_built_in(function: Any, name: str) -> bool:
    return function is FUNCTIONS[getattr(builtins, name)]
