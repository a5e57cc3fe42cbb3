"""SciPy's habit: a function that sums over all the rows, passed as a model for one row.

It closes over `X`, so each single response is then set against every row's prediction.
"""

from fisherjax.core.engine.problem import Problem
from fisherjax.core.tracing.likelihood import Likelihood
from fisherjax.core.tracing.primitives import COMPARISONS, LOOKUPS, MOVES, SUMS
from fisherjax.core.tracing.program import Op, Var
from fisherjax.errors import ModelError

_TOTALS = "reduce_sum", "reduce_prod", "dot_general"
_SCALINGS = SUMS | MOVES | {"mul", "div", "poison"}
# How a row chooses among others, as for a risk set, or places the nodes of an integral.
_CHOICES = COMPARISONS | LOOKUPS | {"max", "min", "mul"}


def require_one_row(problem: Problem) -> None:
    """Refuses a model for one row whose value is a sum over closed-over rows."""
    n = problem.rows.n
    if (
        problem.joint
        or problem.rows.is_stream
        or n < 2
        or not _sums_all_rows(problem.likelihood, n)
    ):
        return
    raise ModelError(
        f"The log-likelihood is called for one row at a time, but it sums over {n:,} rows of an "
        "array that it closes over, so each y would meet all of them. Write it for one row, as "
        "loglik(params, y, x), and pass that array as x. Or keep it as it is, and wrap it in "
        "fj.joint."
    )


def _sums_all_rows(likelihood: Likelihood, n: int) -> bool:
    program, active = likelihood.program, likelihood.active
    arrays = [var for var in likelihood.consts if n in var.shape]
    if not arrays or any(n in var.shape for var in likelihood.data):
        return False
    closed = program.downstream(arrays, lambda _, var: n in var.shape)
    own = program.downstream(likelihood.data)

    def chooses(op: Op) -> bool:
        fixed = (closed - own - active).intersection(op.inputs)
        return op.name in _CHOICES and bool(fixed) and bool((own - closed).intersection(op.inputs))

    chosen = program.downstream(var for op in program.ops if chooses(op) for var in op.outputs)
    terms = (closed & active) - chosen

    def is_total(op: Op) -> bool:
        (result,), operands = op.outputs, terms.intersection(op.inputs)
        meets_response = not likelihood.data or result in likelihood.from_y
        if not operands or n in result.shape or not meets_response:
            return False
        linear = program.downstream([result], lambda later, _: later.name in _SCALINGS)
        is_product = op.name == "reduce_prod"  # of densities
        return likelihood.value in linear or is_product or _is_norm(likelihood, op, *operands)

    return any(is_total(op) for op in program.ops if op.name in _TOTALS)


def _is_norm(likelihood: Likelihood, total: Op, terms: Var, *_: Var) -> bool:
    """Whether `total` adds up the squares or the sizes of residuals, whatever is made of that."""
    op = likelihood.program.producer.get(terms, total)
    products = (each for each in (op, total) if each.name in ("mul", "dot_general"))
    is_square = any(len(set(each.inputs)) == 1 for each in products)
    return is_square or op.name in ("square", "integer_pow", "abs")
