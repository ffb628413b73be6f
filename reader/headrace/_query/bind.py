"""A syntax tree to a bound query. sqlglot is lenient, so whatever is not listed is refused."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from sqlglot import exp

from headrace._errors import QueryError, suggest
from headrace._format import times
from headrace._format.manifest import Manifest
from headrace._query import literals
from headrace._query.evaluate import CHOICES, Values, evaluate
from headrace._query.expression import (
    AGGREGATES,
    BOOL,
    FLOAT,
    INT,
    OPPOSITES,
    Expr,
    Query,
    junction,
)
from headrace._query.literals import kind_of, literal
from headrace._query.parse import parse, text_of

DEEPEST_EXPRESSION = 100
RESERVED_OUTPUTS = ("_origin", "_padded", "_source")

_COMPARISONS: dict[type, str] = {
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
    exp.EQ: "=",
    exp.NEQ: "<>",
}
_OPERATORS: dict[type, str] = {
    exp.Add: "+",
    exp.Sub: "-",
    exp.Mul: "*",
    exp.Div: "/",
    exp.Mod: "%",
    exp.Pow: "pow",
}
_ONE_ARGUMENT = ("abs", "sqrt", "exp", "ln", "log10", "floor", "ceil", "sin", "cos", "radians")
_SPELLINGS = {
    "avg": "mean",
    "stddev_pop": "std",
    "day_of_year": "dayofyear",
    "doy": "dayofyear",
    "day_of_month": "day",
    "log": "log10",
}
_FUNCTIONS = (*AGGREGATES, *times.FIELDS, *_ONE_ARGUMENT, "round", "pow", *CHOICES)
_TIME_TYPES = {exp.DType.DATE, exp.DType.TIMESTAMP, exp.DType.TIMESTAMPNTZ, exp.DType.DATETIME}


def bind(sql: str, manifest: Manifest, params: Mapping[str, Any]) -> Query:
    selected, where = parse(sql)
    binder = _Binder(manifest, params)
    query = Query({}, {}, {}, ())
    try:
        for node in selected:
            binder.add_output(query, node)
        if where is None:
            return query
        condition = binder.condition(where)
    except RecursionError:
        raise QueryError("The SQL nests too deeply.") from None
    return replace(query, terms=condition.args if condition.op == "and" else (condition,))


def resolve(name: str, known: Iterable[str]) -> str | None:
    """An exact match, or else the only one that differs in case."""
    names = list(dict.fromkeys(known))
    if name in names:
        return name
    matches = [found for found in names if found.casefold() == name.casefold()]
    return matches[0] if len(matches) == 1 else None


def _refuse(node: exp.Expr, advice: str = "docs/queries.md lists what is.") -> NoReturn:
    raise QueryError(f"`{text_of(node)}` is not supported. {advice}")


def _only(node: exp.Expr, *known: str) -> None:
    if any(found and name not in known for name, found in node.args.items()):
        _refuse(node)


def _no_leaves(expr: Expr) -> Values:
    raise AssertionError(f"{expr} is not a constant")


class _Binder:
    def __init__(self, manifest: Manifest, params: Mapping[str, Any]) -> None:
        self._manifest, self._params = manifest, params
        self._names = [*manifest.variables, *manifest.coordinates, *manifest.sizes]
        self._aliases: dict[str, Expr] = {}
        self._depth = 0

    def add_output(self, query: Query, node: exp.Expr) -> None:
        if isinstance(node, exp.Star):
            _only(node, "except_")
            excluded = {self._name(column) for column in node.args.get("except_") or ()}
            for name in self._manifest.data_variables:
                if name not in excluded:
                    query.tensors[self._new_output(query, name)] = name
            return
        inner = node.unalias().unnest()
        if variable := self._variable(inner):
            query.tensors[self._new_output(query, node.alias or variable)] = variable
            return
        expr = self.value(inner)
        plain_name = self._name(inner) if isinstance(inner, exp.Column) else text_of(inner)
        name = self._new_output(query, node.alias or plain_name)
        if len(expr.bare_dims) > 1 or (expr.bare_dims and (expr.aggregates or expr.extreme_dims)):
            _refuse(inner, "Select an expression of one dimension's coordinates, or a scalar.")
        (query.vectors if expr.bare_dims else query.scalars)[name] = self._aliases[name] = expr

    def _new_output(self, query: Query, name: str) -> str:
        if name in (*RESERVED_OUTPUTS, *query.tensors, *query.vectors, *query.scalars):
            raise QueryError(f"The output name {name!r} is taken. Give it another with AS.")
        return name

    def condition(self, node: exp.Expr) -> Expr:
        expr = self.value(node)
        if expr.op == "literal" and expr.value is None:
            return replace(expr, dtype=BOOL)
        if expr.dtype != BOOL:
            raise QueryError(f"`{expr.sql}` is not a condition. Compare it with something.")
        if expr.op in OPPOSITES or expr.op == "literal":
            return expr
        return Expr("=", BOOL, (expr, literal(True)), sql=expr.sql)

    def value(self, node: exp.Expr) -> Expr:
        self._depth += 1
        if self._depth > DEEPEST_EXPRESSION:
            raise QueryError(f"An expression nests more than {DEEPEST_EXPRESSION} levels deep.")
        node = node.unnest() if isinstance(node, exp.Paren) else node
        expr = self._dispatch(node)
        self._depth -= 1
        if expr.op not in ("and", "or") and expr.bare_dims and expr.aggregates:
            raise QueryError(
                f"`{text_of(node)}` mixes a coordinate, which has a value at each position, with "
                "an aggregate. Take min() or max() of the coordinate."
            )
        if expr.is_constant and expr.op != "literal":
            data, null = evaluate(expr, _no_leaves)
            expr = Expr("literal", expr.dtype, value=None if null else data.item())
        return expr if expr.sql else replace(expr, sql=text_of(node))

    def _dispatch(self, node: exp.Expr) -> Expr:
        if isinstance(node, exp.And | exp.Or):
            op = "and" if isinstance(node, exp.And) else "or"
            return junction(op, [self.condition(part) for part in node.flatten(unnest=False)])
        if type(node) in _COMPARISONS:
            sides = self.value(node.this), self.value(node.expression)
            return self._compare(_COMPARISONS[type(node)], *sides, text_of(node))
        if type(node) in _OPERATORS:
            return self._arithmetic(_OPERATORS[type(node)], node, [node.this, node.expression])
        match node:
            case exp.Not():
                return _negated(self.condition(node.this))
            case exp.Between():
                _only(node, "this", "low", "high")
                subject, sql = self.value(node.this), text_of(node)
                ends = (">=", node.args["low"]), ("<=", node.args["high"])
                return junction(
                    "and", [self._compare(op, subject, self.value(end), sql) for op, end in ends]
                )
            case exp.In():
                return self._membership(node)
            case exp.Is() if isinstance(node.expression, exp.Null):
                op = "not null" if node.args.get("negate") else "null"
                return Expr(op, BOOL, (self.value(node.this),))
            case exp.Neg():
                inner = self.value(node.this)
                if inner.op == "literal" and inner.dtype.kind in "iu" and not inner.calendar:
                    return literal(None if inner.value is None else -inner.value)
                return self._arithmetic("neg", node, [inner])
            case exp.Column():
                return self._column(node)
            case exp.Cast():
                return self._cast(node)
            case exp.Func():
                return self._function(node)
        value = self._constant(node)
        if isinstance(value, list):
            _refuse(node, "A list parameter goes after IN.")
        return literal(value, repr(value))

    def _constant(self, node: exp.Expr) -> Any:
        match node:
            case exp.Null():
                return None
            case exp.Boolean():
                return node.this
            case exp.Literal() if node.is_string:
                return node.this
            case exp.Literal():
                try:
                    whole = node.this.isdigit() and len(node.this) < 100
                    return int(node.this) if whole else float(node.this)
                except ValueError:
                    _refuse(node, "It is not a number.")
            case exp.Placeholder() if node.this:
                if node.name not in self._params:
                    raise QueryError(
                        f"`params` has no value for :{node.name}. "
                        + suggest(node.name, self._params)
                    )
                return self._params[node.name]
            case exp.Placeholder():
                _refuse(node, "Name the parameter, as in :limit.")
        _refuse(node)

    def _name(self, node: exp.Expr) -> str:
        if not isinstance(node, exp.Column) or node.db or node.table.lower() not in ("", "windows"):
            _refuse(node, "Put a name with a dot in double quotes.")
        name = resolve(node.name, self._names) or resolve(node.name, self._aliases)
        if name is None:
            raise QueryError(
                f"There is no variable or coordinate {node.name!r}. "
                + suggest(node.name, dict.fromkeys(self._names))
            )
        return name

    def _variable(self, node: exp.Expr) -> str | None:
        name = self._name(node) if isinstance(node, exp.Column) else None
        return name if name in self._manifest.variables else None

    def _column(self, node: exp.Column) -> Expr:
        name, shown = self._name(node), text_of(node)
        if name in self._manifest.variables:
            if node.find_ancestor(exp.AggFunc, exp.Anonymous):
                raise QueryError(
                    f"An aggregate takes a variable as it is, as in max({shown}); expressions "
                    "inside aggregates are not supported."
                )
            raise QueryError(
                f"{name!r} has a value in each cell of a window. Say which you mean, "
                f"as in max({shown}) or min({shown})."
            )
        if name not in self._names:
            return self._aliases[name]
        found = self._manifest.coordinates.get(name)
        if found is None:
            return Expr("coordinate", INT, value=(name, name))
        if found.dim is None:
            value = literal(found.values.item()).value
            return Expr("literal", found.values.dtype, value=value, calendar=found.calendar)
        return Expr("coordinate", found.values.dtype, (), (name, found.dim), found.calendar)

    def _cast(self, node: exp.Cast) -> Expr:
        inner, target = self.value(node.this), node.to.this
        if inner.op == "literal" and isinstance(inner.value, str):
            if target in _TIME_TYPES:
                date = inner.value.strip().replace("T", " ").partition(" ")[0]
                return literal(date if target is exp.DType.DATE else inner.value)
            if target is exp.DType.DOUBLE:
                try:
                    return literal(float(inner.value))
                except ValueError:
                    _refuse(node, "It is not a number.")
        if target is not exp.DType.DOUBLE:
            _refuse(node, "Only text to DATE or TIMESTAMP, and casts to DOUBLE, are.")
        return self._arithmetic("double", node, [inner])

    def _function(self, node: exp.Func) -> Expr:
        args = list(node.iter_expressions())
        name = (node.name if isinstance(node, exp.Anonymous) else node.sql_name()).lower()
        if isinstance(node, exp.Extract):
            name, args = node.name.lower(), args[1:]
        elif isinstance(node, exp.Log) and len(args) == 2 and args[0].name == "10":
            args = args[1:]
        name = _SPELLINGS.get(name, name)
        if name not in _FUNCTIONS:
            _refuse(node, suggest(name, _FUNCTIONS))
        if name in CHOICES or (name == "round" and len(args) == 2):
            return self._arithmetic(name, node, args)
        if len(args) != 1:
            _refuse(node, f"{name} takes one argument.")
        if name in AGGREGATES:
            return self._aggregate(name, node, args[0].unnest())
        if name not in times.FIELDS:
            return self._arithmetic(name, node, args)
        moment = self.value(args[0])
        if not moment.calendar:
            raise QueryError(f"In `{text_of(node)}`, `{moment.sql}` is not a decoded time.")
        return Expr("field", INT, (moment,), name)

    def _aggregate(self, function: str, node: exp.Expr, argument: exp.Expr) -> Expr:
        if isinstance(argument, exp.Star):
            _refuse(node, "len() of the selection counts its windows.")
        if variable := self._variable(argument):
            own = np.dtype(self._manifest.variables[variable].dtype)
            dtype = {"min": own, "max": own, "count": INT}.get(function, FLOAT)
            return Expr("aggregate", dtype, value=(function, variable))
        inner = self.value(argument)
        if function in ("min", "max") and inner.op == "literal":
            return inner
        of_one_axis = len(inner.bare_dims) == 1 and not inner.extreme_dims
        if function not in ("min", "max") or not of_one_axis or inner.dtype.kind == "U":
            _refuse(node, "Aggregates take a variable; min and max also take a coordinate.")
        return Expr("extreme", inner.dtype, (inner,), function, inner.calendar)

    def _arithmetic(self, op: str, node: exp.Expr, args: Iterable[exp.Expr | Expr]) -> Expr:
        operands = tuple(arg if isinstance(arg, Expr) else self.value(arg) for arg in args)
        for operand in operands:
            if kind_of(operand) != "a number":
                _refuse(
                    node, f"`{operand.sql}` is {kind_of(operand)}, and arithmetic needs numbers."
                )
        return Expr(op, FLOAT, operands)

    def _compare(self, op: str, left: Expr, right: Expr, sql: str) -> Expr:
        left = literals.adapt(left, right, sql)
        right = literals.adapt(right, left, sql)
        if kind_of(left) != kind_of(right) or left.calendar != right.calendar:
            advice = " Write a time as text, as in '2020-01-01'." * bool(
                left.calendar or right.calendar
            )
            raise QueryError(f"`{sql}` compares {kind_of(left)} with {kind_of(right)}.{advice}")
        for subject, bound in ((left, right), (right, left)):
            if subject.op == "coordinate" and bound.op == "literal":
                name = subject.value[0]
                if coordinate := self._manifest.coordinates.get(name):
                    literals.warn_of_longitude_convention(name, coordinate, bound.value)
        return Expr(op, BOOL, (left, right), sql=sql)

    def _membership(self, node: exp.In) -> Expr:
        _only(node, "this", "expressions", "field")
        subject, sql = self.value(node.this), text_of(node)
        items: list[Expr] = []
        for item in node.expressions or filter(None, [node.args.get("field")]):
            listed = self._constant(item) if isinstance(item, exp.Placeholder) else None
            if not isinstance(listed, list):
                items.append(self.value(item))
            elif any(isinstance(value, list) for value in listed):
                _refuse(item, "The list holds lists.")
            else:
                items.extend(map(literal, listed))
        values, others = [], []
        for item in items:
            equality = self._compare("=", subject, item, sql)
            adapted = equality.args[1]
            if adapted.op == "literal" and adapted.value is not None and not subject.is_constant:
                values.append(adapted.value)
            else:
                others.append(equality)
        listing = Expr("in", BOOL, (subject,), literals.members(values, subject.dtype), sql=sql)
        return replace(
            junction("or", [listing, *others] if values or not others else others), sql=sql
        )


def _negated(condition: Expr) -> Expr:
    """Sound in SQL's three values, since a NaN is NULL here and so never compares."""
    if condition.op == "literal":
        value = None if condition.value is None else not condition.value
        return replace(condition, value=value, sql="")
    if condition.op in ("and", "or"):
        return junction(OPPOSITES[condition.op], map(_negated, condition.args))
    return replace(condition, op=OPPOSITES[condition.op], sql=f"NOT ({condition.sql})")
