import itertools
import warnings

import netCDF4
import numpy as np
import pytest

import headrace
from headrace_indexing import ingest
from tests.files import origins, read_by_the_format_doc, read_netcdf
from tests.servers import ROOT

BLOCKS = [None, (4, 8, 8), (7, 5, 13), (1, 37, 49), (240, 3, 3)]
DIMS = ("time", "latitude", "longitude")
SHARED = ROOT.parent / "shared/data"


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize(
    ("file", "name", "threshold", "window", "matches", "total"),
    [
        ("A1B_north_america.nc", "air_temperature", 304, (4, 8, 8), 26, 1440),
        ("E1_north_america.nc", "air_temperature", 304, (4, 8, 8), 0, 1440),
        ("ostia_monthly.nc", "surface_temperature", 303.65, (1, 18, 18), 37, 1296),
    ],
)
def test_climate_runs(samples, tmp_path, block, file, name, threshold, window, matches, total):
    ingest(samples / file, tmp_path / "ds", block=block and dict(zip(DIMS, block, strict=True)))
    ds, truth = headrace.open(tmp_path / "ds"), read_netcdf(samples / file, name)
    hot = ds.query(f"max({name}) > {threshold}", window=dict(zip(DIMS, window, strict=True)))

    corners = itertools.product(
        *(range(0, n - w + 1, w) for n, w in zip(truth.shape, window, strict=True))
    )
    cut = {
        at: truth[tuple(slice(a, a + w) for a, w in zip(at, window, strict=True))] for at in corners
    }
    expected = [at for at, cells in cut.items() if (cells > threshold).any()]
    assert (len(hot), len(expected), len(cut)) == (matches, matches, total)
    assert f"Selected {matches} of {total:,} windows" in hot.explain()
    np.testing.assert_array_equal(ds[name].read(), truth, strict=True)
    if not matches:
        assert f"`max({name}) > 304` ruled out all 1,440" in hot.explain()
        return
    batches = list(hot.to_torch(batch_size=8, shuffle=True))
    assert sorted(origins(batches)) == expected
    for batch in batches:
        for at, tensor in zip(origins([batch]), batch[name], strict=True):
            np.testing.assert_array_equal(tensor.numpy(), cut[at], strict=True)


def test_files_whose_real_time_is_an_auxiliary_coordinate(samples, tmp_path):
    files = sorted((samples / "NEMO").glob("*.nc"))
    result = ingest(files[::-1], tmp_path / "ds")
    ds = headrace.open(tmp_path / "ds")

    assert result.added == [str(file) for file in files]
    assert ds.variables == ("tos",)
    truth = np.concatenate([read_netcdf(file, "tos") for file in files])
    np.testing.assert_array_equal(ds["tos"].read(), truth)
    np.testing.assert_array_equal(read_by_the_format_doc(tmp_path / "ds", "tos"), truth)
    np.testing.assert_array_equal(ds.coords["nav_lat"], read_netcdf(files[0], "nav_lat"))
    assert len(ds.query("month(time_centered) = 2", window={"time_counter": 1})) == 1


@pytest.mark.skipif(
    not SHARED.exists(), reason="the public sample files are not beside the checkout"
)
@pytest.mark.parametrize(
    "source",
    ["air_temperature_small.nc", "fice.nc", "b003_TS_200-299.nc", "nc4uvt.nc", "mpi_esm_ta_series"],
)
def test_public_netcdf_files(tmp_path, source):
    with warnings.catch_warnings(action="ignore", category=headrace.HeadraceWarning):
        result = ingest(SHARED / "netcdf" / source, tmp_path / "ds")
    ds = headrace.open(tmp_path / "ds")
    for name in ds.variables:
        parts = [read_netcdf(file, name) for file in result.added]
        truth = np.concatenate(parts) if result.along in ds[name].dims else parts[0]
        np.testing.assert_array_equal(ds[name].read(), truth.astype(ds[name].dtype))
    with netCDF4.Dataset(result.added[0]) as file:
        assert all(ds[name].dims == file[name].dimensions for name in ds.variables)
