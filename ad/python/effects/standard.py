"""The rows of Python's standard library."""

import io
import os
import sys

from flatgrad.ad.python.effects.rules import (
    IN_PLACE,
    KEEPS,
    MUTATES,
    OPERATORS,
    PURE,
    READS,
    STORES,
    WRITES,
    Effects,
    Given,
    Row,
    Rows,
    Step,
    World,
    is_global_generator,
    moving,
    pick,
    streaming,
    writing,
)


def _is_for_reading(mode: object) -> bool:
    return type(mode) is str and set(mode) <= set("rbt")


def _opening(effects: Effects, given: Given) -> Effects:
    return effects.plus(world=World.READS if all(map(_is_for_reading, pick(given, "1 mode"))) else World.WRITES)


def _closing(effects: Effects, given: Given) -> Effects | None:
    file = given.get(0)
    is_input = issubclass(type(file), io.IOBase) and _is_for_reading(getattr(file, "mode", None))
    return streaming("0", World.READS if is_input else World.WRITES)(effects, given)


def _advancing(effects: Effects, given: Given) -> Effects:
    generator = given.get(0)
    has_entropy = issubclass(type(generator), sys.modules["random"].SystemRandom)
    world = World.WRITES if is_global_generator(generator) else World.READS if has_entropy else World.NONE
    return effects.plus([generator], world)


def _unless_given(keys: str, world: World) -> Step:
    """A step for a function that uses external state when its seed or time is not given."""
    return lambda effects, given: (
        effects if any(x is not None for x in pick(given, keys)) else effects.plus(world=world)
    )


def _if_environment(world: World) -> Step:
    """A step for the methods that ``os.environ`` shares with every other mapping."""
    return lambda effects, given: effects.plus(world=world) if given.get(0) is os.environ else effects


_MOVES = Row((moving(list, tuple, dict),))
_VALUES = "int bool float complex str bytes tuple frozenset range slice"
_CONTAINERS = "list dict set bytearray"
_LOOKING = """copy count index get keys values items fromkeys union intersection difference symmetric_difference
    issubset issuperset isdisjoint"""
_CHANGING = """extend extendleft remove sort reverse rotate pop popleft popitem clear update setdefault add discard
    difference_update intersection_update symmetric_difference_update move_to_end subtract __init__ __missing__"""
_COLLECTIONS = "deque OrderedDict defaultdict Counter ChainMap UserDict UserList"
_FILES = "FileIO BufferedReader BufferedWriter BufferedRandom TextIOWrapper StringIO BytesIO"
_TIMES = "date time datetime timedelta timezone"
_PATHS = "PurePath PurePosixPath PureWindowsPath"

