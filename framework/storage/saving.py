"""Trees in safetensors files."""

import contextlib
import dataclasses
import json
import os
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flatgrad.ad.core import files
from flatgrad.ad.core import tree as trees
from flatgrad.ad.core.patterns import is_pattern_list
from flatgrad.ad.core.types import Tree
from flatgrad.parameters.packing import named_tree
from flatgrad.storage.conforming import by_paths, conform, skipping
from flatgrad.storage.encoding import Decoder, Encoder, SavedFunction, Tensors

FORMAT_VERSION = 2
PathLike = str | os.PathLike[str]
_DTYPES = {"BOOL", "F16", "BF16", "F32", "F64", "C64", *(f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64))}


class SavedFile(NamedTuple):
    """The contents of a file. ``description`` is None for a safetensors file from another program."""

    description: str | None
    tensors: Tensors

    def decode(self) -> Any:
        if self.description is None:
            return self.tensors
        try:
            return Decoder(self.tensors).decode(json.loads(self.description))
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"its description of the tree is damaged ({error!r})") from None


@contextlib.contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Prefix the file's name to any ValueError raised in the block."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def destination(path: PathLike) -> Path:
    """Resolve the path of a file to write, and check that its folder exists."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected the path of a file, found {type(path).__name__}; the order is save(path, tree)")
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{os.fspath(path)}: the folder {target.parent} does not exist")
    if target.is_dir():
        raise IsADirectoryError(f"{os.fspath(path)} is a folder; give the name of a file")
    return target


def _checksums(metadata: Mapping[str, str], tensors: Tensors) -> dict[str, int]:
    """A CRC-32 for each tensor, and one for the version and the description under the reserved ``__metadata__``."""
    described = metadata.get("flatgrad.version", "") + metadata.get("flatgrad.tree", "")
    sums = {"__metadata__": zlib.crc32(described.encode())}
    for name, array in tensors.items():
        kind = f"{array.dtype.name}{list(array.shape)}"
        sums[name] = zlib.crc32(array.reshape(-1).view(np.uint8).data, zlib.crc32(kind.encode()))
    return sums


def _verify(metadata: Mapping[str, str], tensors: Tensors) -> None:
    try:
        expected = dict(json.loads(metadata["flatgrad.checksums"]))
    except (LookupError, TypeError, ValueError):
        raise ValueError("it is damaged: its checksums are missing or unreadable") from None
    found = _checksums(metadata, tensors)
    for name in expected | found:
        if expected.get(name) != found.get(name):
            what = "its description of the tree" if name == "__metadata__" else name
            raise ValueError(f"it is damaged: {what} does not match its checksum")


def _replace(target: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    with files.replacing(target) as (draft,):
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            if code := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
            raise


def save(path: PathLike, tree: Tree) -> None:
    """Write a tree to a safetensors file, with its order, names, dtypes, ties and views.

    The file is replaced atomically, so a crash or a full disk leaves either the old file or the new one. Nothing is
    pickled.

    Args:
        path: The file to write. Its folder must exist.
        tree: A tree of arrays, numbers, strings and None. It may hold ComponentArrays, sparse arrays and optimiser
            states. A function is not stored, so a tree with one must be loaded with ``like``.

    Raises:
        TypeError: If a leaf cannot be saved. The message gives its path.
        OSError: If the file cannot be written.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fg.save(f"{folder}/model.safetensors", {"w": np.array([1j]), "depth": 2})
        ...     fg.load(f"{folder}/model.safetensors")
        {'w': array([0.+1.j]), 'depth': 2}
    """
    target, encoder = destination(path), Encoder()
    metadata = {"flatgrad.version": str(FORMAT_VERSION), "flatgrad.tree": json.dumps(encoder.describe(tree))}
    metadata["flatgrad.checksums"] = json.dumps(_checksums(metadata, encoder.tensors))
    try:
        _replace(target, encoder.tensors, metadata)
    except OSError as error:  # the original error names no file, or the temporary one
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _from_bfloat16(path: PathLike, is_ours: bool) -> Tensors:
    """Read the bfloat16 tensors. Another program's become the upper half of a float32, which needs no ml_dtypes."""
    from safetensors import deserialize

    entries = deserialize(Path(path).read_bytes())  # type: ignore[no-untyped-call]
    bits = {
        name: np.frombuffer(raw["data"], "<u2").reshape(raw["shape"]) for name, raw in entries if raw["dtype"] == "BF16"
    }
    if not is_ours:
        return {name: np.left_shift(x, 16, dtype=np.uint32).view(np.float32) for name, x in bits.items()}
    try:
        from ml_dtypes import bfloat16
    except ImportError:
        raise ValueError(f"{next(iter(bits))}: bfloat16 needs ml_dtypes; pip install 'flatgrad[bfloat16]'") from None
    return {name: x.astype(np.uint16).view(bfloat16) for name, x in bits.items()}


