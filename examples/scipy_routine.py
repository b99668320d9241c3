"""Makes SciPy's Faddeeva function an operation, and fits a spectral line's Voigt profile with exact derivatives."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special

import cinn


def faddeeva_jvp(primals: Any, tangents: Any) -> Any:
    (z,), (dz,) = primals, tangents
    w = faddeeva(z)
    return w, (2j / np.sqrt(np.pi) - 2 * z * w) * dz


faddeeva = cinn.custom_op("faddeeva", lambda z: z, jvp=faddeeva_jvp, vmap="broadcast_all")
cinn.register_kernel(faddeeva, ["cpu", "cuda-sim"], [np.complex64, np.complex128], scipy.special.wofz)


def voigt(line: Any, x: Any) -> Any:
    centre, sigma, gamma = line
    return faddeeva((x - centre + 1j * gamma) / (sigma * np.sqrt(2))).real / (sigma * np.sqrt(2 * np.pi))


def misfit(line: Any, x: Any, measured: Any) -> Any:
    return np.sum((voigt(line, x) - measured) ** 2)


def main() -> int:
    truth, x = np.array([0.3, 0.8, 0.5]), np.linspace(-6, 6, 2000)
    measured = scipy.special.voigt_profile(x - truth[0], *truth[1:]) + np.random.default_rng(0).normal(0, 1e-3, x.size)
    slope, curvature = cinn.jit(cinn.value_and_grad(misfit)), cinn.jit(cinn.hessian(misfit))
    fit = scipy.optimize.minimize(slope, [0, 1, 1], (x, measured), "trust-exact", jac=True, hess=curvature)
    for name, found, wanted in zip(("centre", "sigma", "gamma"), fit.x, truth):
        print(f"{name:7}{found:.4f}  (true: {wanted})")
    print(f"{fit.nit} Newton steps")
    return 0 if np.allclose(fit.x, truth, atol=0.01) else 1


if __name__ == "__main__":
    sys.exit(main())
