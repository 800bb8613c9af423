"""The few array operations that preprocessing needs, in whichever framework the input belongs to.

No framework is imported here: an array of one can only exist once the caller has imported it.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Operations:
    """Does the operations in NumPy. `values` is the input as float32, unless it was float64."""

    def __init__(self, given: Any) -> None:
        array = np.asarray(given)
        if array.dtype.kind in "cOSUMm":
            raise not_real(array.dtype)
        wide = array.dtype.type is np.float64
        self.values: Any = array.astype(np.float64 if wide else np.float32, copy=False)

    @property
    def place(self) -> Hashable:
        """Name the framework, dtype and device. Inputs that agree on them share constants."""
        return type(self).__name__, str(self.values.dtype)

    def constant(self, array: NDArray[Any]) -> Any:
        return array.astype(self.values.dtype, copy=False)

    def reshape(self, array: Any, shape: Sequence[int]) -> Any:
        return array.reshape(shape)

    def transpose(self, array: Any, axes: Sequence[int]) -> Any:
        return array.transpose(axes)

    @property
    def rounds_products(self) -> bool:
        """Whether the framework is set to round float32 factors, and no call can opt out."""
        return False

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype)

    def matmul(self, left: Any, right: Any) -> Any:
        return left @ right

    def require_trailing(self, shape: tuple[int, ...]) -> None:
        if tuple(self.values.shape)[-len(shape) :] != shape:
            raise _wrong_shape(self.values.shape, shape)

    def like_input(self, array: Any) -> Any:
        return array.reshape(self.values.shape)


class _Jax(Operations):
    def __init__(self, given: Any) -> None:
        self._jax = sys.modules["jax"]
        if given.dtype.kind == "c":
            raise not_real(given.dtype)
        self.values = given if given.dtype == np.float64 else given.astype(np.float32)

    def constant(self, array: NDArray[Any]) -> Any:
        with self._jax.ensure_compile_time_eval():  # A tracer must not outlive its trace.
            return self._jax.numpy.asarray(super().constant(array))

    def matmul(self, left: Any, right: Any) -> Any:
        return self._jax.numpy.matmul(left, right, precision="highest")


class _Torch(Operations):
    def __init__(self, given: Any) -> None:
        self._torch = sys.modules["torch"]
        if given.is_complex():
            raise not_real(given.dtype)
        self.values = given if given.dtype == self._torch.float64 else given.float()

    @property
    def place(self) -> Hashable:
        return super().place, self.values.device

    def constant(self, array: NDArray[Any]) -> Any:
        with self._torch.inference_mode(False):  # Autograd would refuse it in a later call.
            return self._torch.tensor(array, dtype=self.values.dtype, device=self.values.device)

    def transpose(self, array: Any, axes: Sequence[int]) -> Any:
        return array.permute(*axes)

    @property
    def rounds_products(self) -> bool:
        torch = self._torch
        if self.values.dtype != torch.float32 or self.values.is_mps:  # It has only true float32.
            return False
        if torch.compiler.is_compiling():  # It cannot trace the call below.
            return bool(torch.backends.cuda.matmul.allow_tf32)
        try:
            return bool(torch.get_float32_matmul_precision() != "highest")
        except RuntimeError:  # It was lowered for a single backend, through `fp32_precision`.
            return True

    def cast(self, array: Any, dtype: str) -> Any:
        return array.to(getattr(self._torch, dtype))

    def matmul(self, left: Any, right: Any) -> Any:
        if left.is_meta:  # It has no autocast.
            return left @ right
        with self._torch.autocast(left.device.type, enabled=False):
            return left @ right


class _TensorFlow(Operations):
    def __init__(self, given: Any) -> None:
        self._tf = tf = sys.modules["tensorflow"]
        if given.dtype.is_complex or given.dtype == tf.string:
            raise not_real(given.dtype)
        dtype = tf.float64 if given.dtype == tf.float64 else tf.float32
        self.values = tf.cast(tf.convert_to_tensor(given), dtype)

    def constant(self, array: NDArray[Any]) -> Any:
        with self._tf.init_scope():  # Captured by graphs, and not copied into each of them.
            return self._tf.constant(array.astype(self.values.dtype.as_numpy_dtype, copy=False))

    def reshape(self, array: Any, shape: Sequence[int]) -> Any:
        return self._tf.reshape(array, shape)

    def transpose(self, array: Any, axes: Sequence[int]) -> Any:
        return self._tf.transpose(array, axes)

    @property
    def rounds_products(self) -> bool:
        config = self._tf.config
        options = config.optimizer.get_experimental_options()
        mixed = any(on for name, on in options.items() if name.startswith("auto_mixed_precision"))
        tf32 = config.experimental.tensor_float_32_execution_enabled()
        rounds = mixed or (tf32 and config.get_visible_devices("GPU"))
        return bool(rounds and self.values.dtype == self._tf.float32)

    def cast(self, array: Any, dtype: str) -> Any:
        return self._tf.cast(array, dtype)

    def require_trailing(self, shape: tuple[int, ...]) -> None:
        tf, known = self._tf, self.values.shape
        if known.rank is not None and not known[-len(shape) :].is_compatible_with(shape):
            raise _wrong_shape(known, shape)
        if known.rank is not None:
            self.values = tf.ensure_shape(self.values, [*known[: -len(shape)], *shape])
            return
        found = tf.shape(self.values)[-len(shape) :]
        check = tf.debugging.assert_equal(found, shape, f"The last axes must be {shape}")
        with tf.control_dependencies([check]):
            self.values = tf.identity(self.values)

    def like_input(self, array: Any) -> Any:
        result = self._tf.reshape(array, self._tf.shape(self.values))
        return self._tf.ensure_shape(result, self.values.shape)


def operations_for(given: Any) -> Operations:
    if isinstance(given, _class("keras", "Variable")):
        given = given.value
    if isinstance(given, _class("torch", "Tensor")):
        return _Torch(given)
    if isinstance(given, _class("jax", "Array")):
        return _Jax(given)
    if "tensorflow" in sys.modules and sys.modules["tensorflow"].is_tensor(given):
        return _TensorFlow(given)
    return Operations(given)


def on_host(given: Any) -> NDArray[Any]:
    if isinstance(given, _class("torch", "Tensor")):
        given = given.detach().cpu()
        if given.is_floating_point() and given.element_size() < 4:  # NumPy has no bfloat16.
            given = given.float()
    array = np.asarray(given)
    if array.dtype.kind in "cOSUMm":
        raise not_real(array.dtype)
    return array


class Constants:
    """Holds arrays, and copies them to each framework, dtype and device only once."""

    def __init__(self) -> None:
        self._held: dict[Hashable, list[Any]] = {}

    def get(
        self, ops: Operations, name: str, make: Callable[[], Sequence[NDArray[Any]]]
    ) -> list[Any]:
        key = name, ops.place
        if key not in self._held:
            self._held[key] = [ops.constant(array) for array in make()]
        return self._held[key]

    def __reduce__(self) -> tuple[type["Constants"], tuple[()]]:
        return Constants, ()  # A copy starts empty, so it needs no framework.


def not_real(dtype: object) -> TypeError:
    return TypeError(f"Images must be arrays of real numbers, got {dtype}")


def _class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def _wrong_shape(found: Any, wanted: tuple[int, ...]) -> ValueError:
    return ValueError(f"The last axes must be {wanted}, as in fitting, got shape {tuple(found)}")
