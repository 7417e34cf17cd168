"""Reading the ledger."""

from collections.abc import Sequence

from broker.store import Db, Row, Where

DIMENSIONS = ("team", "principal", "kind", "executor", "model", "provider", "basis")


def page(db: Db, where: Where, limit: int) -> list[Row]:
    return db.all(f"SELECT * FROM ledger WHERE {where} ORDER BY seq LIMIT ?", *where.params, limit)


def spend(db: Db, where: Where, by: Sequence[str]) -> list[Row]:
    assert set(by) <= set(DIMENSIONS)
    columns = ", ".join(by)
    sums = ", ".join(f"CAST(SUM({name}) AS BIGINT) AS {name}" for name in ("cost", "input_tokens", "output_tokens"))
    return db.all(
        f"SELECT {columns}, {sums} FROM ledger WHERE type <> 'outcome' AND {where} "
        f"GROUP BY {columns} ORDER BY cost DESC, {columns}",
        *where.params,
    )
