"""A test double of the CUDA driver, of CuPy's runtime calls and of cuBLAS, with the simulator as its device.

Importing it installs it, which must happen before CuPy or the driver's bindings are imported. Work is queued as on a
device, and runs only when the host waits, in a random order that respects just the streams, events and graph edges.
"""

import collections
import ctypes
import functools
import itertools
import random
import re
import runpy
import subprocess
import sys
import tempfile
import threading
import traceback
import types
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_char_p, c_float, c_int, c_longlong, c_size_t, c_uint, c_void_p, py_object
from pathlib import Path

import ml_dtypes
import numpy as np

from cinn.lowering.cuda.compile import binaries
from cinn.lowering.cuda.runtime import cublas
from cinn.lowering.cuda.simulator import simulator

INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE, ILLEGAL_STATE = 1, 201, 400, 401
CAPTURE_UNSUPPORTED, UNKNOWN = 900, 999
P = c_void_p

driver_version = 13_000
order = random.Random(0)
failures = []  # Exceptions cannot cross a callback, so the tests look here.
lock = threading.RLock()
this_thread = threading.local()
objects, handles = {}, itertools.count(0x1000)
allocations, sources, capturing = {}, {}, {}
untimed_events = set()
counts = collections.Counter()  # of what CuPy asks for
queues = collections.defaultdict(collections.deque)
driver_functions, runtime_functions, cublas_functions = {}, {}, {}


class KernelNodeParams(ctypes.Structure):
    _fields_ = (("func", P), ("grid", c_uint * 3), ("block", c_uint * 3), ("shared", c_uint), ("arguments", P))


def put(address, value, kind=P):
    kind.from_address(address).value = value


def create(address, item):
    objects[handle := next(handles)] = item
    put(address, handle)


def guarded(function, needs_context):
    def call(*arguments):
        if needs_context and not getattr(this_thread, "context", None):
            return INVALID_CONTEXT
        with lock:
            try:
                return function(*arguments) or 0
            except Exception:
                failures.append(traceback.format_exc())
                return UNKNOWN

    return call


def driver(*signature, needs_context=True, table=driver_functions):
    def add(function):
        table[function.__name__] = CFUNCTYPE(c_int, *signature)(guarded(function, needs_context))

    return add


def runtime(result, *signature):
    def add(function):  # Cython passes one more argument, to every function that Python can call too.
        call = guarded(lambda *arguments: function(*arguments[: len(signature)]), needs_context=False)
        runtime_functions[function.__name__] = PYFUNCTYPE(result, *signature, c_int)(call)

    return add


# Streams. An item of a queue is a piece of work, and the marker of an event that it waits for or None.


def submit(stream, work, waits_for=None):
    if stream in capturing:
        capturing[stream].append((work, [len(capturing[stream]) - 1] * bool(capturing[stream])))
    else:
        queues[stream or 0].append((work, waits_for))


def run_until(done):
    while not done():
        ready = [queue for queue in queues.values() if queue and (queue[0][1] is None or queue[0][1].is_set())]
        order.choice(ready).popleft()[0]()


def finish(stream):
    run_until(lambda: not queues[stream or 0])


def record(event, stream):
    objects[event] = marker = threading.Event()
    submit(stream, marker.set)


def kernel_work(function, grid, block, arguments):
    """Copies the arguments now, as the driver does."""
    assert tuple(grid[1:]) == tuple(block[1:]) == (1, 1)
    handle, name, sizes, most_threads = objects[function]
    assert 0 < grid[0] < 2**31 and 0 < block[0] <= most_threads <= 1024 and sum(sizes) <= 4096
    values = [
        ctypes.create_string_buffer(ctypes.string_at(at, n))
        for at, n in zip((P * len(sizes)).from_address(arguments), sizes)
    ]
    blocks, threads = grid[0], block[0]

    def work():
        places = (P * len(values))(*map(ctypes.addressof, values))
        spans = [simulator.GlobalArray(start, size, 1, True) for start, (size, _) in allocations.items()]
        assert handle in objects, "the kernel's module was unloaded while it was queued"
        objects[handle][0].launch(name, blocks, threads, ctypes.addressof(places), spans)

    return work


def run_graph(nodes):
    done = set()
    while len(done) < len(nodes):
        number = order.choice([n for n, (_, after) in enumerate(nodes) if n not in done and done.issuperset(after)])
        nodes[number][0]()
        done.add(number)


def add_node(node, graph, dependencies, count, work):
    after = [objects[handle] for handle in (P * count).from_address(dependencies or 0)]
    assert len(set(after)) == len(after)
    create(node, len(objects[graph]))
    objects[graph].append((work, after))


