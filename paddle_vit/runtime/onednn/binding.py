"""A ctypes binding to the copy of oneDNN in Paddle's x86 wheels, which eager mode does not use.

Operands are numpy arrays, usually views of tensor memory. Their shapes and strides become oneDNN
memory descriptors, so a transposed view needs no copy. Kernels run without the GIL.
"""

import contextlib
import ctypes
import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import DTypeLike

from paddle_vit.threads import call_after_fork

_MAJOR_VERSION = 3  # the binding's constants and signatures are specific to this version
_AVX512, _AVX512_BF16 = 0x27, 0xE7
_LIBRARY_DIRECTORY = Path(paddle.__file__).parent / "libs"
SHARES_CORES = sys.platform != "win32"  # on Windows, the OpenMP setting can be process-wide
_thread_state = threading.local()

FP32 = np.dtype(np.float32)
BF16 = np.dtype(np.uint16)  # numpy has no bfloat16, so its bits are kept in integers
_NUMPY_DTYPES: dict[Any, np.dtype] = {paddle.float32: FP32, paddle.float64: np.dtype(np.float64)}
_CPU = paddle.CPUPlace()

# Constants of dnnl_types.h, fixed within oneDNN 3.
SRC, SRC_1, DST, WEIGHTS, BIAS, MEAN, VARIANCE, SCALE, SHIFT = 1, 2, 17, 33, 41, 49, 50, 51, 52
DIFF_SRC, DIFF_DST, DIFF_WEIGHTS, DIFF_BIAS, DIFF_SCALE, DIFF_SHIFT = 129, 145, 161, 169, 255, 256
FORWARD, BACKWARD = 64, 128
_DATA_TYPES = {BF16: 2, FP32: 3}
_ANY_LAYOUT, _ALLOCATE = 1, c_void_p(-1)
_QUERY_LAYOUT = {WEIGHTS: 131, DIFF_WEIGHTS: 132}
_MAX_CACHED_PRIMITIVES = 1024

type Operands = dict[int, np.ndarray]
type Compiled = Callable[[Operands], None]
type Descriptors = dict[int, c_void_p]
type Describe = Callable[[Primitive, Descriptors], c_void_p]


def _get_major_version(library: ctypes.CDLL) -> int:
    library.dnnl_version.restype = ctypes.POINTER(ctypes.c_int)
    return library.dnnl_version().contents.value


@functools.cache
def load_library() -> ctypes.CDLL:
    """Return Paddle's oneDNN library. Raises OSError if it is missing or has another version."""
    name = "mkldnn.dll" if sys.platform == "win32" else "libdnnl.so.3"
    # These calls keep the GIL, so no other thread can fork while oneDNN holds a lock of its cache.
    library = ctypes.PyDLL(str(_LIBRARY_DIRECTORY / name))
    if _get_major_version(library) != _MAJOR_VERSION:
        raise OSError(
            f"oneDNN has major version {_get_major_version(library)}, expected {_MAJOR_VERSION}"
        )
    return library


def has_avx512() -> bool:
    return bool(load_library().dnnl_get_effective_cpu_isa() & _AVX512 == _AVX512)


def has_native_bf16() -> bool:
    """Return whether the CPU has AVX-512 BF16; emulated bfloat16 is slower than float32."""
    return bool(load_library().dnnl_get_effective_cpu_isa() & _AVX512_BF16 == _AVX512_BF16)


@functools.cache
def _load_openmp_runtimes() -> list[ctypes.CDLL]:
    """Return both OpenMP runtimes of the wheel: load order decides which one oneDNN uses."""
    windows_names = "vcomp140.dll", "libiomp5md.dll"
    runtimes = []
    for name in windows_names if sys.platform == "win32" else ("libgomp.so.1", "libiomp5.so"):
        with contextlib.suppress(OSError):
            runtimes.append(ctypes.CDLL(name))
    return runtimes


def set_kernel_threads(count: int) -> None:
    """Set the core count of the calling thread's kernels, overriding OMP_NUM_THREADS."""
    count = count if SHARES_CORES and not hasattr(_thread_state, "has_forked") else 1
    if count != get_kernel_threads():
        _thread_state.cores = count
        for runtime in _load_openmp_runtimes():
            runtime.omp_set_num_threads(count)
            if hasattr(runtime, "kmp_set_blocktime"):
                runtime.kmp_set_blocktime(2)  # ms; by default idle OpenMP threads spin for 200


@contextlib.contextmanager
def use_kernel_threads(count: int) -> Iterator[None]:
    """Like `set_kernel_threads`, but restore the calling thread's OpenMP setting on exit."""
    previous = get_kernel_threads()
    settings = [(runtime, runtime.omp_get_max_threads()) for runtime in _load_openmp_runtimes()]
    set_kernel_threads(count)
    try:
        yield
    finally:
        _thread_state.cores = previous
        for runtime, setting in settings if SHARES_CORES else ():
            runtime.omp_set_num_threads(setting)


