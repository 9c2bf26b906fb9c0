"""Classes of JAX primitives, by name. An analysis proves nothing about a primitive in no class."""

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge
    gt igamma igamma_grad_a igammac integer_pow is_finite le lgamma log log1p log2 logistic lt max
    min mul ne neg not one_minus_square or polygamma pow regularized_incomplete_beta rem round rsqrt
    select_n sign sin sinh sqrt square stop_gradient sub tan tanh xor zeta
    cospi freeze gamma_function incomplete polynomial quantile shift_left shift_right_arithmetic
    shift_right_logical sinpi univariate""".split()  # noqa: SIM905
)
# These only rearrange the elements of their operands.
SHAPE_OPERATIONS = frozenset(
    """broadcast_in_dim concatenate pad reshape rev slice split squeeze stack tile transpose
    unstack""".split()  # noqa: SIM905
)
COPIES = SHAPE_OPERATIONS | {"convert_element_type", "copy"}
REDUCTIONS = frozenset(f"reduce_{name}" for name in ("and", "max", "min", "or", "prod", "sum"))
CUMULATIVE = frozenset(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"])
COMPARISONS = frozenset(["eq", "ge", "gt", "le", "lt", "ne"])
SIGNED_SUMS = frozenset(["add", "neg", "sub"])
