"""Where arrays live: on which kind of device, and over which mesh or processes."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import NamedSharding, PartitionSpec

from fisherjax.core.runtime.internals import Tracer
from fisherjax.core.runtime.placement import chosen_device, platform, usable_devices
from fisherjax.core.runtime.settings import lenient
from fisherjax.errors import DataError, FisherError, SizeError

MOST_LANES = 8
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_POOL = ThreadPoolExecutor(64, "fisherjax")  # threads start when they are needed
_SURELY_FITS = 1 << 26  # bytes, for which the limits are not even read


def on_cpu() -> bool:
    return platform() == "cpu"


def cores() -> int:
    process = psutil.Process()
    return (
        len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    )


def host_memory() -> int:
    """Returns the bytes that this process may use: the machine's, or less in a container or job."""
    limits, process = [psutil.virtual_memory().total], psutil.Process()
    if hasattr(process, "rlimit"):
        limits += [process.rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
    texts = (file.read_text().strip() for file in _memory_limit_files() if file.is_file())
    limits += [int(text) for text in texts if text.isdigit()]  # "max" is no limit
    return min(limit for limit in limits if limit > 0)


def _memory_limit_files() -> Iterator[Path]:
    """Yields those of this process's control groups and their parents, in versions 2 and 1."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.is_file() else ():
        _, controllers, path = line.split(":", 2)
        for group in (own := Path(path.lstrip("/")), *own.parents):
            if not controllers:
                yield _GROUPS / group / "memory.max"
            elif "memory" in controllers.split(","):
                yield _GROUPS / "memory" / group / "memory.limit_in_bytes"


def in_thread[Result](f: Callable[..., Result], *arguments: object) -> Future[Result]:
    x64, mesh = jax.config.read("jax_enable_x64"), jax.sharding.get_mesh()
    device = chosen_device()

    def run() -> Result:  # a thread does not inherit its parent's context
        with (
            jax.enable_x64(x64),
            jax.default_device(device),
            nullcontext() if mesh.empty else jax.set_mesh(mesh),
        ):
            return lenient(partial(f, *arguments))()

    return _POOL.submit(run)


def lane_devices(most: int) -> list[jax.Device | None]:
    """Returns a device for each thread that feeds work from the host. None is the default one."""
    if not jax.sharding.get_abstract_mesh().empty:  # which decides where everything runs
        return [None]
    devices = usable_devices()
    return list(devices) if len(devices) > 1 else [None] * (min(cores(), most) if on_cpu() else 1)


class Shards(NamedTuple):
    """Rows are divided over these axes of a mesh."""

    mesh: Any
    axes: tuple[str, ...]

    @property
    def size(self) -> int:
        return int(np.prod([self.mesh.shape[axis] for axis in self.axes]))

    def spread(self, tree: Any, axes: tuple[str, ...] = ()) -> Any:
        """Returns `tree` divided over `axes`. Only explicit axes need to be told."""
        explicit = tuple(axis for axis in axes if axis in self.mesh.explicit_axes)
        sharding = NamedSharding(self.mesh, PartitionSpec(*[explicit][: len(explicit)]))
        return jax.sharding.reshard(tree, sharding) if self.mesh.explicit_axes else tree


def shards_of(leaves: Iterable[object]) -> Shards | None:
    """Returns how the rows of these arrays are divided among devices, if they are."""
    for leaf in leaves:
        if not isinstance(leaf, jax.Array) or not leaf.ndim:
            continue
        traced = isinstance(leaf, Tracer)
        sharding = jax.typeof(leaf).sharding if traced else leaf.sharding
        mesh = jax.typeof(leaf).sharding.mesh
        if not isinstance(sharding, NamedSharding) or not (mesh.size > 1 or mesh.explicit_axes):
            continue
        if mesh.manual_axes:  # the caller's own `shard_map` has divided them
            return None
        axes = (*sharding.spec, None)[0]
        if traced and not axes and not mesh.explicit_axes:  # whose division a tracer does not show
            axes = mesh.axis_names
        if not axes and any(jax.typeof(leaf).sharding.spec):  # only the columns are divided
            return Shards(mesh, ())
        found = axes and Shards(mesh, (axes,) if isinstance(axes, str) else tuple(axes))
        if found and len(leaf) % found.size == 0:
            return found
    return None


def take_rows(leaf: Any, index: Any) -> Any:
    """Returns a few rows, without moving the others."""
    traced = isinstance(leaf, Tracer) or isinstance(index, Tracer)
    if isinstance(leaf, jax.Array) and not (mesh := jax.typeof(leaf).sharding.mesh).empty:
        rows = _taker(mesh)(leaf, index)
        return rows if isinstance(rows, Tracer) else fetched(rows)
    if (
        not traced
        and isinstance(leaf.dtype, np.dtype)
        and (on_cpu() or isinstance(leaf, np.ndarray))
    ):
        return np.asarray(leaf)[index]
    return jnp.asarray(leaf)[index]


@lru_cache(maxsize=8)
def _taker(mesh: Any) -> Callable[..., jax.Array]:
    whole = NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None
    return jax.jit(lambda leaf, index: leaf.at[index].get(out_sharding=whole))


def fetched(array: Any) -> np.ndarray:
    """Returns a NumPy array. If other processes hold parts of it, they must all ask."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        return _all_gather(array, tiled=True)
    return np.asarray(array)


def _all_gather(array: Any, tiled: bool = False) -> np.ndarray:
    from jax.experimental.multihost_utils import process_allgather

    return process_allgather(array, tiled)


def from_every_process[Result](compute: Callable[[], Result]) -> list[Result]:
    """Returns each process's result. One's failure is raised in all, or they would hang."""
    if jax.process_count() == 1:
        return [compute()]
    failure: Exception | None = None
    try:
        own: Any = compute()
    except Exception as error:
        failure, message = error, f"Process {jax.process_index()} failed: {error}"
        own = (
            type(error)(message, error.rows)
            if isinstance(error, FisherError)
            else DataError(message)
        )
    data = np.frombuffer(pickle.dumps(own), np.uint8)
    sizes = _all_gather(np.int32(len(data)))
    padded = _all_gather(np.pad(data, (0, (1 << int(sizes.max()).bit_length()) - len(data))))
    found = [pickle.loads(row[:size].tobytes()) for row, size in zip(padded, sizes, strict=True)]
    if errors := [each for each in found if isinstance(each, FisherError)]:
        raise errors[0] from failure
    return found


def require_room(rows: int, columns: int, dtype: np.dtype, copies: int, remedy: str) -> None:
    """Refuse a result of which `copies` would not fit in the device's memory."""
    size = rows * columns * dtype.itemsize
    if size < _SURELY_FITS:
        return
    stats = usable_devices()[0].memory_stats() or {}
    memory = stats.get("bytes_limit") or host_memory()
    if copies * size > memory:
        raise SizeError(
            f"A dense {rows:,} x {columns:,} matrix takes {size / 1e9:,.1f} GB, and computing it "
            f"about {copies} times that, but there are {memory / 1e9:,.1f} GB of memory. {remedy}"
        )