def _shards(path: PathLike) -> dict[str, str] | None:
    """The file that holds each tensor, if this is the JSON index of a checkpoint in several files."""
    with open(path, "rb") as file:  # Python's errors for a missing or unreadable file name it
        start = file.read(8)
        if not start.lstrip().startswith(b"{") or b"\0" in start:  # safetensors starts with a 64-bit length
            return None
        try:
            return {name: os.fspath(shard) for name, shard in json.loads(start + file.read())["weight_map"].items()}
        except (AttributeError, LookupError, TypeError, ValueError):
            return None


def _from_shards(folder: Path, shards: Mapping[str, str]) -> Tensors:
    tensors = {}
    for shard in dict.fromkeys(shards.values()):
        if Path(shard).name != shard or _shards(folder / shard):
            raise ValueError(f"its shard {shard!r} is not a safetensors file in the same folder")
        with naming(shard):
            tensors[shard] = read(folder / shard).tensors
    for name, shard in shards.items():
        if name not in tensors[shard]:
            raise ValueError(f"{name}: missing from {shard}, where the index puts it")
    return {name: tensors[shard][name] for name, shard in shards.items()}


def read(path: PathLike) -> SavedFile:
    from safetensors import SafetensorError, safe_open

    if shards := _shards(path):
        return SavedFile(None, _from_shards(Path(path).parent, shards))
    try:
        with safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            version = metadata.get("flatgrad.version", "1")
            if not version.isdecimal() or int(version) > FORMAT_VERSION:
                raise ValueError(
                    f"it has format version {version}, but this flatgrad reads up to {FORMAT_VERSION}; upgrade flatgrad"
                )
            dtypes = {name: file.get_slice(name).get_dtype() for name in names}
            for name, dtype in dtypes.items():
                if dtype not in _DTYPES:
                    raise ValueError(f"{name}: NumPy has no dtype for {dtype}")
            halves = _from_bfloat16(path, "flatgrad.tree" in metadata) if "BF16" in dtypes.values() else {}
            tensors = {name: halves[name] if name in halves else file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"it is truncated, damaged or not a safetensors file ({error})") from None
    if int(version) != 1 or "flatgrad.checksums" in metadata:
        _verify(metadata, tensors)
    return SavedFile(metadata.get("flatgrad.tree"), tensors)


def _require_no_functions(loaded: Tree) -> None:
    leaves, structure = trees.flatten(named_tree(loaded))
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, SavedFunction):
            raise ValueError(f"{structure.paths()[position]} was a function, which a file cannot hold; pass like=")


def _is_run(loaded: Tree) -> bool:
    return isinstance(loaded, dict) and loaded.keys() >= {"params", "best_params", "opt_state", "stopped"}


def _has_a_field_of(run: Collection[str], like: Tree) -> bool:
    return any(re.split(r"[.\[]", path)[0] in run for path in trees.flatten(named_tree(like))[1].paths())


def load(path: PathLike, like: Tree = None, skip: str | Collection[str] = ()) -> Any:
    """Read a file that `save` wrote, or any safetensors file. No code in the file is run.

    Args:
        path: The file, or the JSON index of a checkpoint in several shards.
        like: A template. The names, shapes and dtypes in the file must match it, and the result has its classes, order
            and device. Without it, named tuples, dataclasses and registered types come back as dicts or lists.
        skip: Names or patterns, such as ``"head"`` or ``"*.bias"``, of leaves that keep the values of ``like``. These
            may be missing from the file or from ``like``, or have another shape.

    Returns:
        The tree. Without ``like``, another program's file gives a dict of arrays.

    Raises:
        ValueError: If the file is damaged, has a newer format, or does not match ``like``.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fg.save(f"{folder}/model.safetensors", {"body": np.ones(2), "head": np.ones(1000)})
        ...     fg.load(f"{folder}/model.safetensors", like={"body": np.zeros(2), "head": np.zeros(3)}, skip="head")
        {'body': array([1., 1.]), 'head': array([0., 0., 0.])}
    """
    if not is_pattern_list(skip):
        raise TypeError(f"skip takes a name or a pattern such as '*.bias', or a list of them, not {skip!r}")
    if skip and like is None:
        raise TypeError("skip needs like=, the tree whose values stand in for what is skipped")
    with naming(path):
        contents = read(path)
        loaded = contents.decode()
        if like is not None and _is_run(loaded) and not _has_a_field_of(loaded, like):
            raise ValueError(
                "it holds a whole run of fit, and like= matches none of its fields. Take load(path)['best_params'] or "
                "['params'], and save that to a file of its own to load it with like= or skip="
            )
        if _is_run(loaded) and dataclasses.is_dataclass(like) and not isinstance(like, type):
            progress = {field.name for field in dataclasses.fields(like)} & {"history", "stopped", "unfinished"}
            like = dataclasses.replace(like, **{name: loaded[name] for name in progress & loaded.keys()})
        if skip:
            return conform(skipping(loaded, like, skip, contents.description is None), like)
        if like is not None:
            return conform(by_paths(loaded, like) if contents.description is None else loaded, like)
        _require_no_functions(loaded)
        return loaded


vars(save)["_writes_files"] = vars(load)["_reads_files"] = True  # tells the tracer that they do I/O