ROWS: Rows = {
    "builtins": [
        (
            PURE,
            f"{_VALUES} {_CONTAINERS} abs all any ascii bin chr divmod enumerate filter format getattr hasattr hash",
        ),
        (PURE, "hex iter len map max memoryview min next oct ord pow repr reversed round sorted sum zip"),
        (KEEPS, "callable classmethod id isinstance issubclass object property slice staticmethod type"),
        (STORES, "setattr delattr"),
        (Row((streaming("file", World.WRITES),)), "print"),
        (WRITES, "input"),
        (Row((_opening,)), "open"),
        (PURE, f"{_VALUES}: *"),
        (PURE, f"{_VALUES} {_CONTAINERS} object: {OPERATORS} {_LOOKING}"),
        (_MOVES, "list tuple zip enumerate"),
        (_MOVES, "list dict: copy keys values items"),
        (_MOVES, "list tuple: __add__"),
        (_MOVES, "dict: __or__"),
        (Row((moving(dict, stores_keywords=True),)), "dict"),  # it unpacks a list's items, which may be arrays
        (PURE, "bytearray: decode hex fromhex find rfind startswith endswith join split strip replace lower upper"),
        (MUTATES, f"{_CONTAINERS}: {IN_PLACE} {_CHANGING}"),
        (STORES, "list: append insert"),
        (MUTATES, "bytearray: append insert"),
        (KEEPS, "object: __new__ __init__"),
        (KEEPS, "type: mro"),
        (STORES, "object: __setattr__ __delattr__"),
        (STORES, "BaseException: __init__ add_note with_traceback"),
        (PURE, "memoryview: tobytes tolist hex cast toreadonly"),
    ],
    "collections": [
        (PURE, f"{_COLLECTIONS} namedtuple"),
        (PURE, f"{_COLLECTIONS}: {OPERATORS} {_LOOKING} most_common elements total new_child"),
        (MUTATES, f"{_COLLECTIONS}: {IN_PLACE} {_CHANGING}"),
        (STORES, "deque UserList: append appendleft insert"),
        (Row((_if_environment(World.READS),)), "UserDict: get keys values items __contains__ __eq__"),
        (Row((writing("0"), _if_environment(World.WRITES))), "UserDict: clear pop popitem setdefault update"),
    ],
    "array": [
        (PURE, "array"),
        (PURE, f"array: {OPERATORS} buffer_info count index tobytes tolist tounicode"),
        (MUTATES, f"array: {IN_PLACE} {_CHANGING} append insert byteswap frombytes fromlist fromunicode"),
    ],
    "operator": [
        (PURE, "*"),
        (None, "call"),
        (KEEPS, "is_ is_not attrgetter itemgetter methodcaller"),
        (MUTATES, f"{IN_PLACE.replace('_', '')} iconcat"),
    ],
    "itertools": [(PURE, "*"), (PURE, "chain: from_iterable")],
    "functools": [
        (PURE, "reduce"),
        (KEEPS, "partial partialmethod wraps cache lru_cache cached_property cmp_to_key singledispatch"),
        (Row((writing("0 wrapper cls"),), looks_inside=False), "update_wrapper total_ordering"),
    ],
    "dataclasses": [
        (PURE, "asdict astuple replace make_dataclass"),
        (KEEPS, "field fields is_dataclass"),
        (STORES, "dataclass"),
    ],
    "typing": [
        (
            KEEPS,
            "cast get_args get_origin get_type_hints is_typeddict assert_type NamedTuple NewType ParamSpec TypeVar",
        ),
        (STORES, "final no_type_check override runtime_checkable"),
    ],
    "types": [
        (KEEPS, "SimpleNamespace MappingProxyType MethodType GenericAlias"),
        (PURE, f"MappingProxyType: {OPERATORS} {_LOOKING}"),
    ],
    "enum": [(PURE, "auto unique"), (PURE, "EnumType: __call__"), (PURE, f"EnumType Enum Flag: {OPERATORS}")],
    "re": [(PURE, "*"), (PURE, "Pattern Match: *"), (PURE, "Match: __getitem__")],
    "string": [(PURE, "*"), (PURE, "Template Formatter: *")],
    "ast": [
        (PURE, "parse unparse dump walk literal_eval iter_fields iter_child_nodes get_docstring"),
        (MUTATES, "fix_missing_locations copy_location"),
    ],
    "tokenize": [(PURE, "tokenize generate_tokens untokenize")],
    "textwrap": [(PURE, "*"), (PURE, "TextWrapper: fill wrap")],
    "bisect": [(PURE, "bisect bisect_left bisect_right"), (Row((writing("0 a"),)), "insort insort_left insort_right")],
    "heapq": [
        (PURE, "merge nlargest nsmallest"),
        (MUTATES, "heapify heappop heappush heappushpop heapreplace"),
        (MUTATES, "heapify_max heappop_max heappush_max heappushpop_max heapreplace_max"),
    ],
    "math": [(PURE, "*")],
    "cmath": [(PURE, "*")],
    "numbers": [(PURE, f"Complex Real Rational Integral: {OPERATORS} conjugate")],
    "statistics": [
        (PURE, "*"),
        (None, "kde_random"),
        (PURE, "NormalDist: *"),
        (PURE, f"NormalDist: {OPERATORS}"),
        (Row((_unless_given("seed", World.WRITES),)), "NormalDist: samples"),
    ],
    "fractions": [(PURE, "Fraction"), (PURE, "Fraction: *"), (PURE, f"Fraction: {OPERATORS}")],
    "decimal": [
        (PURE, "Decimal Context getcontext localcontext"),
        (WRITES, "setcontext"),
        (PURE, "Decimal: *"),
        (PURE, f"Decimal: {OPERATORS}"),
    ],
    "copy": [(PURE, "copy replace"), (Row((writing("1 memo"),)), "deepcopy")],
    "json": [
        (PURE, "loads dumps"),
        (Row((streaming("0 fp", World.READS),)), "load"),
        (Row((streaming("1 fp", World.WRITES),)), "dump"),
    ],
    "pickle": [  # loading has no row, since it runs whatever the data names
        (PURE, "dumps"),
        (Row((streaming("1 file", World.WRITES),)), "dump"),
    ],
    "struct": [
        (PURE, "Struct calcsize iter_unpack pack unpack unpack_from"),
        (PURE, "Struct: iter_unpack pack unpack unpack_from"),
        (Row((writing("1"),)), "pack_into"),
        (Row((writing("1"),)), "Struct: pack_into"),
    ],
    "inspect": [
        (KEEPS, "signature getfullargspec getdoc getmodule getmro get_annotations getattr_static unwrap Parameter"),
        (KEEPS, "isabstract isbuiltin isclass iscoroutine iscoroutinefunction isfunction isgenerator ismethod"),
        (KEEPS, "isgeneratorfunction ismodule isroutine getcallargs getclosurevars getfile"),
        (PURE, "Signature cleandoc getmembers"),
        (READS, "getsource getsourcefile getsourcelines"),
        (KEEPS, "Signature Parameter: bind bind_partial replace parameters name kind default"),
        (KEEPS, "Signature Parameter: annotation return_annotation"),
        (KEEPS, "BoundArguments: args kwargs signature"),
        (STORES, "BoundArguments: apply_defaults"),
    ],
    "contextlib": [(KEEPS, "nullcontext suppress"), (KEEPS, "nullcontext suppress: __enter__ __exit__")],
    "warnings": [
        (KEEPS, "catch_warnings simplefilter filterwarnings"),
        (KEEPS, "catch_warnings: __enter__ __exit__"),
        (WRITES, "warn warn_explicit"),
    ],
    "logging": [
        (PURE, "getLogger getLevelName"),
        (PURE, "Logger LoggerAdapter: isEnabledFor getEffectiveLevel getChild"),
    ],
    "random": [
        (Row((_unless_given("0 x", World.READS),)), "Random"),
        (KEEPS, "SystemRandom"),
        (Row((_advancing,)), "Random SystemRandom: *"),
        (Row((_advancing, writing("1 x"))), "Random: shuffle"),
        (Row((_advancing, _unless_given("1 a", World.READS))), "Random: seed"),
    ],
    "time": [
        (READS, "time time_ns monotonic monotonic_ns perf_counter perf_counter_ns process_time process_time_ns"),
        (READS, "thread_time thread_time_ns clock_gettime clock_gettime_ns asctime ctime gmtime localtime strftime"),
        (PURE, "mktime strptime struct_time"),
        (WRITES, "sleep"),
    ],
    "datetime": [
        (PURE, _TIMES),
        (PURE, f"{_TIMES}: *"),
        (PURE, f"{_TIMES}: {OPERATORS}"),
        (READS, "date datetime: now today utcnow"),
    ],
    "io": [
        (PURE, "StringIO BytesIO"),
        (Row((_opening,)), "FileIO"),
        (PURE, f"{_FILES}: getvalue fileno isatty readable seekable writable __enter__ __iter__"),
        (
            Row((streaming("0", World.READS),)),
            f"{_FILES}: read read1 readall readline readlines peek seek tell __next__",
        ),
        (Row((streaming("0", World.READS), writing("1"))), f"{_FILES}: readinto readinto1"),
        (Row((streaming("0", World.WRITES),)), f"{_FILES}: write writelines truncate flush"),
        (Row((_closing,)), f"{_FILES}: close __exit__"),
    ],
    "os": [
        (PURE, "fspath fsencode fsdecode strerror"),
        (READS, "getenv getcwd getpid getppid cpu_count sched_getaffinity listdir scandir walk stat lstat access"),
        (READS, "readlink urandom times uname get_terminal_size"),
        (READS, "_Environ: __getitem__ __iter__ __len__ copy"),
        (Row((writing("0"),), World.WRITES), "_Environ: __setitem__ __delitem__ setdefault"),
        (
            WRITES,
            "chdir chmod mkdir makedirs remove unlink rmdir removedirs rename replace link symlink utime truncate",
        ),
        (WRITES, "putenv unsetenv system popen kill write fsync umask"),
    ],
    "os.path": [
        (READS, "*"),
        (PURE, "basename commonpath commonprefix dirname isabs join normcase normpath split splitdrive splitext"),
    ],
    "pathlib": [
        (PURE, f"{_PATHS} Path PosixPath WindowsPath"),
        (PURE, f"{_PATHS}: {OPERATORS} __fspath__ as_posix is_absolute is_relative_to joinpath match relative_to"),
        (PURE, f"{_PATHS}: with_name with_stem with_suffix"),
        (READS, "Path: absolute cwd exists expanduser glob home is_dir is_file is_symlink iterdir lstat read_bytes"),
        (READS, "Path: read_text readlink resolve rglob samefile stat walk"),
        (WRITES, "Path: chmod hardlink_to mkdir rename replace rmdir symlink_to touch unlink write_bytes write_text"),
        (Row((_opening,)), "Path: open"),
    ],
    "shutil": [
        (READS, "which disk_usage get_terminal_size"),
        (WRITES, "copy copy2 copyfile copymode copystat copytree move rmtree make_archive unpack_archive"),
    ],
    "tempfile": [
        (READS, "gettempdir gettempdirb"),
        (WRITES, "mkdtemp mkstemp NamedTemporaryFile SpooledTemporaryFile TemporaryDirectory TemporaryFile"),
        (WRITES, "TemporaryDirectory: cleanup __exit__"),
    ],
    "sqlite3": [
        (WRITES, "connect Connection"),
        (WRITES, "Connection Cursor Blob: *"),
        (WRITES, "Connection Cursor Blob: __exit__ __next__ __setitem__"),
    ],
    "weakref": [(KEEPS, "ReferenceType"), (STORES, "WeakValueDictionary: __setitem__")],
    "contextvars": [(READS, "ContextVar: get"), (WRITES, "ContextVar: set reset")],
    "zlib": [(PURE, "adler32 crc32")],
    "hashlib": [(PURE, "*"), (None, "file_digest")],
    **{
        module: [(PURE, "*: copy digest hexdigest"), (MUTATES, "*: update")]
        for module in ("_hashlib", "_blake2", "_md5", "_sha1", "_sha2", "_sha3")
    },
    "multiprocessing.context": [(READS, "BaseContext: cpu_count")],
    "subprocess": [(WRITES, "Popen call check_call check_output getoutput getstatusoutput run")],
}
