"""SQL text to a syntax tree, within limits. Nothing here or later runs the text as SQL."""

from __future__ import annotations

from itertools import accumulate

from sqlglot import Dialect, ParseError, TokenError, TokenType, exp

from headrace._errors import QueryError

LONGEST_SQL = 1_000_000
DEEPEST_PARENTHESES = 24

_DUCKDB = Dialect.get_or_raise("duckdb")
_NESTING = {
    TokenType.L_PAREN: 1,
    TokenType.L_BRACKET: 1,
    TokenType.L_BRACE: 1,
    TokenType.R_PAREN: -1,
    TokenType.R_BRACKET: -1,
    TokenType.R_BRACE: -1,
}
_CLAUSES = {"joins": "JOIN", "order": "ORDER BY", "group": "GROUP BY", "with_": "WITH"}


def parse(sql: str) -> tuple[list[exp.Expr], exp.Expr | None]:
    """The SELECT list and the WHERE condition."""
    if not isinstance(sql, str):
        raise QueryError(f"A query is SQL text, not {type(sql).__name__}.")
    if len(sql) > LONGEST_SQL:
        raise QueryError(f"The SQL has {len(sql):,} characters; the limit is {LONGEST_SQL:,}.")
    tree = _tree(sql)
    if not isinstance(tree, exp.Select):
        return [exp.Star()], tree
    for clause, found in tree.args.items():
        if found and clause not in ("expressions", "from_", "where"):
            raise QueryError(
                f"{_CLAUSES.get(clause, clause.upper())} is not supported. A query is "
                "SELECT ... FROM windows WHERE ..."
            )
    source = tree.args.get("from_")
    if source is None or text_of(source.this).lower() not in ("windows", '"windows"'):
        found = f", not from `{text_of(source.this)}`" if source else ""
        raise QueryError(f"A query selects FROM windows{found}.")
    if not tree.expressions:
        raise QueryError("The query selects nothing. Name variables after SELECT, or use *.")
    where = tree.args.get("where")
    return tree.expressions, where and where.this


def text_of(node: exp.Expr, limit: int = 200) -> str:
    text = node.sql(_DUCKDB, normalize_functions="lower", comments=False)
    return text if len(text) <= limit else f"{text[:limit]} ..."


def _tree(sql: str) -> exp.Expr:
    try:
        tokens = _DUCKDB.tokenize(sql)
        while tokens and tokens[-1].token_type is TokenType.SEMICOLON:
            tokens.pop()
        kinds = [token.token_type for token in tokens]
        if not tokens:
            raise QueryError("The query is empty. For every window, use SELECT * FROM windows.")
        if TokenType.SEMICOLON in kinds:
            raise QueryError("A query is one statement; this text has several.")
        if max(accumulate(_NESTING.get(kind, 0) for kind in kinds)) > DEEPEST_PARENTHESES:
            raise QueryError(f"The SQL nests more than {DEEPEST_PARENTHESES} parentheses deep.")
        if kinds[0] in (TokenType.SELECT, TokenType.FROM, TokenType.WITH):
            (tree,) = _DUCKDB.parser().parse(tokens, sql)
        else:
            (tree,) = _DUCKDB.parser().parse_into(exp.Condition, tokens, sql)
    except ParseError as error:
        raise QueryError(_describe(error)) from None
    except TokenError as error:
        raise QueryError(f"Cannot parse the SQL; is a quote left open? {error}") from None
    except RecursionError:
        raise QueryError("The SQL nests too deeply.") from None
    if tree is None:
        raise QueryError(f"Cannot parse the SQL: {sql[:200]}")
    return tree


def _describe(error: ParseError) -> str:
    first = error.errors[0] if error.errors else {}
    if not first.get("line"):
        return f"Cannot parse the SQL: {error}"
    near = " ".join(f"{first['start_context'][-40:]}{first['highlight']}".split())
    return (
        f"Cannot parse the SQL at line {first['line']}, column {first['col']}, near `{near}`. "
        "A query is a condition, or SELECT ... FROM windows WHERE ...; a name that is a keyword "
        "or has spaces goes in double quotes."
    )
