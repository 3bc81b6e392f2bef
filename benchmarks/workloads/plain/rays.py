"""A ray tracer with a loop over 128 × 128 pixels: 12 spheres, shadows and one reflection."""

import math

import numpy as np

LIGHT = np.array([1.0, 2.0, -2.0]) / 3


def data(size=128):
    rng = np.random.default_rng(0)
    centres = rng.uniform(-1.6, 1.6, size=(12, 3)) + np.array([0, 0, 5])
    return (centres, rng.uniform(0.4, 0.8, 12), rng.random((12, 3))), rng.random((size, size, 3))


def nearest(origin, direction, centres, radii):
    best, which = 1e9, -1
    for s in range(len(radii)):
        oc = origin - centres[s]
        b = oc @ direction
        disc = b * b - oc @ oc + radii[s] ** 2
        if disc > 0:
            t = -b - math.sqrt(disc)
            if 1e-6 < t < best:
                best, which = t, s
    return best, which


def program(scene, target):
    (centres, radii, colours), size = scene, len(target)
    image = np.zeros((size, size, 3))
    for i in range(size):
        for j in range(size):
            origin, direction = np.zeros(3), np.array([(j + 0.5) / size - 0.5, (i + 0.5) / size - 0.5, 1.0])
            direction = direction / np.linalg.norm(direction)
            strength = 1.0
            for _ in range(2):
                t, s = nearest(origin, direction, centres, radii)
                if s < 0:
                    break
                origin = origin + t * direction
                normal = (origin - centres[s]) / radii[s]
                shade = 0.1
                if nearest(origin, LIGHT, centres, radii)[1] < 0:
                    shade += max(normal @ LIGHT, 0.0)
                image[i, j] += strength * shade * colours[s]
                direction = direction - 2 * (direction @ normal) * normal
                strength *= 0.5
    return np.sum((image - target) ** 2)


def _directions(size):
    i, j = (np.indices((size, size)).reshape(2, -1) + 0.5) / size - 0.5
    d = np.stack([j, i, np.ones_like(i)])
    return d / np.linalg.norm(d, axis=0)


def for_jax(jax, jnp):
    def dot(a, b):
        return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]

    def distance(origin, direction, centre, radius):
        oc = origin - centre
        b = dot(oc, direction)
        disc = b * b - dot(oc, oc) + radius**2
        t = -b - jnp.sqrt(jnp.where(disc > 0, disc, 1))
        return jnp.where((disc > 0) & (t > 1e-6), t, 1e9)

    def f(scene, target):
        centres, radii, colours = scene
        direction, light = jnp.asarray(_directions(len(target))), LIGHT[:, None]
        origin, image, alive = jnp.zeros_like(direction), 0.0, True

        def every(o, d):
            return jax.lax.stop_gradient(distance(o[:, None], d[:, None], centres.T[..., None], radii[:, None]))

        for bounce in range(2):
            ts = every(origin, direction)
            s, alive = ts.argmin(0), alive & (ts.min(0) < 1e9)
            centre, radius = centres[s].T, radii[s]
            origin = origin + jnp.where(alive, distance(origin, direction, centre, radius), 0) * direction
            normal = (origin - centre) / radius
            shade = 0.1 + jnp.where(every(origin, light).min(0) < 1e9, 0, jnp.maximum(dot(normal, light), 0))
            image = image + jnp.where(alive, 0.5**bounce * shade, 0) * colours[s].T
            direction = direction - 2 * dot(direction, normal) * normal
        return jnp.sum((image - target.reshape(-1, 3).T) ** 2)

    return f


def for_drjit(dr, scene, target):
    from drjit.llvm.ad import Array3f64 as Vector
    from drjit.llvm.ad import Bool, UInt32
    from drjit.llvm.ad import Float64 as Real

    start, light, target = (
        Vector(_directions(len(target))),
        Vector(*LIGHT.tolist()),
        Vector(np.ascontiguousarray(target.reshape(-1, 3).T)),
    )

    def distance(origin, direction, centre, radius):
        oc = origin - centre
        b = dr.dot(oc, direction)
        disc = b * b - dr.dot(oc, oc) + radius * radius
        t = -b - dr.sqrt(dr.select(disc > 0, disc, 1))
        return dr.select((disc > 0) & (t > 1e-6), t, 1e9)

    def nearest(origin, direction, centres, radii):
        with dr.suspend_grad():
            best, which = Real(1e9), UInt32(0)
            for s in range(len(scene[1])):
                t = distance(
                    origin, direction, dr.gather(Vector, centres, UInt32(s)), dr.gather(Real, radii, UInt32(s))
                )
                best, which = dr.select(t < best, t, best), dr.select(t < best, s, which)
        return best < 1e9, which

    def run(centres, radii, colours, direction, target):
        dr.enable_grad(centres, radii, colours)
        origin, image, alive = Vector(0), Vector(0), Bool(True)
        for bounce in range(2):
            hit, s = nearest(origin, direction, centres, radii)
            alive = alive & hit
            centre, radius = dr.gather(Vector, centres, s), dr.gather(Real, radii, s)
            origin = origin + dr.select(alive, distance(origin, direction, centre, radius), 0) * direction
            normal = (origin - centre) / radius
            facing = dr.dot(normal, light)  # dr.maximum needs a newer LLVM than Debian's 15
            shade = 0.1 + dr.select(nearest(origin, light, centres, radii)[0] | (facing < 0), 0, facing)
            image = image + dr.select(alive, 0.5**bounce * shade, 0) * dr.gather(Vector, colours, s)
            direction = direction - 2 * dr.dot(direction, normal) * normal
        error = dr.squared_norm(image - target)
        dr.backward(error)
        return dr.sum(dr.detach(error)), dr.grad(centres), dr.grad(radii), dr.grad(colours)

    run = dr.freeze(run)

    def call():
        results = run(*(Real(a.ravel()) for a in scene), start, target)
        return [a.numpy().reshape(shape) for a, shape in zip(results, [(), (-1, 3), -1, (-1, 3)], strict=True)]

    return call
