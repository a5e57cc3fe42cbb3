"""What is known about JAX's primitives, by name. An unknown one gets the most careful treatment."""

from fisherjax.core.runtime.internals import I0, LOGSUMEXP


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each output entry is one input entry, or a constant.
MOVES = _names(
    "reshape squeeze expand_dims slice transpose broadcast_in_dim concatenate stack unstack "
    "split rev pad copy convert_element_type"
)
SPREADS = _names("broadcast_in_dim convert_element_type")
LOOKUPS = _names("dynamic_slice gather")
LINEAR_SOLVES = _names("custom_linear_solve linear_solve")  # of JAX, and of Lineax
SUMS = _names("add add_any sub neg reduce_sum cumsum")

# These are smooth inside their range. At its ends their rules give 0, and need a check.
INCOMPLETE = _names("igamma igammac regularized_incomplete_beta")

POLES = {"xlogy": 0, "xlog1py": -1, "log": 0, "log1p": -1}  # of the last operand

# JAX's own functions with a derivative rule that is right wherever it is finite.
_ELEMENTWISE_RULES = _names(
    f"logaddexp xlogy xlog1py logit ndtr log_ndtr betaln {I0} i1 sinc weighted_exp"
)
SMOOTH_RULES = _ELEMENTWISE_RULES | _names(f"{LOGSUMEXP} softmax")
# And those that are smooth, though they choose a pivot or a shift inside.
SMOOTH_FUNCTIONS = _names("solve slogdet slogdet_lu log_softmax")

_SMOOTH_ELEMENTWISE = _ELEMENTWISE_RULES | _names(
    "add add_any sub neg mul div pow integer_pow square sqrt rsqrt cbrt exp exp2 expm1 log log1p "
    "logistic sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erf_inv "
    "lgamma digamma polygamma real imag conj complex convert_element_type copy confine select_n "
    "log2 log2p1 exp2m1 one_minus_square fma fmuladd sinpi cospi tanpi asinpi acospi atanpi "
    "hold pinned arithmetic"
)
ELEMENTWISE = (
    _SMOOTH_ELEMENTWISE | INCOMPLETE | _names("abs max min sign clamp bessel_i0e bessel_i1e")
)

COMPARISONS = _names("lt le gt ge eq ne")
LOGIC = _names("and or not xor reduce_and reduce_or")

# These have all derivatives, in both modes, and need no check. A `select_n` is among them because
# it is the comparison before it that makes a function piecewise.
SMOOTH = (
    MOVES
    | LOOKUPS
    | SUMS
    | SMOOTH_RULES
    | _names("eigenvalue_total")  # which `contains` the function of each eigenvalue
    | SMOOTH_FUNCTIONS
    | _SMOOTH_ELEMENTWISE
    | _names(
        "dot_general cholesky triangular_solve scatter-add dynamic_update_slice iota is_finite "
        "custom_linear_solve platform_index scan cond poison outside predicates summary overflow "
        "table pick polynomial"
    )
)

# Others that may take integers beside an array, and do not index by them. The last are Equinox's.
MANY_OPERANDS = _names(
    "sort reduce reduce_window conv_general_dilated zeta random_gamma device_put "
    "optimization_barrier pure_callback io_callback debug_callback debug_print ffi_call "
    "custom_jvp_call custom_vjp_call maybe_set select_if_vmap nonbatchable"
)

# What only the analysis of a loop's body can show, and the loop then `contains`.
MARKS = _names("root_of_square band")

# These have all derivatives too, but only piece by piece.
PIECEWISE = MARKS | _names(
    "abs max min sign clamp reduce_max reduce_min lt le gt ge eq ne and or not floor ceil round "
    "stop_gradient argmax argmin"
)

# If any entry of an input is NaN, so is some entry of the output.
KEEPS_NAN = (
    _SMOOTH_ELEMENTWISE - _names("select_n pow xlogy xlog1py real imag weighted_exp")
) | _names(
    "abs reduce_sum dot_general reshape squeeze transpose broadcast_in_dim concatenate stack "
    f"{LOGSUMEXP} poison summary"
)
