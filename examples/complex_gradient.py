"""The gradient of a real loss of complex numbers is dL/dRe + i dL/dIm, so descent needs no conjugate."""

import argparse

import numpy as np

import flatgrad as fg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gpu", action="store_true", help="keep the arrays on the GPU")
place = fg.to_gpu if parser.parse_args().gpu else fg.to_cpu

z = place(np.array([1 + 2j, -0.5j, 3], np.complex64))
for loss in (lambda z: np.sum(np.abs(z) ** 2), lambda z: np.sum(np.real(z * np.conj(z)))):
    for gradient in (fg.grad(loss)(z), fg.jit(fg.grad(loss))(z)):
        assert (type(gradient), gradient.dtype) == (type(z), np.complex64)
        np.testing.assert_allclose(*fg.to_cpu((gradient, 2 * z)), rtol=1e-6)
print("the gradient of sum(abs(z)**2) at", z, "is", gradient)

# Phase retrieval: recover a signal from the moduli of random measurements of it.
rng = np.random.default_rng(0)
signal, start = rng.normal(size=(2, 16)) + 1j * rng.normal(size=(2, 16))
sensors = (rng.normal(size=(160, 16)) + 1j * rng.normal(size=(160, 16))) / np.sqrt(2)
start, sensors, moduli = place((start, sensors, np.abs(sensors @ signal)))


def misfit(z):
    return np.mean((np.abs(sensors @ z) - moduli) ** 2)


@fg.jit
def descend(z, steps):
    return fg.fori_loop(0, steps, lambda _, z: z - 0.4 * fg.grad(misfit)(z), z)


found = descend(start, 500)
before, after, found = fg.to_cpu((misfit(start), misfit(found), found))
found *= np.exp(1j * np.angle(np.vdot(found, signal)))  # moduli cannot tell the overall phase
print(f"misfit {before:.2f} -> {after:.1e}; largest error {np.abs(found - signal).max():.1e}")
np.testing.assert_allclose(found, signal, atol=1e-6)
