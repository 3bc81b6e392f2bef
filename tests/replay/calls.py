"""A recorded call: how it is stored, where the recordings are kept, and which of them are replayed."""

import collections
import fcntl
import itertools
import os
import pickle
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs
import scipy

FORMAT = 1  # raise it when the recorder changes
SUITES = [
    *(f"numpy.{name}" for name in ("_core", "lib", "linalg", "fft", "polynomial")),
    *(f"scipy.{name}" for name in ("fft", "fftpack", "integrate", "interpolate", "linalg", "ndimage", "optimize")),
    *(f"scipy.{name}" for name in ("signal", "sparse", "spatial", "special", "stats")),
]


class Call(NamedTuple):
    """With a ``method``, the callee is its object, or the Call that made that object."""

    callee: object
    method: str | None
    args: tuple
    kwargs: dict


class Record(NamedTuple):
    name: str  # as in numpy.linalg.det, numpy.add.reduce or scipy.stats.norm.pdf
    signature: str  # the kinds of its arguments, and of its error
    place: str  # the test's file and line
    pickled: bytes

    def load(self) -> Call:
        """A fresh copy, since a call may write to its arguments."""
        return pickle.loads(self.pickled)


def recorded(suite: str) -> list[Record]:
    """The calls that a package's own tests make. They are run once for each version of the libraries."""
    versions = f"{FORMAT}-{sys.implementation.cache_tag}-numpy{np.__version__}-scipy{scipy.__version__}"
    path = Path(platformdirs.user_cache_dir("flatgrad-replay"), versions, f"{suite}.pickle")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _record(suite, path)
    return pickle.loads(path.read_bytes())


def _record(suite: str, path: Path) -> None:
    search = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    options = f"-q -p replay.recorder -p no:cacheprovider --assert=plain --tb=no --pyargs {suite}"
    with tempfile.TemporaryDirectory() as folder, path.with_suffix(".log").open("w") as log:
        subprocess.run(
            [sys.executable, "-m", "pytest", *options.split(), "--continue-on-collection-errors", f"--record={path}"],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": search, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"},
            stdout=log,
            stderr=log,
        )
    if not path.exists():
        raise RuntimeError(f"the tests of {suite} could not be recorded; see {log.name}")


def varied(records: list[Record], most: int, seed: int = 0) -> list[Record]:
    """At most so many calls of each function. Each line of a test gets a turn before any gets a second."""
    functions = collections.defaultdict(lambda: collections.defaultdict(list))
    for record in records:
        functions[record.name][record.place].append(record)
    chosen = []
    for name, places in sorted(functions.items()):
        rng = random.Random(f"{seed} {name}")
        lines = [rng.sample(calls, len(calls)) for calls in rng.sample(list(places.values()), len(places))]
        turns = [record for turn in itertools.zip_longest(*lines) for record in turn if record]
        counts = collections.defaultdict(itertools.count)
        chosen += sorted(turns, key=lambda record: next(counts[record.signature]))[:most]
    return chosen
