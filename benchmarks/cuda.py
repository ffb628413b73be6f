"""The CUDA path, from local disk: `python -m benchmarks.cuda`. It needs a GPU, h5py and 5 GB."""

import itertools
import tempfile
import time
from pathlib import Path

import h5py
import torch

from benchmarks import field, readers

STEPS = 384
SECONDS = 10


def batches_a_second(stream, step):
    for length in (1, SECONDS):
        began, count = time.perf_counter(), 0
        while time.perf_counter() - began < length:
            step(next(stream))
            count += 1
    return count / (time.perf_counter() - began)


def main():
    weights = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)

    def train(batch):
        (batch.mean() + (weights @ weights @ weights)[0, 0]).item()

    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(Path(folder, "field.h5"), "w") as file:
            stored = file.create_dataset("v", (STEPS, *field.SHAPE[1:]), "f4")
            for axis, dim in zip(stored.dims, field.DIMS, strict=True):
                axis.label = dim
            for at in range(STEPS):
                stored[at] = field.step(at)
        field.write_headrace(Path(folder, "field.h5"), Path(folder, "dataset"))
        selection = readers.select(Path(folder, "dataset"), "blocks")

        def stream(**options):
            batches = selection.to_torch(readers.BATCH, shuffle=True, **options)
            return (batch for _, batch in readers.headrace_batches(batches))

        resident = next(stream(device="cuda"))
        print(torch.cuda.get_device_name())
        for name, batches, step in (
            ("to the host, no step", stream(), id),
            ("device='cuda', no step", stream(device="cuda"), id),
            ("a step on a batch that is already there", itertools.repeat(resident), train),
            ("a step, with device='cuda'", stream(device="cuda"), train),
            ("a step, with batch.cuda() in the loop", stream(), lambda batch: train(batch.cuda())),
        ):
            rate = batches_a_second(batches, step)
            print(f"{name}: {rate:.0f} batches/s, {rate * resident.nbytes / 1e6:,.0f} MB/s")


if __name__ == "__main__":
    main()
