"""Each check of the simulator fires on a planted bug, and stays quiet on the kernel without it."""

import numpy as np
import pytest

from cinn.lowering.cuda.simulator import simulator
from cinn.lowering.cuda.simulator.simulator import GlobalArray, KernelFault
from cinn.prim.base.errors import CompileError, TargetError

TILE = "__shared__ float tile[64];"
SOUND = {
    "copy": "y[i] = x[i];",
    "vector_copy": "if (i < 32) ((float4*)y)[i] = ((const float4*)x)[i];",
    "strided": "y[i] = x[i % 16 * 8];",
    "reverse": f"{TILE} tile[t] = x[i]; __syncthreads(); y[i] = tile[63 - t];",
    "warp_sum": "float v = x[i]; for (int m = 1; m < 32; m *= 2) v += __shfl_xor_sync(~0u, v, m); y[i] = v;",
    "atomic_sum": "atomicAdd(y, x[i]);",
    "subnormal_sums": (
        f"{TILE} tile[t] = 0; atomicAdd(tile + t, 0x1p-140f); y[i] = tile[t]; if (i % 2) atomicAdd(y + i, 0x1p-140f);"
    ),
    "hand_over": "y[i] = x[i]; __syncthreads(); float v = y[i ^ 1]; __syncthreads(); y[i] = v;",
}
FAULTY = {
    "read_overrun": ("y[i] = x[i + 1];", "thread 63 of block 1 reads 4 bytes at byte 512 of array 0.*out of bounds"),
    "write_underrun": ("y[i - 1] = x[i];", "writes 4 bytes at byte -4 of array 1.*out of bounds"),
    "wild_pointer": ("*(float*)8 = 1;", "out of bounds"),
    "shared_overrun": (f"{TILE} __shared__ float next[64]; next[t] = 0; tile[t + 1] = 1;", "shared.*out of bounds"),
    "misaligned": ("if (i == 0) *(float4*)y = *(const float4*)(x + 1);", "reads 16 bytes.*misaligned"),
    "writes_input": ("((float*)x)[i] = 0;", "read-only"),
    "no_barrier_before_read": (f"{TILE} tile[t] = x[i]; y[i] = tile[63 - t];", "barrier missing"),
    "no_barrier_after_write": (f"{TILE} tile[t] = x[i]; y[i] = tile[0];", "race in shared memory"),
    "no_barrier_before_reuse": (
        f"{TILE} tile[t] = x[i]; __syncthreads(); y[i] = tile[t ? t : 63]; if (t == 63) tile[t] = 0;",
        "race in shared memory",
    ),
    "stale_shared": (f"{TILE} if (i < 64) tile[t] = 1; __syncthreads(); y[i] = tile[t];", "no thread has written"),
    "threads_write_one_element": ("y[i / 2] = x[i];", "race in global memory"),
    "blocks_write_one_element": ("y[t] = x[i];", "block 1.*race in global memory"),
    "reads_another_blocks_result": ("y[i] = x[i]; __syncthreads(); if (i == 64) y[i] = y[0];", "race in global"),
    "overwrites_what_a_block_read": ("if (i == 0) y[0] = y[64]; if (i == 64) y[64] = y[64] + 1;", "race in global"),
    "atomic_beside_plain_store": ("if (i == 0) y[0] = 0; else atomicAdd(y, x[i]);", "race in global memory"),
    "skipped_barrier": ("if (t < 32) __syncthreads();", "never reaches a barrier"),
    "different_barriers": ("if (t < 32) __syncthreads(); else __syncthreads();", "never reaches a barrier"),
    "skipped_shuffle": ("if (t % 2) y[i] = __shfl_xor_sync(~0u, x[i], 2);", "shuffle"),
}


@pytest.fixture(scope="module")
def run():
    bodies = SOUND | {name: body for name, (body, _) in FAULTY.items()}
    source = "\n".join(
        f'extern "C" __global__ void {name}(const float* x, float* y) {{'
        f"const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t; {body} }}"
        for name, body in bodies.items()
    )
    module = simulator.Module(source, bodies)

    def run(name):
        memory = np.zeros(1024, np.float32)
        x, y = memory[:128], memory[512:640]
        x[:] = np.arange(128)
        pointers = np.array([x.ctypes.data, y.ctypes.data], np.uint64)
        arguments = pointers.ctypes.data + np.array([0, 8], np.uint64)
        spans = [GlobalArray(x.ctypes.data, x.nbytes, 4, False), GlobalArray(y.ctypes.data, y.nbytes, 4, True)]
        try:
            module.launch(name, 2, 64, arguments.ctypes.data, spans)
        finally:
            assert not memory[128:512].any() and not memory[640:].any()
        return y

    return run


@pytest.mark.parametrize("name", FAULTY)
def test_a_planted_bug_is_caught_and_the_next_launch_works(run, name):
    with pytest.raises(KernelFault, match=f"kernel {name}, .*{FAULTY[name][1]}"):
        run(name)
    np.testing.assert_array_equal(run("reverse"), np.arange(128).reshape(2, 64)[:, ::-1].ravel())


def test_shuffles_atomics_and_barriers_order_accesses(run):
    x = np.arange(128)
    np.testing.assert_array_equal(run("warp_sum"), x.reshape(4, 32).sum(1).repeat(32))
    np.testing.assert_array_equal(run("hand_over"), x ^ 1)
    assert run("atomic_sum")[0] == x.sum()


def test_a_float_atomic_flushes_subnormals_in_global_memory_only(run):
    assert run("subnormal_sums").tolist() == [2.0**-140, 0] * 64


def test_bytes_and_sectors_are_counted_exactly(run):
    with simulator.counting() as counts:
        for name in ("copy", "vector_copy", "strided"):
            run(name)
    assert counts[0] == counts[1] == (512, 512, 512, 512, 16, 16)
    assert counts[2] == (512, 512, 64, 512, 4 * 16, 16)


def test_bad_source_raises_with_the_compilers_message():
    with pytest.raises(CompileError, match="undeclared_name"):
        simulator.Module('extern "C" __global__ void k() { undeclared_name(); }', ["k"])


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(TargetError, match=r"g\+\+"):
        simulator.Module("// never compiled, so in no cache", [])
