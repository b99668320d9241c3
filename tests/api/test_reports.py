import itertools
import linecache
import re
import time
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.signal

import cinn
from cinn.errors import UnsupportedError
from cinn.lowering.cpu import survey
from cinn.lowering.cpu.llvm.host import HOST
from cinn.lowering.report import as_html, rows

TARGETS = ["cpu", "cuda", "cuda-sim"]  # Explaining needs no device.
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setenv("CINN_TARGET", "cpu")
    monkeypatch.setattr(rows, "_MOST_CALLS", 3)
    monkeypatch.setattr(survey, "COPIED_BYTES", 1 << 20)


@pytest.fixture
def large_cache(monkeypatch):
    """Arrays of 300 by 300 then form no strips, whatever the processor."""
    monkeypatch.setattr(HOST, "l2_bytes", 2 << 20)


def ones(*shape):
    return np.ones(shape, np.float32)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layers(x, w):
    h = np.tanh(x @ w)
    return np.sort(h, axis=0) + x


def looping(x, limit):
    def step(y, flag):
        return cinn.lax.cond(flag, lambda z: np.sort(z, axis=0), lambda z: np.sin(z @ z), y), None

    x, _ = cinn.lax.scan(step, x, np.arange(10) < 3)
    return cinn.lax.while_loop(lambda state: state[0] < limit, lambda state: (state[0] + 1, state[1] @ x), (0, x))


def page(report):
    return ElementTree.fromstring(report._repr_html_())


@pytest.mark.parametrize("name", TARGETS)
def test_a_fused_function_is_one_kernel_with_its_lines_at_the_minimum(name):
    x = ones(512, 256)
    report = cinn.explain(softmax, x, target=name)
    (line,) = report.lines
    assert line.name == cinn.jit(softmax).lower(x, target=name).kernels[0].name
    assert report.bytes_moved == report.minimum_bytes == 2 * x.nbytes and report.seconds is None
    assert x.nbytes <= report.peak_bytes < 1.05 * x.nbytes
    for text in (str(report), repr(report), "".join(page(report).itertext())):
        assert line.name in text and "1.00 times the minimum of 1.05 MB" in text
        assert f"test_reports.py:{softmax.__code__.co_firstlineno + 1}" in text
        assert "return e / e.sum(-1, keepdims=True)" in text
        assert "Not fused" not in text and "float64" not in text