def _reset_openmp_in_child() -> None:
    # libgomp would wait forever for the forking thread's OpenMP threads, so it gets one core.
    _thread_state.has_forked = True
    if _load_openmp_runtimes.cache_info().currsize:
        for runtime in _load_openmp_runtimes():
            # libiomp5 crashes on the forking thread if another thread reinitializes it first.
            runtime.omp_get_max_threads()


call_after_fork(_reset_openmp_in_child)


def get_kernel_threads() -> int | None:
    return getattr(_thread_state, "cores", None)


def get_address(array: np.ndarray) -> int:
    if array.flags.carray and array.size:  # several times faster
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    return array.ctypes.data


def allocate_aligned(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`, but starting on a cache line, so no vector load straddles two."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, raw, -get_address(raw) % 64)


def flatten_rows(x: np.ndarray) -> np.ndarray:
    return x.reshape(-1, x.shape[-1])


@functools.lru_cache(maxsize=1024)  # ctypes creates types slowly and does not retain them
def _get_buffer_type(count: int) -> Any:
    return ctypes.c_int32 * count


def _wrap_memory(address: int, shape: Sequence[int], dtype: np.dtype, owner: object) -> np.ndarray:
    memory = _get_buffer_type(math.prod(shape) * dtype.itemsize // 4).from_address(address)
    memory.owner = owner  # keeps the memory alive for as long as the array is
    return np.ndarray(shape, dtype, memory)


def view_as_array(tensor: paddle.Tensor) -> np.ndarray:
    """Return a float CPU tensor's memory as an array. Only a non-contiguous tensor is copied."""
    if not tensor.place.is_cpu_place():
        raise TypeError(f"expected a tensor on the CPU, not on {tensor.place}")
    if not tensor.is_contiguous():
        tensor = tensor.clone().contiguous()
    return _wrap_memory(tensor.data_ptr(), tensor.shape, _NUMPY_DTYPES[tensor.dtype], tensor)


def allocate_tensor(shape: Sequence[int]) -> tuple[paddle.Tensor, np.ndarray]:
    """Return an uninitialized float32 tensor and an array view of its memory."""
    # paddle.empty spends longer on its arguments than a small kernel does on its work.
    tensor = paddle._C_ops.empty(shape, paddle.float32, _CPU)
    return tensor, _wrap_memory(tensor.data_ptr(), shape, FP32, tensor)


class OneDnnError(RuntimeError):
    """A oneDNN call returned an error status."""


class _Argument(ctypes.Structure):
    _fields_ = (("slot", c_int), ("memory", c_void_p))


def _call(function: str, *arguments: Any) -> None:
    status = getattr(load_library(), function)(*arguments)
    if status:
        raise OneDnnError(f"{function} returned status {status}")


def _create(function: str, *arguments: Any) -> c_void_p:
    handle = c_void_p()
    _call(function, byref(handle), *arguments)
    return handle


@functools.cache
def _get_engine() -> c_void_p:
    return _create("dnnl_engine_create", 1, ctypes.c_size_t(0))


def pack_dims(values: Sequence[int]) -> ctypes.Array[c_int64]:
    return (c_int64 * 12)(*values)


class Primitive:
    """A compiled kernel with its operands' descriptors. It owns every handle that it creates."""

    def __init__(self, operands: Operands, describe: Describe) -> None:
        self._owned: list[tuple[Any, c_void_p]] = []
        self._chooses_layout = False
        self._stream = self._create_owned("stream", "create", _get_engine(), 1)
        layouts = {slot: self._describe_array(array) for slot, array in operands.items()}
        memories = {slot: self._create_memory(layout, None) for slot, layout in layouts.items()}
        self._memories = list(memories.values())
        descriptor = describe(self, layouts)
        before, after = [], []
        for slot in _QUERY_LAYOUT.keys() & operands.keys() if self._chooses_layout else ():
            query = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_int, c_int)(
                ("dnnl_primitive_desc_query_md", load_library())
            )
            internal_layout = c_void_p(query(descriptor, _QUERY_LAYOUT[slot], 0))
            user_memory = layouts[slot], memories[slot]
            internal_memory = internal_layout, self._create_memory(internal_layout, _ALLOCATE)
            memories[slot] = internal_memory[1]
            if slot == WEIGHTS:
                before.append(self._create_reorder(user_memory, internal_memory))
            else:
                after.append(self._create_reorder(internal_memory, user_memory))
        self._steps = [*before, self._create_step(descriptor, memories), *after]
        self._execute = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_int, c_void_p)(
            ("dnnl_primitive_execute", load_library())  # this prototype releases the GIL
        )
        self._set_data_handle = ctypes.PYFUNCTYPE(c_int, c_void_p, c_void_p)(
            ("dnnl_memory_set_data_handle", load_library())
        )

    def _create_memory(self, layout: c_void_p, address: c_void_p | None) -> c_void_p:
        return self._create_owned("memory", "create", layout, _get_engine(), address)

    def _create_step(self, descriptor: c_void_p, memories: Descriptors) -> tuple[Any, ...]:
        arguments = (_Argument * len(memories))(*(_Argument(*item) for item in memories.items()))
        primitive = self._create_owned("primitive", "create", descriptor)
        return primitive, self._stream, len(memories), arguments

    def _create_reorder(
        self, source: Sequence[c_void_p], target: Sequence[c_void_p]
    ) -> tuple[Any, ...]:
        descriptor = self.describe_reorder(source[0], target[0])
        return self._create_step(descriptor, {SRC: source[1], DST: target[1]})

    def describe_any_layout(self, weight: np.ndarray, dtype: np.dtype | None = None) -> c_void_p:
        """Let oneDNN choose the layout of `weight`, which is then reordered in each call."""
        self._chooses_layout = True
        data_type = _DATA_TYPES[dtype or weight.dtype]
        layout = weight.ndim, pack_dims(weight.shape), data_type, _ANY_LAYOUT
        return self._create_owned("memory_desc", "create_with_tag", *layout)

    def _create_owned(self, kind: str, constructor: str, *arguments: Any) -> c_void_p:
        return self._take_ownership(kind, _create(f"dnnl_{kind}_{constructor}", *arguments))

    def _take_ownership(self, kind: str, handle: c_void_p) -> c_void_p:
        self._owned.append((getattr(load_library(), f"dnnl_{kind}_destroy"), handle))
        return handle

    def _describe_array(self, array: np.ndarray) -> c_void_p:
        # numpy may give an axis of length 1 any stride. oneDNN reads 0 as "empty", and misreads a
        # transposed column.
        if array.flags.c_contiguous:
            array = array.ravel().reshape(array.shape)
        strides = pack_dims([stride // array.itemsize or array.size for stride in array.strides])
        layout = (array.ndim, pack_dims(array.shape), _DATA_TYPES[array.dtype], strides)
        return self._create_owned("memory_desc", "create_with_strides", *layout)

    def describe_operation(self, name: str, *arguments: Any) -> c_void_p:
        """Describe the operation `name`; the arguments follow its C signature after the engine."""
        descriptor = _create(f"dnnl_{name}_primitive_desc_create", _get_engine(), *arguments)
        return self._take_ownership("primitive_desc", descriptor)

    def describe_reorder(self, source: c_void_p, target: c_void_p) -> c_void_p:
        """Describe a copy from one layout to another."""
        arguments = source, _get_engine(), target, _get_engine(), None
        descriptor = _create("dnnl_reorder_primitive_desc_create", *arguments)
        return self._take_ownership("primitive_desc", descriptor)

    def create_post_ops(self, *post_ops: tuple[Any, ...]) -> c_void_p:
        """Return attributes that apply `post_ops` to a result before it is stored."""
        chain = self._create_owned("post_ops", "create")
        for name, *arguments in post_ops:
            _call(f"dnnl_post_ops_append_{name}", chain, *arguments)
        attributes = self._create_owned("primitive_attr", "create")
        _call("dnnl_primitive_attr_set_post_ops", attributes, chain)
        return attributes

    def __call__(self, operands: Operands) -> None:
        for memory, array in zip(self._memories, operands.values()):
            self._set_data_handle(memory, get_address(array))
        for step in self._steps:
            if status := self._execute(*step):
                raise OneDnnError(f"a kernel returned status {status}")

    def __del__(self) -> None:
        for destroy, handle in reversed(self._owned):
            destroy(handle)


class _PrimitiveCache(threading.local):
    # A primitive must run on the thread that created it: its scratchpad is thread-local.
    def __init__(self) -> None:
        self.primitives: dict[Any, Compiled] = {}


_cache = _PrimitiveCache()


def run_primitive(
    name: Any,
    operands: Operands,
    describe: Describe,
    verify: Callable[[Primitive], Compiled] | None = None,
) -> None:
    """Run the kernel that `describe` builds, cached under `name` and the operands' layouts.

    `verify` receives each newly compiled kernel, and returns it or a replacement.
    """
    key = (
        name,
        get_kernel_threads(),
        *[(slot, array.shape, array.strides, array.itemsize) for slot, array in operands.items()],
    )
    primitive = _cache.primitives.get(key)
    if primitive is None:
        if len(_cache.primitives) >= _MAX_CACHED_PRIMITIVES:
            _cache.primitives.clear()
        built = Primitive(operands, describe)
        primitive = _cache.primitives[key] = verify(built) if verify else built
    primitive(operands)
