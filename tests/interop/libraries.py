"""NumPy, torch, JAX and Arrow behind one interface, used as docs/exchange.md tells users to."""

import numpy as np

import storage_core as sc
from tests.support.parts import need_module

need_module("ml_dtypes")
jax = need_module("jax")
pa = need_module("pyarrow")
torch = need_module("torch")


class NumPy:
    take = staticmethod(np.asarray)
    make = staticmethod(np.copy)

    def address(self, array):
        return array.ctypes.data

    def dtype(self, array):
        return array.dtype.name


class Torch:
    take = staticmethod(torch.from_dlpack)

    def make(self, values):
        return torch.tensor(values.tolist(), dtype=getattr(torch, values.dtype.name))

    def address(self, array):
        return array.data_ptr()

    def dtype(self, array):
        return str(array.dtype).removeprefix("torch.")


class JAX(NumPy):
    take = staticmethod(jax.numpy.from_dlpack)

    def make(self, values):
        with jax.enable_x64():
            return jax.device_put(values.copy(), jax.devices("cpu")[0])

    def address(self, array):
        return array.unsafe_buffer_pointer()


class Arrow:
    def take(self, data):
        return pa.array(data.numpy())

    def make(self, values):
        return pa.array(values.copy())

    def address(self, array):
        return array.buffers()[1].address

    def dtype(self, array):
        return array.to_numpy(zero_copy_only=False).dtype.name


LIBRARIES = {"NumPy": NumPy(), "torch": Torch(), "JAX": JAX(), "Arrow": Arrow()}


def address_of(data: sc.Storage | sc.Tensor) -> int:
    return data.numpy().ctypes.data
