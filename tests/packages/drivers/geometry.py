"""Shapes, poses and navigation."""

import numpy as np

from .case import driver


@driver("transforms3d")
def pose_error():
    """Pose error through Euler angles, affines and quaternions."""
    import transforms3d as t3

    def f(x):
        pose = t3.affines.compose(x[3:], t3.euler.euler2mat(*x[:3]), np.ones(3))
        pose = pose @ t3.affines.compose([0.1, 0, 0.3], t3.axangles.axangle2mat([0, 1, 1], 0.4), np.ones(3))
        shift, rotation, _, _ = t3.affines.decompose(pose)
        _, angle = t3.quaternions.quat2axangle(t3.quaternions.mat2quat(rotation))
        return angle**2 + shift @ shift

    return f, np.array([0.1, 0.2, 0.3, 0.5, -0.2, 0.4])


@driver("pytransform3d")
def camera_calibration():
    """Camera calibration error through a TransformManager."""
    from pytransform3d import rotations as pr
    from pytransform3d import transformations as pt
    from pytransform3d.transform_manager import TransformManager

    points = np.c_[np.random.default_rng(0).normal(size=(20, 3)), np.ones(20)]

    def f(x):
        frames = TransformManager()
        frames.add_transform("hand", "robot", pt.transform_from_pq([0.4, -0.3, 0.5, 1, 0, 0, 0]))
        frames.add_transform("camera", "robot", pt.transform_from(pr.matrix_from_compact_axis_angle(x[:3]), x[3:]))
        return np.sum((pt.transform(frames.get_transform("hand", "camera"), points) - points) ** 2)

    return f, np.array([0.1, 0.2, 0.3, 0.5, -0.2, 0.4])


@driver("geomdl")
def curve_length():
    """Length of a NURBS curve against a control point and its weight."""
    from geomdl import NURBS, operations, utilities

    def f(x):
        curve = NURBS.Curve()
        curve.degree = 3
        curve.ctrlpts = [[0, 0], [1, 2], [x[0], x[1]], [4, 1], [5, 3]]
        curve.weights = [1, 1, x[2], 1, 1]
        curve.knotvector = utilities.generate_knot_vector(3, 5)
        curve.sample_size = 30
        return operations.length_curve(curve)

    return f, np.array([2.5, -1.0, 1.5])


@driver("geomdl/knot")
def inner_knot():
    """A point of a B-spline against its inner knot."""
    from geomdl import BSpline

    def f(x):
        curve = BSpline.Curve()
        curve.degree, curve.ctrlpts = 2, [[0, 0], [1, 2], [2, -1], [4, 1]]
        curve.knotvector = [0, 0, 0, x[0], 1, 1, 1]
        return curve.evaluate_single(0.3)[1]

    return f, np.array([0.5])


@driver("pytransform3d/zero")
def no_rotation():
    """Align two vectors, starting from no rotation."""
    from pytransform3d.rotations import matrix_from_compact_axis_angle

    return lambda x: np.sum((matrix_from_compact_axis_angle(x - 1) @ [1, 2, 3] - [1.2, 1.7, 3.1]) ** 2), np.ones(3)


@driver("ikpy")
def arm_reach():
    """Distance of a robot's hand from a target against its joint angles."""
    from ikpy.chain import Chain
    from ikpy.link import OriginLink, URDFLink

    joints = [
        ("base", [0, 0, 0.3], [0, 0, 1]),
        ("shoulder", [0, 0, 0.2], [0, 1, 0]),
        ("elbow", [0.5, 0, 0], [0, 1, 0]),
        ("wrist", [0.4, 0, 0], [1, 0, 0]),
    ]
    links = [URDFLink(name, offset, [0, 0, 0], rotation=axis) for name, offset, axis in joints]
    arm = Chain([OriginLink(), *links], active_links_mask=[False, True, True, True, True])

    def f(x):
        hand = arm.forward_kinematics([0, *x]) @ [0.1, 0.05, 0, 1]
        return np.sum((hand[:3] - [0.5, 0.4, 0.6]) ** 2)

    return f, np.array([0.3, -0.5, 0.8, 0.2])


@driver("ahrs")
def attitude_filter():
    """Tune the gains of Mahony's attitude filter on a sensor at rest."""
    from ahrs.filters import Mahony

    rng = np.random.default_rng(0)
    gyroscope, accelerometer = rng.normal(0.02, 0.01, (100, 3)), rng.normal([0, 0, 9.81], 0.2, (100, 3))

    def f(x):
        attitudes = Mahony(gyr=gyroscope, acc=accelerometer, frequency=50.0, k_P=x[0], k_I=x[1]).Q
        return np.sum(attitudes[:, 1:3] ** 2)

    return f, np.array([1.0, 0.3])


@driver("trimesh")
def egg_shape():
    """Surface and inertia of a deformed sphere, for its volume."""
    import trimesh

    ball = trimesh.creation.icosphere(subdivisions=2)

    def f(x):
        vertices = ball.vertices * [x[0], x[1], 1] * (1 + x[2] * ball.vertices[:, 2:])
        egg = trimesh.Trimesh(vertices, ball.faces, process=False)
        return egg.area / egg.volume ** (2 / 3) + egg.moment_inertia[2, 2]

    return f, np.array([0.8, 0.7, 0.15])
