"""Work on its way to another machine, and its answer on the way back."""

import io
import pickle
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray import cloudpickle

_SHARED_BYTES = 2**18


class Packer:
    """A large array goes to Ray's object store once, however many parcels hold it.

    So a node fetches a Hessian's factor once, and all its workers read the one copy.
    """

    def __init__(self) -> None:
        self._stored: dict[int, tuple[weakref.ref, ray.ObjectRef]] = {}

    def pack(self, value: object) -> tuple[Any, ...]:
        """The arguments of `unpack`, once Ray has fetched them."""
        self._stored = {key: entry for key, entry in self._stored.items() if entry[0]() is not None}
        file = io.BytesIO()
        arrays: dict[ray.ObjectRef, int] = {}

        def place_of(array: np.ndarray) -> int:
            return arrays.setdefault(self._store(array), len(arrays))

        class Pickler(cloudpickle.CloudPickler):
            def reducer_override(self, part: Any) -> Any:
                if isinstance(part, Path):  # a worker has another current folder
                    return Path, (str(part.absolute()),)
                if isinstance(part, np.ndarray) and part.nbytes >= _SHARED_BYTES:
                    return _shared_array, (place_of(part),)
                return super().reducer_override(part)

        Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
        return file.getvalue(), *arrays

    def _store(self, array: np.ndarray) -> ray.ObjectRef:
        entry = self._stored.get(id(array))
        if entry is None or entry[0]() is not array:
            entry = self._stored[id(array)] = weakref.ref(array), ray.put(array)
        return entry[1]


def _shared_array(place: int) -> np.ndarray:
    raise pickle.UnpicklingError("a parcel must be opened by unpack")


def unpack(data: bytes, *arrays: np.ndarray) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return arrays.__getitem__ if found is _shared_array else found

    return Unpickler(io.BytesIO(data)).load()


def fetch(answer: ray.ObjectRef) -> Any:
    """Unlike `ray.get`, this lets through whatever a signal handler raises."""
    return answer.future().result()
