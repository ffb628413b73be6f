"""Any query selects what a window-by-window NumPy scan selects."""

import itertools
import operator
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import headrace
from headrace_indexing import ingest
from tests.files import origins, starts, write_netcdf

COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
FUNCTIONS = ["max", "min", "mean", "sum", "std", "count", "valid_fraction"]
ARITHMETIC = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}
NODATA = 99


@dataclass
class Data:
    sizes: dict
    # By name: (dims, values).
    variables: dict
    labels: dict

    def cut(self, name, positions):
        dims, values = self.variables[name]
        return values[np.ix_(*(positions[dim] for dim in dims))]


def random_values(rng, shape, dtype):
    kind = np.dtype(dtype).kind
    if kind == "f":
        values = (
            rng.normal(size=shape) * rng.choice([1e-3, 1, 1e6]) + rng.choice([0, 280])
        ).astype(dtype)
        specials = [np.nan, np.nan, np.inf, -np.inf, 0.0, -0.0, 0.1]
    else:
        base = 2**53 - 2 if np.dtype(dtype).itemsize == 8 and rng.random() < 0.7 else 0
        values = rng.integers(0, 6, shape).astype(dtype) + np.dtype(dtype).type(base)
        specials = [NODATA, NODATA, 0, np.iinfo(dtype).max, np.iinfo(dtype).min]
    for _ in range(rng.integers(0, 5)):
        corners = np.sort(rng.integers(0, np.add(shape, 1), (2, len(shape))), axis=0)
        values[tuple(map(slice, *corners))] = specials[rng.integers(len(specials))]
    for _ in range(rng.integers(0, 4)):
        values[tuple(rng.integers(0, shape))] = specials[rng.integers(len(specials))]
    return values


