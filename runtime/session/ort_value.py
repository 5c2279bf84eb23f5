"""`OrtValue`, after onnxruntime's: a tensor on the host or on a device."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Collection, Sequence
from functools import cache
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from runtime.backends.base import Borrowed, Device
from runtime.backends.devices import open_device
from runtime.errors import BackendError, FeedError
from runtime.execution.memory import DeviceArray, Pool, on_host, store
from runtime.plan.ir.scalar import STORABLE
from runtime.session.description import type_name
from runtime.session.feeds import INDEX_TYPES

_DLPACK_CPU = 1
_DLPACK_CUDA = 2
_CONTENTS = attrgetter("contents")


class Place(NamedTuple):
    """A device, as onnxruntime names one."""

    kind: str
    number: int


HOST = Place("cpu", 0)


@cache
def place_named(device_type: str, device_id: int) -> Place:
    kind = str(device_type).lower()
    if kind not in ("cpu", "cuda", "gpu", "webgpu"):
        raise BackendError(f"{device_type!r} is not a device type; choose from cpu, cuda or webgpu")
    if kind in ("cuda", "gpu"):
        return Place("cuda", device_id)
    return Place(kind, 0)


def place_of(device: Device | None) -> Place:
    return HOST if device is None else Place(device.target.backend, device.index)


@cache
def _pool_at(place: Place) -> Pool:
    """For the values that no session made."""
    device = open_device(place.kind, None, place.number)
    assert device is not None
    return Pool(device)


def dtype_of(element_type: Any) -> np.dtype:
    """From a NumPy type, or from the number of an ONNX one."""
    try:
        return ir.DataType(element_type).numpy() if isinstance(element_type, int) else np.dtype(element_type)
    except (TypeError, ValueError) as error:
        raise FeedError(f"{element_type!r} is neither a NumPy type nor an ONNX element type") from error


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(map(int, shape))
    if min(sizes, default=0) < 0:
        raise FeedError(f"the shape {list(sizes)} has a negative size")
    return sizes


def _uploaded(array: np.ndarray, place: Place) -> DeviceArray:
    pool = _pool_at(place)
    device = pool.device
    stored = device.target.storage(ir.DataType.from_numpy(array.dtype)).numpy()
    with device.lock:
        pool.settle()
        result = pool.empty(array.shape, array.dtype, stored=array.dtype if place.kind == "cuda" else stored)
        pool.trim()
        store(device, result.span, array, stored=result.stored, name=None)
        device.fence()()
    return result


class OrtValue:
    """Make one with a class method, or get it from a session. Its attributes are not a stable interface.

    Integers that belong to a device wait on the host until someone asks for their address: a run checks them there.
    """

    __slots__ = ("__weakref__", "contents", "is_exposed", "place")

    def __init__(self, contents: Any, place: Place = HOST, *, is_exposed: bool = False) -> None:
        self.contents = contents  # a NumPy array, a `DeviceArray`, a list of them, or None
        self.place = place
        self.is_exposed = is_exposed  # others know where its device memory is, so it must stay there

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On `cpu` it shares the array's memory, and elsewhere it is a copy."""
        if not isinstance(numpy_obj, np.ndarray):
            raise FeedError(f"an OrtValue is made from a NumPy array, not {type(numpy_obj).__name__}")
        place = place_named(device_type, device_id)
        if place == HOST:
            return cls(np.asarray(numpy_obj, order="C"))
        _pool_at(place)  # which fails if the device is absent
        dtype = ir.DataType.from_numpy(numpy_obj.dtype)
        if dtype in INDEX_TYPES or dtype not in STORABLE:
            return cls(np.array(numpy_obj, order="C"), place)
        return cls(_uploaded(numpy_obj, place), place)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> OrtValue:
        """The same bits as another type, such as bfloat16."""
        dtype = dtype_of(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise FeedError(f"an array of {data.dtype} cannot hold {dtype}, whose elements have another size")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """It holds zeros."""
        return cls.ortvalue_from_numpy(np.zeros(_checked_shape(shape), dtype_of(element_type)), device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """It shares the memory of a dense array on the host or on a CUDA card."""
        if not hasattr(data, "__dlpack_device__"):
            raise FeedError(f"from_dlpack takes an array that has __dlpack__, not {type(data).__name__}")
        kind, number = data.__dlpack_device__()
        if kind != _DLPACK_CUDA:
            return cls(np.from_dlpack(data))
        place = Place("cuda", number)
        pool = _pool_at(place)
        with pool.device.lock:
            borrowed = pool.device.adopt(data)
            pool.device.fence()()
        assert borrowed is not None
        return cls(pool.borrow(borrowed), place, is_exposed=True)

    @classmethod
    def at_address(cls, address: int, shape: Sequence[int], element_type: Any, pool: Pool | None) -> OrtValue:
        """The caller's memory, on the device of `pool` or else on the host."""
        dtype = dtype_of(element_type)
        shape = _checked_shape(shape)
        nbytes = math.prod(shape) * dtype.itemsize
        if dtype.hasobject or dtype.kind in "SU":
            raise FeedError("only numbers can be bound by their address")
        if not isinstance(address, int | np.integer) or (nbytes and address <= 0):
            raise FeedError(f"buffer_ptr is an address, not {address!r}")
        if pool is None:
            memory = (ctypes.c_char * nbytes).from_address(int(address)) if nbytes else bytearray()
            return cls(np.frombuffer(memoryview(memory), np.uint8).view(dtype).reshape(shape))
        array = pool.borrow(Borrowed(pool.device.span_at(int(address), nbytes), dtype, shape))
        return cls(array, place_of(pool.device), is_exposed=True)

    def device_name(self) -> str:
        return self.place.kind

    def has_value(self) -> bool:
        return self.contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self.contents, np.ndarray | DeviceArray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.contents, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def element_type(self) -> int:
        tensor = self.contents[0] if self.is_tensor_sequence() and self.contents else self._tensor()
        return int(ir.DataType.from_numpy(tensor.dtype))

    def data_type(self) -> str:
        tensor = ir.TensorType(ir.DataType(self.element_type()))
        return type_name(ir.SequenceType(tensor) if self.is_tensor_sequence() else tensor)

    def tensor_size_in_bytes(self) -> int:
        tensor = self._tensor()
        return int(tensor.size * tensor.dtype.itemsize)

    def numpy(self) -> np.ndarray:
        """On `cpu` it shares this value's memory, and elsewhere it is a copy."""
        tensor = self._tensor()
        if isinstance(tensor, np.ndarray):
            return tensor if self.place == HOST else tensor.copy()
        device = tensor.pool.device
        with device.lock:
            if self.is_exposed:
                device.synchronize()
            array: np.ndarray = tensor.read()
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        """Take the contents of an array of the same type and size."""
        if not isinstance(data, np.ndarray | OrtValue):
            raise FeedError(f"update_inplace takes a NumPy array or an OrtValue, not {type(data).__name__}")
        array = np.asarray(data)
        tensor = self._tensor()
        if array.dtype != tensor.dtype or array.size != tensor.size:
            raise FeedError(f"an OrtValue of {_described(tensor)} cannot be updated with {_described(array)}")
        array = array.reshape(tensor.shape)
        if isinstance(tensor, np.ndarray):
            tensor[...] = array
            return
        device = tensor.pool.device
        with device.lock:
            if self.is_exposed:
                device.synchronize()
            else:  # new memory, since a session may remember what the old one held
                tensor = tensor.pool.empty(tensor.shape, tensor.dtype, stored=tensor.stored)
            store(device, tensor.span, array, stored=tensor.stored, name=None)
            self.contents = tensor
            device.fence()()

    def data_ptr(self) -> int:
        """The address of its elements, which are complete when this returns."""
        if self.place == HOST:
            return int(self._tensor().ctypes.data)
        array = self._exposed()
        with array.pool.device.lock:
            array.pool.device.fence()()
        return array.pool.device.address_of(array.span)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.place.kind == "webgpu":
            raise BufferError("memory of the webgpu backend cannot be shared; read it with numpy()")
        return (_DLPACK_CPU if self.place == HOST else _DLPACK_CUDA, self.place.number)

    def __dlpack__(self, **options: Any) -> Any:
        """The consumer's `stream` waits for the run that computes this value. The host does not."""
        if self.__dlpack_device__()[0] == _DLPACK_CPU:
            return self._tensor().__dlpack__(**options)
        array = self._exposed()
        device = array.pool.device
        with device.lock:
            return device.export(Borrowed(array.span, array.dtype, array.shape), array, options)

    def as_feed(self, device: Device | None) -> Any:
        """Its contents, where a run on `device` can read them. Call it with no device's lock held."""
        array = self.contents
        if not isinstance(array, DeviceArray):
            return [OrtValue(item, self.place).as_feed(None) for item in array] if isinstance(array, list) else array
        own = array.pool.device
        if own is device:
            return array
        if device is None or device.address_space != own.address_space:
            return self.numpy()
        if not self.is_exposed:
            with own.lock:
                self.contents = array.dense()
                own.fence()()
        return self.contents

    def receive(self, result: Any, device: Device | None, name: str) -> None:
        """Become a run's output. A copy into exposed memory is only queued on `device`."""
        tensor = self._tensor()
        if getattr(result, "shape", None) != tensor.shape or result.dtype != tensor.dtype:
            raise FeedError(f"output {name!r} is {_described(result)}, and is bound to {_described(tensor)}")
        if self.place == HOST:
            tensor[...] = on_host(result)
        elif self.is_exposed:
            assert device is not None
            store(device, tensor.span, result, stored=tensor.stored, name=name)
        else:
            self.contents = result

    def _tensor(self) -> Any:
        if not self.is_tensor():
            raise FeedError("this OrtValue holds no tensor")
        return self.contents

    def _exposed(self) -> DeviceArray:
        """Its contents in dense device memory, where they stay from now on."""
        tensor = self._tensor()
        if self.is_exposed:
            return tensor  # type: ignore[no-any-return]
        if self.place.kind != "cuda":
            raise BackendError(f"memory of the {self.place.kind} backend has no address; read it with numpy()")
        if isinstance(tensor, np.ndarray) or tensor.stored != tensor.dtype:
            tensor = _uploaded(self.numpy(), self.place)
        with tensor.pool.device.lock:
            array: DeviceArray = tensor.dense()
            array.pool.expose(array)
        array.origin = None  # others may write it, so it is no longer what a run left
        self.contents = array
        self.is_exposed = True
        return array

    def __repr__(self) -> str:
        return f"OrtValue({_described(self.contents)} on {self.place.kind})"


def _described(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}" if hasattr(array, "shape") else "no tensor"


def as_feeds(values: Collection[OrtValue], device: Device | None) -> list[Any]:
    """`as_feed` of each. A decoder has dozens, nearly always on the device already, which one test shows."""
    contents = list(map(_CONTENTS, values))
    pools: set[Any] = set(map(getattr, contents, repeat("pool"), repeat(None)))
    if list not in set(map(type, contents)) and all(pool is None or pool.device is device for pool in pools):
        return contents
    return [value.as_feed(device) for value in values]


def as_ort_value(value: Any) -> OrtValue:
    """One of onnxruntime's own is taken too."""
    if isinstance(value, OrtValue):
        return value
    if type(value).__name__ != "OrtValue":
        raise FeedError(f"an OrtValue is needed, not {type(value).__name__}; make one with ortvalue_from_numpy")
    return OrtValue.from_dlpack(value)