@pytest.mark.parametrize("name", TARGETS)
def test_what_is_stored_counts_as_traffic_and_memory_and_is_explained(name, large_cache):
    x = ones(300, 300)
    report = cinn.explain(layers, x, x, target=name)
    assert [line.kind for line in report.lines] == ["call", "kernel", "call", "kernel"]
    assert [line.bytes_moved // x.nbytes for line in report.lines] == [3, 2, 2, 3]
    assert report.minimum_bytes == 3 * x.nbytes and report.peak_bytes >= 3 * x.nbytes
    assert "sort is a library call" in str(report)


def test_the_reasons_of_fusion_are_given_with_their_lines():
    report = cinn.explain(lambda x: x - x.sum(), cinn.ShapeDtypeStruct((4096, 4096), np.float32), target="cuda")
    assert re.search(r"add reduction giving \S+ at test_reports.py:\d+ is stored: it is split", str(report))
    assert report.bytes_moved == pytest.approx(1.5 * report.minimum_bytes, rel=0.01)


def test_only_the_part_of_an_input_that_is_used_counts_towards_the_minimum():
    report = cinn.explain(lambda x, unused: x[:10] * 2, ones(1000), ones(1000))
    assert report.bytes_moved == report.minimum_bytes == 80


def test_values_that_pass_within_strips_are_neither_traffic_nor_memory():
    def f(x, w):
        return np.tanh(np.tanh(x @ w) @ w)

    x, w = ones(65536, 32), ones(32, 32)
    report = cinn.explain(f, x, w)
    (strips,) = report.top
    assert strips.kind == "strips" and {line.bytes_moved for line in strips.parts[0]} == {None}
    assert report.bytes_moved == report.minimum_bytes == 2 * x.nbytes + w.nbytes
    assert cinn.jit(f).lower(x, w).bytes_moved > 3.9 * report.bytes_moved
    assert report.peak_bytes < 2 * x.nbytes and "saves 50.3 MB" in str(report)


def test_strips_that_update_an_argument_in_place_both_read_and_write_it():
    def f(x, w):
        x += np.tanh(x @ w)

    x, w = ones(65536, 32), ones(32, 32)
    report = cinn.explain(f, x, w)
    assert report.minimum_bytes == 2 * x.nbytes + w.nbytes <= report.bytes_moved


def test_kernels_side_by_side_are_one_launch():
    report = cinn.explain(lambda x, y: (np.exp(x), np.sin(y)), ones(100), ones(37), target="cuda")
    (launch,) = report.top
    assert (launch.kind, launch.bytes_moved, len(launch.parts[0])) == ("side by side", 8 * 137, 2)


def test_equal_steps_share_a_line():
    def f(x):
        for _ in [None] * 50:
            x = np.tanh(np.sort(x))
        return x

    report = cinn.explain(f, ones(512))
    assert [(line.runs, line.bytes_moved) for line in report.lines] == [(50, 50 * 4096)] * 2
    assert sum(path.get("class") == "tip" for path in page(report).iter(f"{SVG}path")) == 101


def test_each_function_is_shown_with_its_own_lines():
    def first(x):
        return x + 7  # first

    def second(x):
        return x + 7  # second

    alive = cinn.jit(first)
    alive(ones(3))
    assert "# second" in str(cinn.explain(second, ones(3)))


def widening(x, scale, counts):
    a = x * scale
    b = x.astype(np.float64)
    c = x / counts
    d, _ = cinn.lax.scan(lambda total, item: (total + item, None), scale[0], x)
    return a, b, c, d, (x * 2.5).sum(), x.var()


def test_each_widening_is_named_with_its_line_and_cause():
    report = cinn.explain(widening, ones(40), np.ones(40), np.arange(40), target="cuda")
    assert {w.location.text[0]: w.cause for w in report.widenings} == {
        "a": "the argument `scale`",
        "b": None,
        "c": "values of int64",
        "d": "a value that enters the loop or branch",
    }
    assert "float32[40] becomes float64, to meet the argument `scale`" in str(report)


@pytest.mark.parametrize("name", TARGETS)
def test_loops_and_branches_show_their_bodies(name, large_cache):
    x = ones(300, 300)
    report = cinn.explain(looping, x, 4, target=name)
    (sort,) = [line for line in report.lines if line.name == "sort"]
    assert (sort.depth > 1, sort.runs, sort.bytes_moved) == (True, 10, 20 * x.nbytes)
    assert report.bytes_moved == cinn.jit(looping).lower(x, 4, target=name).bytes_moved
    assert "A while loop is counted for one step" in str(report)
    assert len(page(report).findall(f".//{SVG}svg")) == 5


def test_a_profile_counts_what_really_ran():
    report = cinn.profile(looping, ones(64, 64) / 64, 4)
    assert [(line.name, line.runs) for line in report.lines if line.kind == "call"] == [
        ("matmul", 7),
        ("sort", 3),
        ("matmul", 4),
    ]
    for line in report.lines:
        assert line.seconds > 0
        assert report.share_of_copy(line) == pytest.approx(line.bytes_moved / line.seconds / report.copy_bandwidth)
    assert report.seconds > 0 and "of the copy bandwidth" in str(report)


def test_a_profile_charges_time_to_the_step_that_took_it():
    def f(x):
        cinn.debug.callback(lambda _: time.sleep(0.01), x * 2)
        return x + 1

    report = cinn.profile(f, ones(5))
    assert [line.seconds >= 0.0099 for line in report.lines if line.kind == "call"] == [True]
    assert report.seconds >= 0.0099


def test_a_profile_changes_no_argument():
    def f(x, y):
        x += 1
        return y * 2

    x, y = ones(100, 100), ones(100, 100)
    report = cinn.profile(cinn.jit(f, donate_argnums=1), x, y=y)
    assert len(report.program.donated) == 2 and (x == 1).all() and (y == 1).all()
    assert report.peak_bytes < x.nbytes and report.minimum_bytes == 4 * x.nbytes


def test_a_profile_raises_what_a_call_would():
    with pytest.raises(IndexError):
        cinn.profile(lambda x, i: x[i], ones(3), np.array([5]))


def test_the_simulator_gives_no_times_and_says_so():
    report = cinn.profile(softmax, ones(4, 4), target="cuda-sim")
    assert report.seconds is None and "time" not in report.columns and "Nothing was timed" in str(report)


def test_the_options_and_the_instance_of_a_jitted_method_apply():
    class Model:
        def __init__(self):
            self.weight = ones(6)

        @cinn.jit(target="cuda-sim", static_argnames="n")
        def apply(self, x, n):
            return (x * self.weight)[:n]

    report = cinn.explain(Model().apply, ones(6), n=2)
    assert str(report).startswith("Model.apply on cuda-sim") and report.bytes_moved == 24


@pytest.mark.parametrize("report", [cinn.explain, cinn.profile])
def test_a_function_that_computes_nothing_has_a_report(report):
    made = report(lambda x: None, ones(0))
    assert made.bytes_moved == 0 and "nothing to run" in str(made) and page(made).find(f".//{SVG}svg") is None


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="`explain` needs a function"):
        cinn.explain(ones(3))
    with pytest.raises(UnsupportedError, match="`profile` cannot be traced"):
        cinn.jit(lambda x: cinn.profile(softmax, x), strict=True)(ones(3))


