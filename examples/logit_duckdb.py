"""Fit a logit to the result of a DuckDB query, without holding its rows in memory."""

import duckdb
import jax

import fisherjax as fj

database = duckdb.connect()
database.sql("select setseed(0.5)")
database.sql("""
    create table visits as
    select *, random() < 1 / (1 + exp(1 + 2 * price - 0.5 * regular::int)) as bought
    from (select range % 500 as shop, random() as price, range % 3 = 0 as regular
          from range(1_000_000))
""")


def batches():
    for rows in database.sql("from visits").to_arrow_reader(100_000):
        yield {"y": rows["bought"], "x": rows, "cluster": rows["shop"]}


def loglik(p, bought, x):
    logit = p["intercept"] + p["price"] * x["price"] + p["regular"] * x["regular"]
    return bought * logit - jax.nn.softplus(logit)


start = {"intercept": 0.0, "price": 0.0, "regular": 0.0}
result = fj.fit(loglik, start, fj.stream(batches), cov=fj.cluster())
print(result.summary())