def node_work(address):
    params = KernelNodeParams.from_address(address)
    return kernel_work(params.func, params.grid, params.block, params.arguments)


def cluster_of(work):
    return getattr(work, "cluster", None)


def set_work(executable, node, work):
    nodes, number = objects[executable], objects[node]
    nodes[number] = (work, nodes[number][1])


@driver(c_uint, needs_context=False)
def cuInit(flags):
    return INVALID_VALUE if flags else 0


@driver(P, c_int, needs_context=False)
def cuDeviceGet(device, number):
    put(device, number, c_int)


@driver(P, c_int, c_int, needs_context=False)
def cuDeviceGetAttribute(value, attribute, device):
    put(value, {75: 8, 76: 0}[attribute], c_int)  # compute capability 8.0


@driver(P, c_int, c_int, needs_context=False)
def cuDeviceGetName(name, size, device):
    ctypes.memmove(name, b"Test double\0", 12)


@driver(P, needs_context=False)
def cuDriverGetVersion(version):
    put(version, driver_version, c_int)


@driver(P, c_int, needs_context=False)
def cuDeviceTotalMem(nbytes, device):
    put(nbytes, 80 << 30, c_size_t)


@driver(P, needs_context=False)
def cuThreadExchangeStreamCaptureMode(mode):
    this_thread.capture_mode = c_int.from_address(mode).value


@driver(P, c_int, needs_context=False)
def cuDevicePrimaryCtxRetain(context, device):
    put(context, 1)


@driver(P, needs_context=False)
def cuCtxGetCurrent(context):
    put(context, getattr(this_thread, "context", None))


@driver(P, needs_context=False)
def cuCtxSetCurrent(context):
    this_thread.context = context


@driver()
def cuCtxSynchronize():
    assert not capturing, "waiting for a context invalidates its captures"
    run_until(lambda: not any(queues.values()))


@driver(P)
def cuModuleUnload(module):
    assert not capturing
    destroy(module)


@driver(P, P)
def cuModuleLoadData(module, image):
    header = ctypes.string_at(image, 64)
    (cubin,) = [known for known in sources if known.startswith(header) and known == ctypes.string_at(image, len(known))]
    source, arch = sources[cubin]
    assert arch == "sm_80", "the cubin is for another device"
    headers = re.findall(r"__global__ void (?:__launch_bounds__\((\d+)[\d, ]*\) )?(\w+)\(([^)]*)\)", source)
    kernels = {name: (parameters, int(bound or 1024)) for bound, name, parameters in headers}
    create(module, (simulator.Module(source, kernels), kernels))


@driver(P, P, c_char_p)
def cuModuleGetFunction(function, module, name):
    parameters, most_threads = objects[module][1][name.decode()]
    structs = [re.search(r"(Pointers|Numbers)<(\d+)>", parameter) for parameter in parameters.split(",")]
    sizes = [int(found[2]) * (8 if found[1] == "Pointers" else 1) if found else 8 for found in structs]
    create(function, (module, name.decode(), sizes, most_threads))


@driver(P, *[c_uint] * 7, P, P, P)
def cuLaunchKernel(function, gx, gy, gz, bx, by, bz, shared, stream, arguments, extra):
    assert not shared and not extra
    submit(stream, kernel_work(function, (gx, gy, gz), (bx, by, bz), arguments))


def on_device(address, size):
    return any(start <= address <= start + length - size for start, (length, _) in allocations.items())


@driver(P, P, c_size_t, P)
def cuMemcpyDtoDAsync(target, source, size, stream):
    assert on_device(target, size) and on_device(source, size) and abs(target - source) >= size
    submit(stream, lambda: ctypes.memmove(target, source, size))


@driver(P, c_uint)
def cuStreamCreate(stream, flags):
    create(stream, None)


@driver(P, c_uint)
def cuEventCreate(event, flags):
    create(event, None)
    if flags & 2:
        untimed_events.add(P.from_address(event).value)


@driver(P, P)
def cuEventRecord(event, stream):
    record(event, stream)


@driver(P, P, c_uint)
def cuStreamWaitEvent(stream, event, flags):
    assert stream not in capturing, "streams that join a capture are not modelled"
    submit(stream, lambda: None, objects[event])


@driver(P)
def cuEventSynchronize(event):
    run_until(objects[event].is_set)


@driver(P, P, P)
def cuEventElapsedTime(milliseconds, start, end):
    if untimed_events & {start, end}:
        return INVALID_HANDLE
    assert objects[start].is_set() and objects[end].is_set()
    put(milliseconds, 1 / end, c_float)  # Later is faster, so that a search does not just keep its first choice.