@st.composite
def datasets(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    dims = ["a", "b", "c", "d"][: draw(st.integers(1, 4))]
    sizes = {dim: int(rng.integers(1, [150, 25, 11, 6][len(dims) - 1])) for dim in dims}
    kinds = st.sampled_from(["f4", "f4", "f8", "i2", "u1", "i8", "u8"])
    shapes = {"u": dims, "v": draw(st.permutations(dims))}
    if len(dims) > 1:
        shapes["static"] = dims[1:]
    variables = {
        name: (own, random_values(rng, [sizes[dim] for dim in own], draw(kinds)))
        for name, own in shapes.items()
    }
    labels = {dim: np.arange(size) for dim, size in sizes.items()}
    labels["a"] = np.arange(sizes["a"]) * 0.1
    if "b" in sizes:
        labels["b"] = (10 - 0.7 * np.arange(sizes["b"])).astype("f4")
    return Data(sizes, variables, labels)


def store(data, folder, block, splits, append):
    files = []
    for first, last in itertools.pairwise(sorted({0, *splits, data.sizes["a"]})):
        part = {"a": ("a", data.labels["a"][first:last])}
        if "b" in data.sizes:
            part["b"] = ("b", data.labels["b"])
        for name, (dims, values) in data.variables.items():
            own = values.take(range(first, last), dims.index("a")) if "a" in dims else values
            marker = np.nan if values.dtype.kind == "f" else NODATA
            part[name] = (" ".join(dims), own, {"_FillValue": values.dtype.type(marker)})
        files.append(write_netcdf(folder / f"{first}.nc", **part))
    for sources in [[file] for file in files] if append else [files]:
        ingest(sources, folder / "ds", block=block, along="a")
    return headrace.open(folder / "ds")


def valid(cells):
    return cells[~np.isnan(cells)] if cells.dtype.kind == "f" else cells[cells != NODATA]


def aggregate(function, cells):
    left = valid(cells)
    if function in ("count", "valid_fraction"):
        return left.size if function == "count" else left.size / cells.size
    if not left.size:
        return None
    with np.errstate(all="ignore"):
        value = getattr(np, function)(left if function in ("min", "max") else left.astype("f8"))
    return None if np.isnan(value) else value


def scalar(term, data, positions):
    """Terms are ("agg", function, variable), ("end", function, dim) or (operator, term, term)."""
    if term[0] == "agg":
        return aggregate(term[1], data.cut(term[2], positions))
    if term[0] == "end":
        return getattr(np, term[1])(data.labels[term[2]][positions[term[2]]])
    left, right = (scalar(side, data, positions) for side in term[1:])
    if left is None or right is None:
        return None
    with np.errstate(all="ignore"):
        value = ARITHMETIC[term[0]](np.float64(left), np.float64(right))
    return None if np.isnan(value) else value


def compare(op, value, literal):
    if getattr(value, "dtype", None) == np.float32:
        with np.errstate(over="ignore"):
            return COMPARISONS[op](value, np.float32(literal))
    exact = value.astype(object) if isinstance(value, np.ndarray) else np.asarray(value).item()
    return COMPARISONS[op](exact, literal)


def without_not(node, negate=False):
    """NOT pushed to the leaves, and nested ANDs and ORs flattened."""
    if node[0] == "not":
        return without_not(node[1], not negate)
    if node[0] not in ("and", "or"):
        return (*node, negate)
    op = {"and": "or", "or": "and"}[node[0]] if negate else node[0]
    parts = [without_not(part, negate) for part in node[1]]
    return op, [inner for part in parts for inner in (part[1] if part[0] == op else [part])]


def bare_dims(node):
    """The dimensions of a part that names only coordinates, or else None."""
    if node[0] in ("and", "or"):
        parts = [bare_dims(part) for part in node[1]]
        return None if None in parts else set().union(*parts)
    if node[0] == "coord":
        return {node[1]}
    return set() if uses_only_coordinates(node[1]) else None


def uses_only_coordinates(term):
    return term[0] == "end" or (term[0] != "agg" and all(map(uses_only_coordinates, term[1:])))


def at_each_position(node, data, positions):
    if node[0] in ("and", "or"):
        parts = np.broadcast_arrays(*(at_each_position(p, data, positions) for p in node[1]))
        return (np.all if node[0] == "and" else np.any)(parts, axis=0)
    if node[0] != "coord":
        return np.array(holds_leaf(node, data, positions))
    _, dim, op, literal, negate = node
    shape = [-1 if other == dim else 1 for other in data.sizes]
    return (
        compare(op, data.labels[dim][positions[dim]], literal).astype(bool).reshape(shape) ^ negate
    )


def holds_leaf(node, data, positions):
    value, negate = scalar(node[1], data, positions), node[-1]
    if node[0] == "null":
        return (value is None) ^ negate
    if value is None:
        return False
    if node[0] == "in":
        return any(compare("=", value, literal) for literal in node[2]) ^ negate
    return bool(compare(node[2], value, node[3])) ^ negate


def holds(node, data, positions):
    if bare_dims(node) is not None:
        return bool(at_each_position(node, data, positions).all())
    if node[0] not in ("and", "or"):
        return holds_leaf(node, data, positions)
    parts = [part for part in node[1] if bare_dims(part) is None]
    if coordinates := [part for part in node[1] if bare_dims(part) is not None]:
        parts.append((node[0], coordinates))
    return (all if node[0] == "and" else any)(holds(part, data, positions) for part in parts)


def has_scalars(node):
    return any(map(has_scalars, node[1])) if node[0] in ("and", "or") else node[0] != "coord"


def windows_of(data, window, stride, kept):
    axes = [
        [np.arange(at, at + window[dim]) for at in range(0, size - window[dim] + 1, stride[dim])]
        if dim in window
        else [kept[dim]] * bool(len(kept[dim]))
        for dim, size in data.sizes.items()
    ]
    return [dict(zip(data.sizes, found, strict=True)) for found in itertools.product(*axes)]


def scan(condition, data, window, stride):
    node = without_not(condition)
    terms, kept = (
        node[1] if node[0] == "and" else [node],
        {d: np.arange(n) for d, n in data.sizes.items()},
    )
    for term in terms:
        dims = bare_dims(term)
        if dims and len(dims) == 1 and not dims & window.keys() and not has_scalars(term):
            (dim,) = dims
            kept[dim] = kept[dim][at_each_position(term, data, kept).ravel()]
    return [
        found for found in windows_of(data, window, stride, kept) if holds(node, data, found)
    ], kept


def literal_sql(value):
    return f"'{value}'::DOUBLE" if value in (np.inf, -np.inf) else repr(value)


def term_sql(term):
    if term[0] in ("agg", "end"):
        return f"{term[1]}({term[2]})"
    return f"({term_sql(term[1])} {term[0]} {term_sql(term[2])})"


def sql_of(node):
    match node:
        case ("not", inner):
            return f"NOT ({sql_of(inner)})"
        case ("and" | "or" as op, parts):
            return "(" + f" {op} ".join(map(sql_of, parts)) + ")"
        case ("coord", dim, op, value):
            return f"{dim} {op} {literal_sql(value)}"
        case ("null", term):
            return f"{term_sql(term)} IS NULL"
        case ("in", term, values):
            return f"{term_sql(term)} IN ({', '.join(map(literal_sql, values))})"
        case ("compare", term, op, value):
            return f"{term_sql(term)} {op} {literal_sql(value)}"


def random_term(rng, data):
    roll = rng.random()
    if roll < 0.15:
        return rng.choice(list(ARITHMETIC)).item(), random_term(rng, data), random_term(rng, data)
    if roll < 0.22:
        return "end", rng.choice(["min", "max"]).item(), rng.choice(list(data.sizes)).item()
    return "agg", rng.choice(FUNCTIONS).item(), rng.choice(list(data.variables)).item()


def random_condition(rng, data, windows, depth):
    def threshold(term):
        """A value that some window has, or the next one up."""
        value = scalar(term, data, windows[rng.integers(len(windows))])
        value = 0 if value is None else np.asarray(value).item()
        if rng.random() < 0.7:
            return value
        return (
            value + 1
            if isinstance(value, int) and value < 2**64 - 1
            else float(np.nextafter(float(value), np.inf))
        )

    roll, op = rng.random(), rng.choice(list(COMPARISONS)).item()
    if depth and roll < 0.5:
        parts = [random_condition(rng, data, windows, depth - 1) for _ in range(rng.integers(2, 4))]
        return rng.choice(["and", "or"]).item(), parts
    if depth and roll < 0.62:
        return "not", random_condition(rng, data, windows, depth - 1)
    roll, term = rng.random(), random_term(rng, data)
    if roll < 0.3:
        dim = rng.choice(list(data.sizes)).item()
        return "coord", dim, op, round(rng.choice(data.labels[dim]).item(), 4)
    if roll < 0.36:
        return "null", term
    if roll < 0.42:
        return "in", term, [threshold(term) for _ in range(3)]
    return "compare", term, op, threshold(term)


def check_stats(selection, data, expected, kept, by):
    found = selection.stats(by=by)
    for name, (dims, values) in data.variables.items():
        covered = np.zeros(values.shape, bool)
        for positions in expected:
            covered[np.ix_(*(positions[dim] for dim in dims))] = True
        slices = [(values, covered, ())]
        if by in dims:
            axis = dims.index(by)
            slices = [
                (values.take([at], axis), covered.take([at], axis), n)
                for n, at in enumerate(kept[by])
            ]
        for part, mask, at in slices:
            got = {key: np.asarray(value, object)[at] for key, value in found[name].items()}
            assert got["count"] == valid(part[mask]).size
            finite = np.abs(valid(part[mask]).astype("f8"))
            scale = finite[np.isfinite(finite)].max(initial=0)
            for function in ("min", "max", "mean", "std"):
                truth = aggregate(function, part[mask])
                if truth is None:
                    assert np.isnan(got[function])
                elif function in ("min", "max") and at == ():
                    assert got[function] == truth.item()
                else:
                    np.testing.assert_allclose(got[function], float(truth), atol=1e-9 * scale)


@given(datasets(), st.integers(0, 2**32))
def test_queries_equal_a_full_scan(data, seed):
    rng = np.random.default_rng(seed)

    def length(dim):
        return int(min(rng.choice([1, 1, 2, 3, 4, 5, 8, 30]), data.sizes[dim]))

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No window matches|A batch takes")
        splits = rng.integers(0, data.sizes["a"], rng.integers(0, 3)).tolist()
        ds = store(
            data, Path(folder), {d: length(d) for d in data.sizes}, splits, rng.random() < 0.5
        )
        for name, (_, values) in data.variables.items():
            assert ds[name].read().tobytes() == values.tobytes()

        for _ in range(6):
            window = {dim: length(dim) for dim in data.sizes if rng.random() < 0.8}
            stride = {dim: n if rng.random() < 0.5 else length(dim) for dim, n in window.items()}
            every = windows_of(
                data, window, stride, {d: np.arange(n) for d, n in data.sizes.items()}
            )
            condition, extra = random_condition(rng, data, every, 2), random_term(rng, data)
            expected, kept = scan(condition, data, window, stride)
            sql = f"SELECT *, {term_sql(extra)} AS extra FROM windows WHERE {sql_of(condition)}"
            selection = ds.query(sql, window=window, stride=stride)

            by_origin = {tuple(int(found[dim][0]) for dim in ds.sizes): found for found in expected}
            assert starts(selection) == sorted(by_origin), sql
            truths = [scalar(extra, data, by_origin[at]) for at in sorted(by_origin)]
            truths = [None if value is None else np.asarray(value).item() for value in truths]
            assert selection.to_arrow()["extra"].to_pylist() == truths, sql
            assert f"Selected {len(expected):,} of {len(every):,}" in selection.explain()
            check_stats(
                selection,
                data,
                expected,
                kept,
                [None, *data.sizes][rng.integers(len(data.sizes) + 1)],
            )

            batches = list(selection.to_numpy(batch_size=7, shuffle=True, memory="200kB", mixing=4))
            assert sorted(origins(batches)) == sorted(by_origin)
            for batch in batches:
                for row, at in enumerate(origins([batch])):
                    for name in data.variables:
                        assert batch[name][row].tobytes() == data.cut(name, by_origin[at]).tobytes()


@given(st.data())
def test_slices_equal_numpy(field_path, field, data):
    view, truth = headrace.open(field_path)["v"], field
    for _ in range(2):
        key = tuple(
            data.draw(st.slices(n) | st.integers(-n, n - 1) if n else st.slices(n))
            for n in truth.shape[: data.draw(st.integers(0, truth.ndim))]
        )
        view, truth = view[key], truth[key]
        assert view.shape == truth.shape
        np.testing.assert_array_equal(np.asarray(view), truth, strict=True)
