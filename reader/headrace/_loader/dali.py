"""A loader as the source of an NVIDIA DALI pipeline."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from headrace._errors import HeadraceError, suggest


class _Batches(Protocol):
    @property
    def epoch(self) -> int: ...

    def set_epoch(self, epoch: int) -> None: ...

    def __iter__(self) -> Iterator[Any]: ...


class _Epochs:
    """Moves on by itself, since DALI starts the next epoch before the training loop could."""

    def __init__(self, batches: _Batches, names: Sequence[str]) -> None:
        self._batches, self._names = batches, names
        self._finished: int | None = None

    def __iter__(self) -> Iterator[list[Any]]:
        if self._finished == self._batches.epoch:
            self._batches.set_epoch(self._finished + 1)
        self._finished, epoch = None, self._batches.epoch
        for batch in self._batches:
            yield [_input(batch, name) for name in self._names]
        self._finished = epoch


def external_source(batches: _Batches, names: Sequence[str]) -> list[Any]:
    try:
        from nvidia.dali import fn
    except ImportError as error:
        raise HeadraceError(
            f"DALI cannot be imported ({error}). Install the build for your CUDA, such as "
            "nvidia-dali-cuda120."
        ) from error
    if not names or not all(isinstance(name, str) for name in names):
        raise HeadraceError("Name the outputs for DALI, as in dali_inputs('image', 'label').")
    return list(fn.external_source(_Epochs(batches, names), num_outputs=len(names), cycle="raise"))


def _input(batch: Any, name: str) -> Any:
    if name not in batch:
        raise HeadraceError(f"The batches have no {name!r}. {suggest(name, batch)}")
    # Sample by sample, since DALI does not take every kind of array as a whole batch.
    samples = [np.asarray(sample) for sample in batch[name]]
    if samples[0].dtype.kind == "U":
        raise HeadraceError(f"{name!r} is text, which DALI cannot hold. SELECT a number instead.")
    return samples
