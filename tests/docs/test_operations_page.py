"""docs/operations.md says what the table holds."""

import numpy as np

from docs import write_operations as writer


def test_the_page_is_current():
    assert writer.PAGE.read_text(encoding="utf-8") == writer.page(), "Run `python docs/write_operations.py`."


def test_every_function_of_numpy_is_counted_once():
    counted = [name for section in writer.REFERENCE for name in writer.names_in(section)]
    functions = {name for name in np.__all__ if callable(x := getattr(np, name)) and not isinstance(x, type)}
    assert len(counted) == len(set(counted))
    assert functions - set(counted) - set(writer.NOT_ON_ARRAYS.split()) == set()
