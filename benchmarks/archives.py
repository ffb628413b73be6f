"""Measurements of sources in place, and of archives of many files."""

import shutil
import time

import numpy as np

from benchmarks import field, readers
from benchmarks.field import BLOCK, DIMS, FOLDER, SHAPE
from benchmarks.measure import steady

ARCHIVES = FOLDER / "archives"
NETCDF_STEPS = field.SOURCES["ingest"]
# By the name of the dataset that indexes each.
SOURCES = {
    "sharded": FOLDER / "full.zarr",
    "unsharded": ARCHIVES / "unsharded/full.zarr",
    "netcdf": ARCHIVES / "deflated.nc",
}
FILE_COUNTS = (1_000, 10_000)


def prepare(kind):
    """Write a source if it is not there, and index it. Returns MB/s of values indexed."""
    from headrace_indexing import ingest

    source, dataset = SOURCES[kind], ARCHIVES / f"{kind}-index"
    if not source.exists():
        source.parent.mkdir(parents=True, exist_ok=True)
        partial = source.with_suffix(".partial")
        if kind == "netcdf":
            _write_deflated(partial)
        else:
            field.write_zarr(FOLDER / "full.nc", partial, shard=False)
        partial.rename(source)
    shutil.rmtree(dataset, ignore_errors=True)
    field.warm(source)
    began = time.perf_counter()
    size = ingest(source, dataset, in_place=True).plan["v"]["bytes"]
    return {"rate": size / (time.perf_counter() - began) / 1e6}


def _write_deflated(path):
    import netCDF4

    with netCDF4.Dataset(path, "w") as file:
        for dim, size in zip(DIMS, (NETCDF_STEPS, *SHAPE[1:]), strict=True):
            file.createDimension(dim, size)
        # netCDF's default level and shuffle.
        variable = file.createVariable("v", "f4", DIMS, zlib=True, chunksizes=BLOCK)
        for first in range(0, NETCDF_STEPS, BLOCK[0]):
            variable[first : first + BLOCK[0]] = field.window((first, 0, 0), (BLOCK[0], *SHAPE[1:]))


def headrace(url, kind, seconds):
    import headrace

    # The server's port differs from run to run, so the sources were indexed by their paths.
    ds = headrace.open(f"{url}/archives/{kind}-index", allow={FOLDER: url})
    selection = ds.query(window=dict(zip(DIMS, BLOCK, strict=True)))
    batches = selection.to_torch(readers.BATCH, shuffle=True)
    return steady(readers.headrace_batches(batches), seconds, "blocks") | batches.metrics()


def xarray(url, seconds, engine, workers):
    """A window is one chunk, so it costs one request once the file's index of chunks is cached."""
    import fsspec
    import torch
    import xarray as xr

    url = f"{url}/archives/deflated.nc"

    class Windows(torch.utils.data.Dataset):
        variable = None

        def __len__(self):
            return len(origins)

        def __getitem__(self, number):
            if self.variable is None:
                by_fsspec = engine == "h5netcdf"
                file = (
                    fsspec.open(url, cache_type="none").open() if by_fsspec else f"{url}#mode=bytes"
                )
                self.variable = xr.open_dataset(file, engine=engine, cache=False)["v"].variable
            return origins[number], self.variable[
                tuple(map(slice, origins[number], origins[number] + BLOCK))
            ].values

    origins = readers.every_origin("blocks")
    origins = origins[origins[:, 0] < NETCDF_STEPS]
    loader = torch.utils.data.DataLoader(
        Windows(), readers.BATCH, shuffle=True, num_workers=workers, persistent_workers=True
    )

    def batches():
        while True:
            yield from loader

    # Until every worker has the index of chunks, which takes it some hundreds of requests.
    stream = batches()
    for _ in range(8 * workers):
        next(stream)
    return steady(stream, seconds, "blocks")


def small_files(count, in_place):
    """Seconds for NetCDF 4 files of one step of 32 x 32, with starting the workers counted in."""
    import netCDF4

    import headrace
    from headrace_indexing import ingest

    folder, dataset = ARCHIVES / f"{count}-files", ARCHIVES / "written"
    values = np.random.default_rng(0).random((count, 32, 32), "f4")
    folder.mkdir(parents=True, exist_ok=True)
    for step in range(len(list(folder.iterdir())), count):
        with netCDF4.Dataset(folder / f"{step}.nc", "w") as file:
            for dim, labels in zip(DIMS, ([step], range(32), range(32)), strict=True):
                file.createDimension(dim, len(labels))
                file.createVariable(dim, "f8", [dim])[:] = list(labels)
            file["time"].units = "hours since 2000-01-01"
            file.createVariable("v", "f4", DIMS, zlib=True)[0] = values[step]
    shutil.rmtree(dataset, ignore_errors=True)
    field.warm(folder)
    began = time.perf_counter()
    ingest(folder, dataset, in_place=in_place)
    seconds = time.perf_counter() - began
    np.testing.assert_array_equal(headrace.open(dataset, allow=folder)["v"].read(), values)
    shutil.rmtree(dataset)
    return {"seconds": seconds}
