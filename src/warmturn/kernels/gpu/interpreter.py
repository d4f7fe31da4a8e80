"""Runs the kernels on the CPU, in Triton's interpreter (`TRITON_INTERPRET=1`).

The interpreter rounds otherwise than a GPU does, and says nothing of it. `mend_interpreter` makes
it round as one, so that what passes here says something about a GPU.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from warmturn.kernels.gpu.device import Launch, Stream, Target

_INSTRUCTION_DEPTH = 16  # A tensor core adds so many products to its sum, and then rounds.
_LOCK = threading.Lock()  # The interpreter keeps the running program's index in a global.


def interpret(launch: Launch) -> None:
    """Runs a kernel now, one program after another."""
    mend_interpreter()
    with _LOCK, np.errstate(all="ignore"):  # A lane that is masked off may hold anything.
        launch.kernel[launch.grid](**launch.arguments)


class ImmediateStream:
    """A `Stream` that does its work at once. It is also its own `Event`."""

    def launch(self, launch: Launch) -> None:
        interpret(launch)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def record(self) -> "ImmediateStream":
        return self

    def synchronize(self) -> None:
        """Nothing is ever pending."""

    def wait(self, event: object) -> None:
        """Nothing is ever pending."""

    def replay(self, graph: Callable[[Stream], None]) -> None:
        graph(self)


class InterpreterDevice:
    """The interpreter, as a `Device`."""

    def __init__(self) -> None:
        self.torch_device = torch.device("cpu")
        self.target = Target("interpreter", 1 << 20)
        self.compute: Stream = ImmediateStream()

    def new_stream(self) -> Stream:
        return ImmediateStream()

    def pinned(self, size_bytes: int) -> Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8)

    def capture(self, enqueue: Callable[[Stream], None]) -> Any:
        return enqueue


@cache
def mend_interpreter() -> None:
    """Changes Triton's interpreter for the whole process."""
    builder = interpreter.interpreter_builder
    builder.__class__ = _Builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    patch_language = interpreter._patch_lang
    patched_modules = set()

    def patch_once(function: Any) -> Any:
        """Triton patches its language anew for each call of a function, which is most of the
        time that a small kernel takes."""
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            patch_language(function)
            # In Triton 3.6, a loop with a bound that is known only at run time fails without this.
            tl.tensor.__index__ = lambda tensor: int(tensor.handle.data.item())
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
    numpy_dtype = cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: numpy_dtype(
        tl.uint64 if kind.scalar.is_ptr() else kind.scalar
    )
    # A loop's variable is a plain int here, and Triton's constants lack this one operator.
    tl.constexpr.__rmod__ = lambda constant, other: other % constant.value


class _Builder(InterpreterBuilder):  # type: ignore[misc]
    """Triton holds a bfloat16 as a uint16, and would compute with that integer."""

    def cast_impl(self, source: TensorHandle, to: Any) -> TensorHandle:
        """Rounds to the nearest bfloat16, where Triton would truncate."""
        values = _values(source)
        if to.scalar == tl.bfloat16:
            rounded = torch.from_numpy(values.astype(np.float32)).bfloat16()
            return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        return TensorHandle(values.astype(interpreter._get_np_dtype(to)), to.scalar)

    def binary_op(self, left: TensorHandle, right: TensorHandle, op: Any) -> TensorHandle:
        if left.dtype.name == "bf16":
            raise TypeError("the interpreter cannot compute in bfloat16: convert to float32 first")
        return super().binary_op(left, right, op)

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        """Does not round the product."""
        exact = _values(x).astype(np.float64) * _values(y) + _values(z)
        return TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    def create_dot(self, a: TensorHandle, b: TensorHandle, c: TensorHandle, *_: Any) -> Any:
        """Adds in one order for every shape, which numpy's float32 product does not."""
        left = _values(a).astype(np.float64)
        right = _values(b).astype(np.float64)
        total = c.data
        for start in range(0, len(right), _INSTRUCTION_DEPTH):
            part = slice(start, start + _INSTRUCTION_DEPTH)
            total = (total + left[:, part] @ right[part]).astype(np.float32)
        return TensorHandle(total, c.dtype.scalar)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
        """A lane that is masked off, and has no `other`, gets all bits set, and not zero."""
        if other is None:
            dtype = pointers.get_element_ty()
            junk = np.empty(pointers.data.shape, interpreter._get_np_dtype(dtype))
            junk.view(np.uint8).fill(0xFF)
            other = TensorHandle(junk, dtype)
        return super().create_masked_load(pointers, mask, other, *rest)


def _values(handle: TensorHandle) -> NDArray[Any]:
    values: NDArray[Any] = handle.data
    if handle.dtype.scalar == tl.bfloat16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values
