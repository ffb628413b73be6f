"""Measurements of views beside TensorStore, and of checkpoints beside PyTorch's fsspec storage."""

import asyncio
import time
import uuid
import warnings

import numpy as np

from benchmarks import field, readers

PATCHES, PATCH = 1000, (1, 100, 100)
# 403 MB each, and not on the edges of blocks.
SLICES = [np.s_[first : first + 128, 30:730, 100:1225] for first in (2, 301, 602, 903, 1201, 1502)]
# A transformer of 2.0 GB: 32 layers of this width in float32, or 64 in bfloat16.
WIDTH = 1144


def patches_of(seed):
    corners = np.random.default_rng(seed).integers(0, np.subtract(field.SHAPE, PATCH), (PATCHES, 3))
    return [tuple(map(slice, low.tolist(), (low + PATCH).tolist())) for low in corners]


def headrace_reader(url):
    import headrace

    view = headrace.open(f"{url}/full")["v"]

    async def together(boxes):
        found = await asyncio.gather(*(view[box].read_async() for box in boxes))
        results.append(found)

    # Not returned, since `asyncio.run` takes the repr of a result.
    results = []
    return lambda boxes: (
        [view[boxes[0]].read()]
        if len(boxes) == 1
        else asyncio.run(together(boxes)) or results.pop()
    )


def tensorstore_reader(url, cache_mb, requests, batch):
    import tensorstore as ts

    store = readers.open_tensorstore(url, cache_mb, requests)

    def read(boxes):
        together = ts.Batch() if batch else None
        reads = [store[box].read(batch=together) for box in boxes]
        if batch:
            together.submit()
        return [one.result() for one in reads]

    return read


def reading(url, workload, **tensorstore):
    """The median seconds of five rounds of new cells, after one to warm up."""
    read = tensorstore_reader(url, **tensorstore) if tensorstore else headrace_reader(url)
    rounds = [patches_of(seed) for seed in range(len(SLICES))]
    if workload == "slices":
        rounds = [[box] for box in SLICES]
    seconds = []
    for boxes in rounds:
        began = time.perf_counter()
        found = read(boxes)
        seconds.append(time.perf_counter() - began)
        if len(seconds) > 1:
            steps, *rest = boxes[-1]
            np.testing.assert_array_equal(found[-1][-1], field.step(steps.stop - 1)[*rest])
        del found
    return {"seconds": float(np.median(seconds[1:]))}


def model_state(dtype, make):
    import torch

    dtype = getattr(torch, dtype)
    shapes = {
        "qkv": (3, 1),
        "out": (1, 1),
        "up": (4, 1),
        "down": (1, 4),
        "norm1": (1,),
        "norm2": (1,),
    }
    return {
        f"layers.{layer}.{name}": make([WIDTH * n for n in shape]).to(dtype)
        for layer in range(128 // dtype.itemsize)
        for name, shape in shapes.items()
    }


def checkpoint(storage_options, dtype, threads=None):
    """Seconds to save a step into a new place, and to load it. `threads` is for PyTorch's."""
    import s3fs
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

    from headrace_indexing.checkpoint import CheckpointReader, CheckpointWriter

    def round_trip(state, into):
        url, began = f"s3://bucket/{uuid.uuid4().hex}", time.perf_counter()
        if threads:
            writer = FsspecWriter(url, thread_count=threads, sync_files=False, **storage_options)
        else:
            writer = CheckpointWriter(url, storage_options=storage_options)
        dcp.save(state, storage_writer=writer)
        saved = time.perf_counter()
        if threads:
            reader = FsspecReader(url, **storage_options)
        else:
            reader = CheckpointReader(url, storage_options=storage_options)
        dcp.load(into, storage_reader=reader)
        seconds = {"save": saved - began, "load": time.perf_counter() - saved}
        assert all(torch.equal(state[name], into[name]) for name in state)
        s3fs.S3FileSystem(**storage_options).rm(url, recursive=True)
        return seconds

    warnings.filterwarnings("ignore", "torch.distributed is")
    round_trip({"warm": torch.randn(9)}, {"warm": torch.zeros(9)})
    state = model_state(dtype, lambda shape: torch.randn(shape) * 0.02)
    return round_trip(state, model_state(dtype, torch.zeros))