@driver(P, P)
def cuStreamIsCapturing(stream, status):
    put(status, stream in capturing, c_int)


@driver(P, c_int)
def cuStreamBeginCapture(stream, mode):
    if not stream:
        return CAPTURE_UNSUPPORTED
    if stream in capturing:
        return ILLEGAL_STATE
    capturing[stream] = []


@driver(P, P)
def cuStreamEndCapture(stream, graph):
    if stream not in capturing:
        return ILLEGAL_STATE
    create(graph, capturing.pop(stream))


@driver(P, c_uint)
def cuGraphCreate(graph, flags):
    create(graph, [])


@driver(P, P, P, c_size_t, P)
def cuGraphAddKernelNode(node, graph, dependencies, count, params):
    add_node(node, graph, dependencies, count, node_work(params))


@driver(P, P, P, c_size_t, P)
def cuGraphAddChildGraphNode(node, graph, dependencies, count, child):
    add_node(node, graph, dependencies, count, functools.partial(run_graph, list(objects[child])))


@driver(P, P, P)
def cuGraphGetNodes(graph, nodes, count):
    for number, (work, _) in enumerate(objects[graph] if nodes else ()):
        create(nodes + 8 * number, cluster_of(work))
    put(count, len(objects[graph]), c_size_t)


@driver(P, P)
def cuGraphNodeGetType(node, kind):
    put(kind, 1 if objects[node] is None else 0, c_int)  # a copy, or else a kernel


@driver(P, c_int, P)
def cuGraphKernelNodeGetAttribute(node, attribute, value):
    assert attribute == 4 and objects[node] is not None  # the cluster's shape
    (c_uint * 3).from_address(value)[:] = objects[node], 1, 1


@driver(P, P, c_longlong)
def cuGraphInstantiateWithFlags(executable, graph, flags):
    create(executable, list(objects[graph]))


@driver(P, P, P)
def cuGraphExecKernelNodeSetParams(executable, node, params):
    set_work(executable, node, node_work(params))


@driver(P, P, P)
def cuGraphExecChildGraphNodeSetParams(executable, node, child):
    (old,) = objects[executable][objects[node]][0].args
    shapes = [[cluster_of(work) for work, _ in nodes] for nodes in (old, objects[child])]
    assert shapes[0] == shapes[1], "a driver may keep a kernel's old cluster shape"
    set_work(executable, node, functools.partial(run_graph, list(objects[child])))


@driver(P, P)
def cuGraphLaunch(executable, stream):
    if stream in capturing:
        return CAPTURE_UNSUPPORTED
    submit(stream, functools.partial(run_graph, list(objects[executable])))


def destroy(handle):
    del objects[handle]


for name in ("cuStreamDestroy", "cuEventDestroy", "cuGraphDestroy", "cuGraphExecDestroy"):
    driver_functions[name] = CFUNCTYPE(c_int, P)(guarded(destroy, needs_context=False))


# What CuPy asks of the CUDA runtime.


@runtime(c_int)
def getDevice():
    return 0


@runtime(c_int)
def getDeviceCount():
    return 1


@runtime(py_object, c_int)
def setDevice(number):
    assert number == 0


@runtime(P, c_size_t)
def malloc(size):
    memory = np.full(size + 512, 0xFF, np.uint8)
    start = memory.ctypes.data + -memory.ctypes.data % 256
    allocations[start] = (size, memory)
    return start


@runtime(py_object, P)
def free(address):
    run_until(lambda: not any(queues.values()))
    del allocations[address]


@runtime(P, c_size_t, c_uint)
def hostAlloc(size, flags):
    memory = objects[next(handles)] = np.empty(size, np.uint8)
    return memory.ctypes.data


@runtime(py_object, P, P, c_size_t, c_int, P)
def memcpyAsync(target, source, size, kind, stream):
    counts["uploads" if not on_device(source, 1) else "copies" if on_device(target, 1) else "downloads"] += 1
    if not on_device(source, 1):
        source = ctypes.string_at(source, size)
    submit(stream, lambda: ctypes.memmove(target, source, size))


@runtime(c_int, P)
def pointerGetMemoryType(address):
    return 0  # unregistered host memory


@runtime(P, c_uint, c_int)
def streamCreateWithPriority(flags, priority):
    return next(handles)


@runtime(py_object, P)
def streamDestroy(stream):
    finish(stream)


@runtime(py_object, P)
def streamSynchronize(stream):
    assert stream not in capturing
    counts["waits"] += 1
    finish(stream)


@runtime(c_int, P)
def streamIsCapturing(stream):
    return int(stream in capturing)


@runtime(P, c_uint)
def eventCreateWithFlags(flags):
    return next(handles)


