"""What it takes to write arithmetic once, for NumPy arrays and for torch tensors on any device.

Such code keeps to the array API standard, under the name `xp`.
"""

from typing import Any

import numpy as np

Array = Any  # a NumPy array or a torch tensor


def namespace(x: Array) -> Any:
    if isinstance(x, np.ndarray):
        return np
    from array_api_compat import array_namespace

    return array_namespace(x)


def beside(x: Array, values: np.ndarray) -> Array:
    """The values, where `x` is. Some devices have no float64, so those get float32."""
    if isinstance(x, np.ndarray):
        return values
    own = np.array(values, np.float32 if values.dtype == np.float64 else None, order="C")
    return namespace(x).asarray(own).to(x.device)


def on_host(x: Array) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.cpu().numpy()


def fill(target: Array, values: Array) -> None:
    """From wherever the values are, with no copy on the way."""
    target[...] = namespace(target).asarray(values) if isinstance(values, np.ndarray) else values


def cast(x: Array, dtype: str) -> Array:
    xp = namespace(x)
    return xp.astype(x, getattr(xp, dtype))


def copied(x: Array) -> Array:
    return x.copy() if isinstance(x, np.ndarray) else x.clone()


def contiguous(x: Array) -> Array:
    """torch's own leaves any stride on an axis of one element, and then refuses to view the bytes."""
    if isinstance(x, np.ndarray):
        return np.ascontiguousarray(x)
    return x if x.is_contiguous() and x.stride(-1) == 1 else x.new_empty(x.shape).copy_(x)


def look_up(table: np.ndarray, indices: Array) -> Array:
    """torch would take bytes for a mask."""
    return table[indices] if isinstance(indices, np.ndarray) else beside(indices, table)[indices.int()]
