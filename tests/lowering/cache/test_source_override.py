import warnings

import pytest

from cinn.lowering.cache import source_override
from cinn.prim.base.errors import CompileError


@pytest.fixture
def custom(tmp_path, monkeypatch):
    path = tmp_path / "edited.cu"
    monkeypatch.setenv("CINN_CUSTOM_CODE_PATH", str(path))
    return path


@pytest.mark.parametrize("variable", source_override.SAVE_VARIABLES)
def test_every_kernel_of_a_run_is_saved_once(variable, tmp_path, monkeypatch):
    monkeypatch.setenv(variable, str(tmp_path / "k.cu"))
    source_override.save("//", {"a": "void a() {}"}, ["int helper();"])
    source_override.save("//", {"a": "void a() {}", "b": "void b() {}"}, ["int helper();", "int other();"])
    pieces = (tmp_path / "k.cu").read_text().strip().split("\n\n")
    assert pieces[1:] == ["int helper();", "int other();", "void a() {}", "void b() {}"]


def test_a_second_language_is_saved_beside_the_first(tmp_path, monkeypatch):
    monkeypatch.setenv("CINN_SOURCE_CODE_SAVE_PATH", str(tmp_path / "k.cu"))
    source_override.save("//", {"a": "void a() {}"})
    source_override.save(";", {"b": "define void @b() {}"})
    assert "@b" not in (tmp_path / "k.cu").read_text()
    assert "@b" in (tmp_path / "k.cu.ll").read_text()


def test_saving_never_overwrites_the_edited_file(custom, monkeypatch):
    custom.write_text("void a() { edited(); }")
    monkeypatch.setenv("CINN_SOURCE_CODE_SAVE_PATH", str(custom))
    source_override.save("//", {"a": "void a() {}"})
    assert "edited" in custom.read_text()


def test_an_unwritable_path_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("CINN_SOURCE_CODE_SAVE_PATH", str(tmp_path / "missing" / "k.cu"))
    with pytest.raises(CompileError, match=r"missing/k\.cu"):
        source_override.save("//", {"a": "void a() {}"})


@pytest.mark.parametrize("variable", source_override.CUSTOM_VARIABLES)
@pytest.mark.parametrize(
    ("comment", "text"),
    [("//", "// void b() {}\n/* void c() {} */ void a(int x) {}"), (";", '; @b()\ndefine void @"a"() {}')],
)
def test_kernels_are_matched_by_name_outside_comments(variable, comment, text, tmp_path, monkeypatch):
    (tmp_path / "k").write_text(text)
    monkeypatch.setenv(variable, str(tmp_path / "k"))
    assert source_override.edited(comment, ["a", "b", "c"]).names == {"a"}


def test_a_file_that_matches_no_kernel_warns_once(custom):
    custom.write_text("void other() {}")
    with pytest.warns(UserWarning, match=r"edited\.cu matches no kernel"):
        assert not source_override.edited("//", ["a"]).names
    with warnings.catch_warnings(action="error"):
        source_override.edited("//", ["a"])


def test_a_file_in_the_other_language_is_not_compiled(custom):
    custom.write_text("// CUDA\nvoid a() {}")
    with pytest.warns(UserWarning, match="matches no kernel"):
        assert source_override.edited(";", ["a"]) is None


def test_an_unreadable_file_raises_with_its_path(custom):
    with pytest.raises(CompileError, match=r"edited\.cu.*No such file"):
        source_override.edited("//", ["a"])
    custom.write_bytes(b"\xff\xfe")
    with pytest.raises(CompileError, match=r"edited\.cu"):
        source_override.edited("//", ["a"])


def test_a_compiler_error_gains_the_path(custom):
    custom.write_text("void a() {")
    file = source_override.edited("//", ["a"])
    with pytest.raises(CompileError, match=r"(?s)edited\.cu.*expected a brace"), file.compiling():
        raise RuntimeError("expected a brace")


def test_an_edit_changes_the_fingerprint(custom):
    custom.write_text("void a() {}")
    before = source_override.fingerprint()
    custom.write_text("void a() { }")
    assert source_override.fingerprint() != before
