"""Makes a hand-written CUDA kernel an operation: the discounted sums of rewards, by a scan within each warp.

It runs on the GPU if there is one, and otherwise in the simulator, which checks every access to memory.
"""

from __future__ import annotations

import sys
from math import prod
from typing import Any

import numpy as np

import cinn

SOURCE = """
// y[i] = x[i] + decay * y[i - 1] along each row. A block is one warp, and takes its row 32 elements at a time.
__global__ void discount(const scalar_t* x, scalar_t* y, long long length, scalar_t decay) {
  const int lane = threadIdx.x;
  const long long row = blockIdx.x * length;
  scalar_t carry = 0;
  for (long long at = lane; at - lane < length; at += 32) {
    scalar_t sum = at < length ? x[row + at] : 0, weight = decay;
    if (lane == 0) sum += decay * carry;
    for (int reach = 1; reach < 32; reach *= 2, weight *= weight) {
      const scalar_t earlier = __shfl_sync(0xffffffff, sum, lane < reach ? lane : lane - reach);
      if (lane >= reach) sum += weight * earlier;
    }
    if (at < length) y[row + at] = sum;
    carry = __shfl_sync(0xffffffff, sum, 31);
  }
}
"""


# The operation is linear, so it is its own derivative, and its transpose runs along the rows the other way.
def discount_jvp(primals: Any, tangents: Any, decay: float) -> Any:
    return discount(*primals, decay=decay), discount(*tangents, decay=decay)


def discount_transpose(cotangent: Any, x: Any, decay: float) -> Any:
    return (discount(cotangent[..., ::-1], decay=decay)[..., ::-1],)


def launch(x: Any, decay: float) -> tuple[Any, ...]:
    return prod(x.shape[:-1]), 32, x.shape[-1], decay


discount = cinn.custom_op(
    "discount", lambda x, decay: x, jvp=discount_jvp, transpose=discount_transpose, vmap="broadcast_all"
)
cinn.register_kernel(discount, "cuda", [np.float32, np.float64], SOURCE, launch=launch)


def score(rewards: Any) -> Any:
    return np.tanh(discount(rewards * 0.5, decay=0.9)).sum()


def score_by_matrix(rewards: Any) -> Any:
    steps = np.arange(len(rewards))
    return np.tanh(np.tril(0.9 ** (steps[:, None] - steps)) @ (rewards * 0.5)).sum()


def main() -> int:
    try:
        cinn.device_put(np.zeros(1), "cuda")
        target = "cuda"
    except cinn.errors.TargetError:
        target = "cuda-sim"
    rewards = np.random.default_rng(0).normal(size=(8, 100))
    ours = cinn.jit(cinn.vmap(cinn.value_and_grad(score)), target=target)(rewards)
    wanted = cinn.jit(cinn.vmap(cinn.value_and_grad(score_by_matrix)), target="cpu")(rewards)
    errors = [np.abs(got - want).max() for got, want in zip(ours, wanted)]
    print(f"On {target}, the values are within {errors[0]:.1e} of a matrix product's, the gradients {errors[1]:.1e}.")
    return 0 if max(errors) < 1e-10 else 1


if __name__ == "__main__":
    sys.exit(main())