def test_the_drawing_has_every_step_and_edge_and_no_boxes_overlap():
    (drawing,) = page(cinn.explain(layers, ones(32, 32), ones(32, 32))).iter(f"{SVG}svg")
    titles = [text.text.partition("_")[0] for text in drawing.iter(f"{SVG}text") if text.get("class") == "title"]
    assert sorted(titles) == ["1 call matmul", "2 tanh", "3 call sort", "4 add", "result", "w", "x"]
    assert sum(path.get("class") == "tip" for path in drawing.iter(f"{SVG}path")) == 7

    gradient = cinn.grad(lambda x, w, v: layers(layers(x, w), v).sum(), (0, 1, 2))
    (drawing,) = page(cinn.explain(gradient, *[ones(32, 32)] * 3, target="cuda")).iter(f"{SVG}svg")
    boxes = [[float(rect.get(key)) for key in ("x", "y", "width", "height")] for rect in drawing.iter(f"{SVG}rect")]
    width, height = float(drawing.get("width")), float(drawing.get("height"))
    assert all(0 <= x <= width - w and 0 <= y <= height - h for x, y, w, h in boxes)
    for (x, y, w, h), (x2, y2, w2, h2) in itertools.combinations(boxes, 2):
        assert x + w < x2 or x2 + w2 < x or y + h < y2 or y2 + h2 < y


def test_a_graph_too_large_to_read_is_not_drawn(monkeypatch):
    monkeypatch.setattr(as_html, "MOST_DRAWN", 3)
    assert "4 steps are too many to draw" in cinn.explain(layers, ones(32, 32), ones(32, 32))._repr_html_()


def test_the_users_names_are_only_ever_text(monkeypatch):
    odd = "</title><b id='odd'>&lt;\"*/\x1b[31m\udc80\n#error \\"
    source = "def f(p):\n    return [*p.values()][0] * np.float64(2)  # <b id='odd'> \x1b[31m \\\n"
    file = odd.replace("/", "").replace("\udc80", "")
    monkeypatch.setitem(linecache.cache, file, (len(source), None, source.splitlines(True), file))
    space = {"np": np}
    exec(compile(source, file, "exec"), space)
    f, argument = space["f"], {odd: ones(3)}
    f.__qualname__ = f.__name__ = odd

    report = cinn.explain(f, argument)
    root = page(report)
    assert not root.findall(".//*[@id]") and "<b id='odd'>&lt;" in "".join(root.itertext())
    assert all(line.isprintable() for line in str(report).splitlines()) and report._repr_html_().encode()

    lowered = cinn.jit(f).lower(argument, target="cuda")
    assert "#error" in lowered.source and lowered.compile().binary
    outside_strings = re.sub(r'"(?:[^"\\\n]|\\.)*"', "", lowered.to_dot())
    assert "odd" in lowered.to_dot() and "odd" not in outside_strings and "error" not in outside_strings
    assert "&lt;" not in lowered.to_dot()


def in_parts(x, out):
    out[0] += 1
    smooth = scipy.signal.medfilt(np.sin(x), 3)
    for _ in range(2):
        if smooth.sum() > 0:
            smooth = smooth[1:] * 2
    return smooth[smooth > 0]


@pytest.mark.parametrize("report_of", [cinn.explain, cinn.profile])
def test_each_place_that_runs_as_python_is_listed(report_of):
    out, first = np.zeros(2), in_parts.__code__.co_firstlineno
    report = report_of(in_parts, np.ones(50), out)
    places = [(place.name, place.location.line - first, place.runs) for place in report.in_python]
    assert places == [("`scipy.signal.medfilt`", 2, 1), ("`if`", 4, 2), ("the positions in a mask", 6, 1)]
    assert 0 < report.in_python[0].share < sum(place.share for place in report.in_python) < 1
    assert "% of the call" in repr(report) and "smooth.sum() &gt; 0" in report._repr_html_()
    assert report.bytes_moved > 0 and not out.any()
    lowered = cinn.jit(in_parts).lower(np.ones(50), out)
    assert lowered.kernels and "# stage 2" in lowered.as_text() and not out.any()
    np.testing.assert_allclose(lowered.compile()(np.ones(50), out), in_parts(np.ones(50), np.zeros(2)))


def test_a_function_that_is_left_to_python_says_why():
    def careful(x):
        with np.errstate(all="raise"):
            return 1 / x

    report = cinn.explain(careful, np.ones(3))
    assert "careful runs as plain Python" in repr(report) and "errstate" in report.in_python[0].location.text
