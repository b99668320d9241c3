import pytest

from tests.child_runs import assert_cases_pass


def test_a_run_that_skips_everything_fails(tmp_path):
    cases = tmp_path / "some_cases.py"
    cases.write_text("import pytest\n\ndef test_nothing():\n    pytest.skip()\n")
    with pytest.raises(AssertionError, match=r"skipped .*test_nothing"):
        assert_cases_pass(cases, on_double=False)
