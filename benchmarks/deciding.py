"""Measurements of planning, each for a process of its own."""

import resource
import shutil
import time

import numpy as np
import psutil

from benchmarks import field


def generate_index(size):
    from benchmarks import indexes

    indexes.prepare(size)
    return {}


def cold_query(size):
    """Opening and planning, in a process that has only loaded the libraries."""
    import headrace
    from benchmarks import indexes

    window = dict(zip(field.DIMS, field.BLOCK, strict=True))
    headrace.open(field.FOLDER / "tenth").query(indexes.CONDITION, window)
    read = psutil.Process().io_counters
    began, before = time.perf_counter(), read().read_chars
    ds = headrace.open(indexes.path(size))
    assert ds.sizes
    opened = {"open_seconds": time.perf_counter() - began, "open_bytes": read().read_chars - before}
    found = ds.query(indexes.CONDITION, window)
    seconds, size_read = time.perf_counter() - began, read().read_chars - before
    starts = np.column_stack(found.to_arrow().columns)
    np.testing.assert_array_equal(starts, indexes.matching_blocks(size) * field.BLOCK)
    return {"seconds": seconds, "bytes": size_read, **opened}


def duckdb_filter(size):
    """The same answer from the block rows. DuckDB may skip row groups by their own statistics."""
    import duckdb
    from deltalake import DeltaTable

    from benchmarks import indexes

    DeltaTable(field.FOLDER / "tenth/index").file_uris()
    connection, began = duckdb.connect(), time.perf_counter()
    files = DeltaTable(indexes.path(size) / "index").file_uris()
    sql = "SELECT segment, start FROM read_parquet($files) WHERE level = 0 AND max > 390"
    assert len(connection.execute(sql, {"files": files}).fetchall()) == indexes.MATCHES
    return {"seconds": time.perf_counter() - began}


def billion_windows(sql):
    import headrace

    began = time.perf_counter()
    window = {"time": 4, "lat": 64, "lon": 64}
    found = headrace.open(field.FOLDER / "full").query(sql, window, stride=dict.fromkeys(window, 1))
    planned = time.perf_counter() - began
    batch = next(iter(found.to_numpy(32, shuffle=True)))
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    truth = field.window(batch["_origin"][0].tolist(), window.values())
    np.testing.assert_array_equal(batch["v"][0], truth)
    return {"windows": len(found), "planned": planned, "seconds": seconds, "peak": peak * 1024}


def tiles(source="ingest"):
    """Bytes read to decide, with and without tiles, for thresholds that a tenth of windows pass."""
    import headrace

    window, result = {"time": 4, "lat": 225, "lon": 225}, {}
    for name, options in {"tiles": {}, "none": {"tile": False}}.items():
        target = field.FOLDER / "written-tiles"
        shutil.rmtree(target, ignore_errors=True)
        field.write_headrace(field.FOLDER / f"{source}.nc", target, **options)
        ds = headrace.open(target)
        every = ds.query("SELECT max(v) AS max, mean(v) AS mean FROM windows", window).to_arrow()
        for function in ("max", "mean"):
            values = np.asarray(every[function])
            threshold = float(np.quantile(values, 0.9, method="nearest")) + 1e-3
            found = ds.query(f"{function}(v) > {threshold}", window)
            assert len(found) == (values > threshold).sum()
            result[f"{function}_{name}"] = found._plan.outcome.report.block_bytes
        size = sum(path.stat().st_size for path in (target / "index").rglob("*.*"))
        result[f"index_{name}"] = size / (field.SOURCES[source] * field.STEP_BYTES)
        shutil.rmtree(target)
    return result