@runtime(py_object, P, P)
def eventRecord(event, stream):
    record(event, stream)


@runtime(py_object, P)
def eventSynchronize(event):
    """Only `dlpack.py` waits in this way, on a thread of its own. That must not make the queued work run sooner."""
    assert this_thread.capture_mode == 2, "the wait would break another thread's capture"
    marker = objects[event]
    lock.release()
    try:
        marker.wait()
    finally:
        lock.acquire()


@runtime(py_object, P)
def eventQuery(event):
    return 0 if objects[event].is_set() else 600


@runtime(py_object, P)
def eventDestroy(event):
    objects.pop(event, None)


# cuBLAS, as its manual defines it: matrices are stored by columns.

blas = functools.partial(driver, table=cublas_functions)
DATA_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
MATRIX = (P, c_int, c_int, c_longlong)


@blas(P)
def cublasCreate_v2(handle):
    assert not capturing
    create(handle, types.SimpleNamespace(stream=None, workspace=None, mode=0))


@blas(P, c_int)
def cublasSetMathMode(handle, mode):
    objects[handle].mode = mode


@blas(P, P)
def cublasSetStream_v2(handle, stream):
    objects[handle].stream, objects[handle].workspace = stream, None


@blas(P, P, c_size_t)
def cublasSetWorkspace_v2(handle, address, size):
    assert address % 256 == 0 and on_device(address, size)
    assert size >= 16 << 10, "cuBLAS guarantees nothing with a smaller workspace"
    objects[handle].workspace = address


@blas(P, *[c_int] * 5, P, *MATRIX * 2, P, *MATRIX, *[c_int] * 3)
def cublasGemmStridedBatchedEx(handle, turn_a, turn_b, m, n, k, alpha, *rest):
    a, b, beta, c, (count, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
    wide, scalar = {68: (np.float32, c_float), 70: (np.float64, ctypes.c_double)}[compute]
    keeps = scalar.from_address(beta).value
    assert scalar.from_address(alpha).value == 1 and keeps in (0, 1)
    assert min(m, n, k, count) > 0 and (count == 1 or c[3] >= m * n), "results must not overlap"
    assert objects[handle].workspace and objects[handle].mode == 16

    def matrices(address, kind, leading, stride, rows, columns, turned=False):
        if turned:
            return matrices(address, kind, leading, stride, columns, rows).swapaxes(1, 2)
        assert leading >= rows
        dtype = np.dtype(DATA_TYPES[kind])
        (memory,) = [memory for start, (size, memory) in allocations.items() if start <= address < start + size]
        strides = [step * dtype.itemsize for step in (stride, 1, leading)]
        return np.ndarray((count, rows, columns), dtype, memory, address - memory.ctypes.data, strides)

    x, y, z = matrices(*a, m, k, turn_a), matrices(*b, k, n, turn_b), matrices(*c, m, n)

    def work():
        np.copyto(z, x.astype(wide) @ y.astype(wide) + (z if keeps else 0), casting="unsafe")

    work.cluster = 1 if (a[0] | b[0] | c[0]) % 128 else 2  # cuBLAS chooses its kernels by alignment too.
    submit(objects[handle].stream, work)


@CFUNCTYPE(P, c_char_p)
def resolve(symbol):
    return ctypes.cast(driver_functions.get(symbol.decode()), P).value


def install():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run(["g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", path], check=True)
        P.in_dll(ctypes.CDLL(str(path)), "double_resolve").value = ctypes.cast(resolve, P).value

    from cupy_backends.cuda.api import runtime

    replace_pointer = PYFUNCTYPE(c_int, py_object, P)(("PyCapsule_SetPointer", ctypes.pythonapi))
    for name, function in runtime_functions.items():
        replace_pointer(runtime.__pyx_capi__[name], ctypes.cast(function, P))
    # Some of CuPy calls these through Python.
    runtime.getDevice, runtime.getDeviceCount, runtime.setDevice = lambda: 0, lambda: 1, lambda number: None

    # The executor's own declarations of cuBLAS's arguments apply, as they would to the real library.
    library = {name: CFUNCTYPE(c_int)(ctypes.cast(f, P).value) for name, f in cublas_functions.items()}
    cublas.load = lambda: types.SimpleNamespace(**library)

    def remembering_source(identity, source, arch, *rest, compile_cubin=binaries._cubin):
        cubin, fresh = compile_cubin(identity, source, arch, *rest)
        sources[cubin] = source, arch
        return cubin, fresh

    binaries._cubin = remembering_source


install()

if __name__ == "__main__":  # Runs a script on the double.
    del sys.argv[0]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        assert not failures, "\n".join(failures)
