"""Notices that the weights of a running vLLM have changed, which vLLM tells no connector."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

import torch

_SAMPLE_BYTES = 256  # from each of a tensor's start, middle and end


def find_model() -> torch.nn.Module | None:
    """The model of the runner that is calling the connector. vLLM passes it in no argument."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        get_model = getattr(frame.f_locals.get("self"), "get_model", None)
        if get_model and isinstance(model := get_model(), torch.nn.Module):
            return model
    return None


class WeightsWatcher:
    """Detects a change of weights, through the model's `load_weights` or a write to its tensors.

    A sample of every tensor is compared before each lookup and store. All of their bytes are
    compared after a reset of vLLM's prefix cache, which has to follow any change for the sake of
    that cache. Without a model to look at, every reset counts as a change.
    """

    def __init__(self, model: torch.nn.Module | None, moves_experts: bool = False):
        """`moves_experts` says that vLLM's expert load balancer is on. It moves expert weights
        without changing the model's output, so those tensors are not watched."""
        self._model = model
        self._moves_experts = moves_experts
        self._has_loaded = False
        self._is_after_reset = False
        self._awaits_reset = False  # vLLM's own cache may still hold state of the old weights
        if model is not None and hasattr(model, "load_weights"):
            model.load_weights = self._noting(model.load_weights)  # type: ignore[arg-type, assignment]
        self._locate()
        self._sample = self._read_sample()
        self._sums = self._read_sums()

    def note_reset(self) -> None:
        self._is_after_reset = True

    def have_changed(self) -> bool:
        """Whether the weights have changed since the last call."""
        is_after_reset = self._is_after_reset
        self._is_after_reset = False
        has_loaded = self._has_loaded
        self._has_loaded = False
        if has_loaded or is_after_reset or self._read_addresses() != self._addresses:
            self._locate()
        sample = self._read_sample()
        if not (has_loaded or is_after_reset or sample != self._sample):
            return False
        sums = self._read_sums()
        is_doubtful = is_after_reset and (self._awaits_reset or not sums)
        has_changed = has_loaded or is_doubtful or (sample, sums) != (self._sample, self._sums)
        self._sample = sample
        self._sums = sums
        self._awaits_reset = not is_after_reset
        return has_changed

    def _noting(self, load_weights: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `load_weights` to note each call, since some kernels keep their weights packed
        where no parameter shows them."""

        @wraps(load_weights)
        def noted(*arguments: Any, **options: Any) -> Any:
            try:
                return load_weights(*arguments, **options)
            finally:
                self._has_loaded = True

        return noted

    def _locate(self) -> None:
        """Finds the bytes of each parameter, by its device."""
        named = self._model.named_parameters() if self._model is not None else ()
        found = []
        for name, parameter in named:
            if parameter.is_meta or (self._moves_experts and "experts" in name):
                continue
            with suppress(RuntimeError):  # a quantised subclass may have no storage of its own
                raw = torch.empty(0, dtype=torch.uint8, device=parameter.device)
                found.append(
                    (parameter, parameter.data_ptr(), raw.set_(parameter.untyped_storage()))
                )
        # Offloaded layers take turns in one buffer.
        sharers = Counter(address for _, address, _ in found)
        found = [each for each in found if sharers[each[1]] == 1 and len(each[2])]
        self._parameters = [parameter for parameter, _, _ in found]
        self._addresses = self._read_addresses()
        self._bytes: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
        for _, _, raw in found:
            self._bytes[raw.device].append(raw)
        self._sampled = [
            [
                part[:_SAMPLE_BYTES]
                for raw in each
                for part in (raw, raw[len(raw) // 2 :], raw[-_SAMPLE_BYTES:])
            ]
            for each in self._bytes.values()
        ]

    def _read_addresses(self) -> list[int]:
        return [parameter.data_ptr() for parameter in self._parameters]

    def _read_sample(self) -> list[bytes]:
        return [torch.cat(parts).cpu().numpy().tobytes() for parts in self._sampled]

    def _read_sums(self) -> list[list[int]]:
        """Sums each tensor as 64-bit words, which needs no copy. Bytes left over are in the
        sample."""
        return [
            torch.stack([raw[: len(raw) // 8 * 8].view(torch.int64).sum() for raw in each]).tolist()
            for each in self._bytes.values()
        ]
