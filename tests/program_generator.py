"""Random log-likelihoods as Python source, over the operations that mlefit translates.

A shape is a string of "n" (the rows) and "k" (a short axis). A program reads the parameters `p`,
the data `d`, and in some configurations a latent vector `u`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg, special, stats


class Configuration(NamedTuple):
    row_count: int
    width: int  # of the short axis
    parameter_count: int
    has_latent: bool = False


# Square, length-1, long enough for a recurrence, and wide enough for matrix products.
CONFIGURATIONS = [
    Configuration(3, 3, 6),
    Configuration(37, 2, 6),
    Configuration(37, 4, 14),
    Configuration(1, 3, 6),
    Configuration(3, 1, 6),
    Configuration(3, 3, 6, has_latent=True),
]

UNARY = [
    "-({})", "jnp.exp(jnp.tanh({}))", "jnp.log(make_positive({}))", "jnp.log1p(({}) ** 2)",
    "jnp.sqrt(make_positive({}))", "jnp.abs({})", "jnp.sin({})", "jnp.cos({})", "jnp.arctan({})",
    "jax.nn.sigmoid({})", "jax.nn.softplus({})", "jax.nn.log_sigmoid({})", "jax.nn.relu({})",
    "special.gammaln(make_positive({}))", "special.digamma(make_positive({}))", "special.erf({})",
    "special.erfc({})", "jnp.expm1(jnp.sin({}))", "make_positive({}) ** -2",
    "make_positive({}) ** 1.5", "lax.rsqrt(make_positive({}))", "1 / make_positive({})",
    "jnp.clip({}, -0.41, 0.73)", "jnp.log(jnp.exp(jnp.sin({})))",
    "jnp.sqrt(make_positive({})) ** 2", "jnp.floor(({}) * 1.37 + 0.123)", "custom_cube({})",
    "special.ndtr({})", "jnp.log(1 + jnp.exp(jnp.sin({})))",
]  # fmt: skip
BINARY = [
    "({}) + ({})", "({}) - ({})", "({}) * ({})", "({}) * ({})", "({}) / make_positive({})",
    "jnp.maximum({}, ({}) + 0.013)", "jnp.minimum({}, ({}) - 0.017)", "jnp.logaddexp({}, {})",
    "jnp.logaddexp({}, {})", "special.xlogy({}, make_positive({}))",
    "special.xlog1py({}, make_positive({}))", "make_positive({}) ** jnp.tanh({})",
    "stats.norm.logpdf(0.3, {}, make_positive({}))",
    "jnp.log(make_positive({}) * jnp.exp(jnp.sin({})))", "jnp.arctan2({}, make_positive({}))",
    "jnp.exp(jnp.sin({})) / (1 + jnp.exp(jnp.cos({})))", "log_where_positive({}, {})",
    "sum_log_fractions(jnp.exp(jnp.sin({})), jnp.exp(jnp.cos({})))",
    "sum_log_fractions(make_positive({}), make_positive({}))",
    "jnp.log(0.3 * jnp.exp(jnp.sin({})) + 0.7 * jnp.exp(jnp.cos({})))",
]  # fmt: skip
# These take long to trace, so they are drawn rarely.
EXPENSIVE_BINARY = [
    "special.betaln(make_positive({}), 8 * make_positive({}))",
    "stats.t.logpdf({}, make_positive({}))",
    "stats.poisson.logpmf(jnp.ceil(make_positive({}) + 0.123), make_positive({}))",
    "stats.gamma.logpdf(make_positive({}), make_positive({}))",
    "stats.norm.logcdf(0.3, {}, make_positive({}))",
]  # fmt: skip
# Each is mathematically independent of BIG and SHIFT, which are 1 and 0 where JAX differentiates.
EXTREME = [
    "(({}) * BIG) / (make_positive({}) * BIG)", "(({}) / BIG) / (make_positive({}) / BIG)",
    "jnp.exp(jnp.sin({}) + SHIFT) / jnp.exp(jnp.cos({}) + SHIFT)",
    "jnp.log(jnp.exp(jnp.sin({}) - SHIFT) + jnp.exp(jnp.cos({}) - SHIFT)) + SHIFT",
    "jnp.log(jnp.exp(jnp.sin({}) + SHIFT) + jnp.exp(jnp.cos({}) + SHIFT)) - SHIFT",
    "jnp.log(make_positive({}) * BIG + make_positive({}) * BIG) - jnp.log(BIG)",
]  # fmt: skip
REDUCTIONS = [
    "jnp.sum({}, axis={})", "jnp.sum({}, axis={})", "jnp.mean({}, axis={})",
    "jnp.max(break_ties({}), axis={})", "jnp.prod(jnp.cos({}), axis={})",
    "special.logsumexp({}, axis={})",
]  # fmt: skip
ALONG_AXIS = [
    "jnp.cumsum({}, axis={})", "jnp.flip({}, axis={})", "jnp.roll({}, 1, axis={})",
    "jax.nn.log_softmax({}, axis={})", "jax.nn.softmax({}, axis={})", "shift_by_one({}, axis={})",
    "lax.cumprod(jnp.cos({}), axis={}, reverse=True)", "jnp.sort(break_ties({}), axis={})",
]  # fmt: skip
# `g` is in range for the short axis. `h` is not, so it is used with an explicit mode alone.
LOOKUPS = [
    "({})[d['g']]", "({})[d['g'] - K]", "jnp.take({}, d['g'], axis=0)",
    "jnp.take({}, d['h'], axis=0, mode='clip')", "jnp.take({}, d['h'], axis=0, mode='wrap')",
    "({}).at[d['h']].get(mode='fill', fill_value=0.5)", "({}).at[d['h']].get(mode='clip')",
    "jnp.nan_to_num(jnp.take({}, d['h'], axis=0))", "({})[jnp.arange(count_rows(d)) % K]",
    "({}).at[jnp.arange(count_rows(d))].get(mode='clip')",
    "({}).at[jnp.arange(count_rows(d))].get(mode='fill', fill_value=-1.0)",
    "jax.vmap(lambda t, i: t[i], (None, 0))({}, d['g'])",
    "jax.vmap(lambda t, i: t.at[i].get(mode='clip'), (None, 0))({}, d['h'])",
    "jnp.tensordot(jax.nn.one_hot(d['g'], K), {}, 1)",
]  # fmt: skip
LEAVES = {
    "": ["p[0]", "p[1]", "p[-1]", "jnp.exp(p[2])", "jnp.asarray(0.7)", "d['w'][0]", "p[d['i']]"],
    "n": [
        "d['x']", "d['x']", "d['y']", "1.0 * d['h']", "p[3] * d['x']", "d['X'] @ p[:K]",
        "(d['X'] * p[-K:]).sum(axis=1)", "p[d['g']]", "p.at[3 * d['h']].get(mode='clip')",
        "0.1 * jnp.arange(count_rows(d))",
        "special.xlogy(1.0 * d['g'], make_positive(p[4] * d['x']))",
    ],
    "k": ["p[:K]", "p[-K:]", "p[1 : K + 1][::-1]", "d['w']", "jnp.asarray(CONSTANTS[:K])"],
    "nk": ["d['X']", "d['X'] * p[:K]", "d['x'][:, None] + p[-K:]"],
    "kk": ["jnp.outer(p[:K], p[-K:])", "jnp.eye(K) * p[0]"],
}  # fmt: skip


@dataclass(frozen=True)
class Scope:
    depth: int
    variables: tuple[tuple[str, str], ...] = ()  # each name, with its shape
    is_nested: bool = False  # in a transformation whose derivatives come from JAX

    def descend(self, *variables, is_nested=False):
        return Scope(self.depth - 1, self.variables + variables, self.is_nested or is_nested)


class Generator:
    def __init__(self, random, configuration):
        self.choose, self._random = random.choice, random
        self._configuration, self._variable_count = configuration, 0

    def generate_program(self):
        shapes = self.choose([["n"]] * 12 + [["nk"]] * 4 + [[""], ["n", ""], ["n", "k"]])
        variables = (("u", "k"),) * self._configuration.has_latent
        scope = Scope(self.choose([1, 2, 2]), variables)
        outputs = [f"({self.generate(shape, scope)} + p[5]) ** 2" for shape in shapes]
        outputs += ["-(u**2)"] * self._configuration.has_latent
        return f"lambda p, d, u: [{', '.join(outputs)}]"

    def generate(self, shape, scope):
        if scope.depth <= 0:
            return self._generate_leaf(shape, scope)
        rules = [self._generate_unary] * 6 + [self._generate_binary] * 14
        rules += [self._generate_reduction, self._generate_indexing, self._generate_vmap] * 4
        rules += [self._generate_along_axis, self._generate_where, self._generate_product] * 2
        rules += [self._generate_extreme] * 2 + [self._generate_gradient, self._generate_nested]
        return f"({self.choose(rules)(shape, scope) or self._generate_binary(shape, scope)})"

    def _declare(self, shape):
        self._variable_count += 1
        return f"v{self._variable_count}", shape

    def _generate_leaf(self, shape, scope):
        names = [name for name, declared in scope.variables if declared == shape]
        if shape == "n" and self._configuration.has_latent:
            names += ["u[d['g']]", "u.at[d['h']].get(mode='clip')"]
        return self.choose(self.choose([names or LEAVES[shape], LEAVES[shape]]))

    def _generate_operands(self, shape, scope):
        """Return two expressions that broadcast to `shape`, in either order."""
        suffixes = {shape[k:] for k in range(len(shape) + 1)}
        options = [("{}", suffix) for suffix in [shape, *sorted(suffixes)]]
        options += [("({})[:, None]", shape[0])] if len(shape) == 2 else []
        template, other = self.choose(options)
        inner = scope.descend()
        return self.choose([list, reversed])(
            [self.generate(shape, inner), template.format(self.generate(other, inner))]
        )

    def _generate_unary(self, shape, scope):
        return self.choose(UNARY).format(self.generate(shape, scope.descend()))

    def _generate_binary(self, shape, scope):
        template = self.choose(BINARY * 6 + EXPENSIVE_BINARY)
        return template.format(*self._generate_operands(shape, scope))

    def _generate_extreme(self, shape, scope):
        if scope.is_nested:
            return None
        return self.choose(EXTREME).format(*self._generate_operands(shape, scope))

    def _generate_where(self, shape, scope):
        condition = self.generate(shape, Scope(0, scope.variables))
        return "jnp.where({} > 0.123, {}, {})".format(
            condition, *self._generate_operands(shape, scope)
        )

    def _generate_reduction(self, shape, scope):
        options = {"": ["n0", "k0"], "n": ["nk1"], "k": ["nk0", "kk0", "kk1"]}.get(shape)
        if not options:
            return None
        *source, axis = self.choose(options)
        operand = self.generate("".join(source), scope.descend())
        return self.choose(REDUCTIONS).format(operand, axis)

    def _generate_along_axis(self, shape, scope):
        if not shape:
            return None
        operand = self.generate(shape, scope.descend())
        return self.choose(ALONG_AXIS).format(operand, self.choose(range(len(shape))))

    def _generate_indexing(self, shape, scope):
        options = {
            "": [("({})[-1]", "n"), ("({})[0]", "n"), ("({}).at[9].get(mode='clip')", "k")],
            "n": [
                *((template, "k") for template in LOOKUPS),
                ("({})[jnp.arange(count_rows(d)), d['g']]", "nk"),
                ("jnp.take_along_axis({}, d['g'][:, None], axis=1)[:, 0]", "nk"),
                ("({})[d['g'], d['g'] // 2]", "kk"),
                ("({}).at[d['h'], d['g']].get(mode='fill', fill_value=2.0)", "kk"),
                ("({}).reshape(-1)[::K]", "nk"),
                ("({})[jnp.argsort(d['x'])]", "n"),
            ],
            "k": [
                ("jax.ops.segment_sum({}, d['g'], K)", "n"),
                ("({}).at[0].set(0.0)", "k"),
                ("jnp.diagonal({})", "kk"),
                ("({})[jnp.arange(K)[::-1]]", "k"),
                ("lax.dynamic_slice(jnp.tile({}, 2), (d['i'],), (K,))", "k"),
            ],
            "nk": [
                *((template, "kk") for template in LOOKUPS),
                ("gather_windows({}, d['h'])", "k"),
            ],
            "kk": [("({}).T", "kk"), ("jnp.diag({})", "k")],
        }
        template, source = self.choose(options[shape])
        return template.format(self.generate(source, scope.descend()))

    def _generate_product(self, shape, scope):
        options = {
            "": [("({}) @ ({})", "k", "k"), ("({}) @ ({})", "n", "n")],
            "n": [("({}) @ ({})", "nk", "k"), ("whiten({}, {}).sum(axis=1)", "nk", "kk")],
            "k": [("({}) @ ({})", "n", "nk"), ("({}) @ ({})", "kk", "k")],
            "nk": [("({}) @ ({})", "nk", "kk"), ("jnp.outer({}, {})", "n", "k")],
            "kk": [("({}).T @ ({})", "nk", "nk")],
        }
        template, *shapes = self.choose(options[shape])
        return template.format(*(self.generate(item, scope.descend()) for item in shapes))

    def _generate_vmap(self, shape, scope):
        if not shape:
            return None
        out_axis = self.choose(range(len(shape)))
        mapped, inner_shape = shape[out_axis], shape[:out_axis] + shape[out_axis + 1 :]
        options = [(mapped, 0), *((s, k) for s in ("nk", "kk") for k in (0, 1) if s[k] == mapped)]
        (source, in_axis), outer = self.choose(options), Scope(scope.depth - 2, scope.variables)
        name, variable_shape = variable = self._declare(source[:in_axis] + source[in_axis + 1 :])
        # The mapped variable is an operand itself, so that the function is batched.
        is_compatible = inner_shape.endswith(variable_shape)
        operands = [
            name if is_compatible else f"{name}.sum()",
            self.generate(inner_shape, scope.descend(variable)),
        ]
        template = self.choose(BINARY * 3 + EXPENSIVE_BINARY)
        body = template.format(*self.choose([list, reversed])(operands))
        argument = self.generate(source, outer)
        return f"jax.vmap(lambda {name}: {body}, {in_axis}, {out_axis})({argument})"

    def _generate_gradient(self, shape, scope):
        name, _ = variable = self._declare(shape)
        inner = self.generate(shape, scope.descend(variable, is_nested=True))
        body = self.choose(BINARY + EXPENSIVE_BINARY[:1]).format(name, inner)
        point = self.generate(shape, Scope(0, scope.variables))
        if "while_loop" in body or self.choose([True, False]):
            return f"differentiate_forward(lambda {name}: {body}, 1.0 * {point})"
        return f"jax.grad(lambda {name}: ({body}).sum())(1.0 * {point})"

    def _generate_nested(self, shape, scope):
        argument = f"1.0 * {self.generate(shape, Scope(0, scope.variables))}"
        templates = [
            "jax.jit({})({})",
            "jax.checkpoint({})({})",
            "lax.cond(d['w'][0] > p[0], {}, jnp.sin, {})",
            "repeat_by_fori_loop({}, {})",
            "repeat_by_while_loop({}, {})",
        ]
        if shape and self.choose([True, False]):
            templates, shape = ["lax.map({}, {})", "accumulate({}, {}, p[1])"], shape[1:]
        name, _ = variable = self._declare(shape)
        inner = self.generate(shape, scope.descend(variable, is_nested=True))
        return self.choose(templates).format(f"lambda {name}: jnp.sin({name} + {inner})", argument)


def make_positive(x):
    return 0.3 + x * x


def count_rows(data):
    return data["x"].shape[0]


def break_ties(x):
    """Separate equal elements, whose order would depend on rounding."""
    return x + sum(
        1e-3 * (k + 1.3) * lax.broadcasted_iota(float, x.shape, k) for k in range(x.ndim)
    )


def log_where_positive(x, y):
    return jnp.where(x > 0.123, jnp.log(jnp.where(x > 0.123, x, 1.0)), y)


def sum_log_fractions(a, b):
    share = a / (a + b)
    return special.xlogy(a, share) + special.xlog1py(2.0, -share) + jnp.log(1 - share) / 3


def shift_by_one(x, axis):
    head = lax.slice_in_dim(x, 0, x.shape[axis] - 1, axis=axis)
    return jnp.concatenate([jnp.zeros_like(x.sum(axis, keepdims=True)), head], axis)


def gather_windows(table, starts):
    numbers = lax.GatherDimensionNumbers((1,), (0,), (1,))
    padded = jnp.concatenate([table, 2 * table])[None]
    return lax.gather(padded, starts[:, None], numbers, (1, len(table)), mode="clip")


def whiten(x, matrix):
    factor = jnp.linalg.cholesky(matrix @ matrix.T + jnp.eye(len(matrix)))
    return linalg.solve_triangular(factor, x.T, lower=True).T


def differentiate_forward(function, x):
    return jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def repeat_by_fori_loop(function, x):
    return lax.fori_loop(0, 2, lambda _, x: function(x), x)


def repeat_by_while_loop(function, x):
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, function(s[1])), (0, x))[1]


def accumulate(function, sequence, decay):
    def advance(state, item):
        return (jnp.tanh(decay) * state + function(item),) * 2

    return lax.scan(advance, jnp.zeros(sequence.shape[1:]), sequence)[1]


@jax.custom_jvp
def custom_cube(x):
    return x**3


custom_cube.defjvps(lambda dx, _, x: 3 * x * x * dx)
CONSTANTS = np.array([0.4, -1.1, 0.9, 0.2])


def compile_program(source, configuration, is_extreme):
    """Return the function `(p, d, u)`, with magnitudes of 1e110 and 1e260 if `is_extreme`."""
    magnitudes = {"BIG": 1e110, "SHIFT": 600.0} if is_extreme else {"BIG": 1.0, "SHIFT": 0.0}
    modules = {"special": special, "stats": stats}
    return eval(source, globals() | modules | magnitudes | {"K": configuration.width})


ROW_COLUMNS = ("x", "y", "X", "g", "h")


def simulate_data(rng, configuration):
    row_count, width = configuration[:2]
    return {
        "x": rng.normal(size=row_count),
        "y": rng.uniform(0.5, 2, row_count),
        "X": rng.normal(size=(row_count, width)),
        "g": rng.integers(0, width, row_count),
        "h": rng.integers(-width - 2, width + 2, row_count),
        "w": rng.normal(size=width),
        "i": np.array(1),
    }
