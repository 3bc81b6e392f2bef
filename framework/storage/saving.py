"""Trees in safetensors files."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core import tree as trees
from flatgrad.ad.core.tree import Tree
from flatgrad.parameters.packing import named_tree
from flatgrad.storage.conforming import by_paths, conform
from flatgrad.storage.encoding import Decoder, Encoder, SavedFunction, Tensors

FORMAT_VERSION = 1
PathLike = str | os.PathLike[str]
_DTYPES = {"BOOL", "F16", "BF16", "F32", "F64", "C64", *(f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64))}


class Contents(NamedTuple):
    """What a file holds. ``description`` is None for a safetensors file from another program."""

    description: str | None
    tensors: Tensors

    def decode(self) -> Tree:
        if self.description is None:
            return self.tensors
        try:
            return Decoder(self.tensors).decode(json.loads(self.description))
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"its description of the tree is damaged ({error!r})") from None


@contextlib.contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Put the file's name in front of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def destination(path: PathLike) -> Path:
    """Where a file of this name would be written."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected the path of a file, found {type(path).__name__}; the order is save(path, tree)")
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{os.fspath(path)}: the folder {target.parent} does not exist")
    if target.is_dir():
        raise IsADirectoryError(f"{os.fspath(path)} is a folder; give the name of a file")
    return target


def save(path: PathLike, tree: Tree) -> None:
    """Write a tree to a safetensors file, with its order, names, dtypes and ties.

    The file is replaced in one step, so a crash leaves the old one or the new one.

    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/model.safetensors", {"w": np.array([1j]), "depth": 2})
    ...     load(f"{folder}/model.safetensors")
    {'w': array([0.+1.j]), 'depth': 2}
    """
    from safetensors.numpy import save_file

    target, encoder = destination(path), Encoder()
    metadata = {"flatgrad.version": str(FORMAT_VERSION), "flatgrad.tree": json.dumps(encoder.encode(tree))}
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
        partial = Path(folder, "partial")
        partial.touch()
        mode = (target if target.exists() else partial).stat().st_mode  # safetensors would make the file private
        save_file(encoder.tensors, partial, metadata)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        os.replace(partial, target)


def _from_bfloat16(path: PathLike) -> Tensors:
    """NumPy has no bfloat16, whose bits are the upper half of a float32."""
    from safetensors import deserialize

    entries = deserialize(Path(path).read_bytes())  # type: ignore[no-untyped-call]
    return {
        name: np.left_shift(np.frombuffer(raw["data"], "<u2"), 16, dtype=np.uint32)
        .view(np.float32)
        .reshape(raw["shape"])
        for name, raw in entries
        if raw["dtype"] == "BF16"
    }


def read(path: PathLike) -> Contents:
    from safetensors import SafetensorError, safe_open

    open(path, "rb").close()  # Python's errors for a missing or unreadable file name it
    try:
        with safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            version = metadata.get("flatgrad.version", "1")
            if not version.isdigit() or int(version) > FORMAT_VERSION:
                raise ValueError(
                    f"it has format version {version}, but this flatgrad reads up to {FORMAT_VERSION}; upgrade flatgrad"
                )
            dtypes = {name: file.get_slice(name).get_dtype() for name in names}
            for name, dtype in dtypes.items():
                if dtype not in _DTYPES:
                    raise ValueError(f"{name}: NumPy has no dtype for {dtype}")
            widened = _from_bfloat16(path) if "BF16" in dtypes.values() else {}
            tensors = {name: widened[name] if name in widened else file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"it is truncated, damaged or not a safetensors file ({error})") from None
    return Contents(metadata.get("flatgrad.tree"), tensors)


def _require_no_functions(loaded: Any) -> None:
    leaves, structure = trees.flatten(named_tree(loaded))
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, SavedFunction):
            raise ValueError(f"{structure.paths()[position]} was a function, which a file cannot hold; pass like=")


def load(path: PathLike, like: Tree = None) -> Tree:
    """Read what ``save`` wrote, or any safetensors file as a dict of arrays. No code in the file is run.

    With ``like``, the names, shapes and dtypes must match that tree, and the result has its classes, order and
    device. Without it, named tuples, dataclasses and registered types come back as dicts or lists.
    """
    with naming(path):
        contents = read(path)
        loaded = contents.decode()
        if like is not None:
            return conform(by_paths(loaded, like) if contents.description is None else loaded, like)
        _require_no_functions(loaded)
        return loaded
