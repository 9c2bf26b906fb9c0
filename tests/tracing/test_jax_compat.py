"""JAX still has each private or unstable name that `jax_compat` relies on.

A name that is imported fails the import of mlefit when it moves. These tests cover those that are
only matched, which would otherwise stop matching without an error.
"""

import ast
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.scipy import special

from mlefit.tracing import jax_compat
from mlefit.tracing.jax_patterns import find_replacement
from mlefit.tracing.program import Program, count_scan_operands

X, INDICES = np.ones(3, np.float32), np.arange(3, dtype=np.int32)
NEW_IN_0_12 = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="new in JAX 0.12")


def find_equation(prefix, function, *arguments):
    """Return the first equation of `function`, at any depth, whose name starts with `prefix`."""
    equations = list(jax_compat.iter_equations(jax.make_jaxpr(function)(*arguments).eqns))
    names = [equation.primitive.name for equation in equations]
    matches = [equation for equation, name in zip(equations, names) if name.startswith(prefix)]
    assert matches, f"JAX no longer traces `{prefix}` here, but {names}"
    return matches[0]


@jax.custom_vjp
def identity_with_vjp(x):
    return x


identity_with_vjp.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))


def run_scan(x):
    return lax.scan(lambda carry, y: (carry + x.sum(), y), x, x)


def run_while(x):
    return lax.while_loop(lambda y: y[0] < x[0], lambda y: y + 2 * x, x)


def run_cond(x):
    return lax.cond(x[0] > 0, jnp.sin, jnp.cos, x)


def run_solve(x):
    return jnp.linalg.solve(jnp.diag(x), x)


# By primitive: a function that traces to it, and the parameters that mlefit reads.
PRIMITIVE_PARAMS = {
    "jit": (jax.jit(jnp.sin), ["jaxpr", "name"]),
    "scan": (run_scan, ["jaxpr", "length", "reverse"]),
    "while": (run_while, ["body_jaxpr", "body_nconsts", "cond_jaxpr", "cond_nconsts"]),
    "cond": (run_cond, ["branches"]),
    "custom_linear_solve": (run_solve, ["const_lengths", "jaxprs"]),
    "custom_jvp_call": (jax.nn.relu, ["call_jaxpr", "jvp_jaxpr_fun", "num_consts"]),
    "custom_vjp_call": (identity_with_vjp, ["call_jaxpr", "num_consts"]),
    "pure_callback": (lambda x: jax.pure_callback(np.sin, X, x), ["callback", "result_avals"]),
    "gather": (lambda x: x[INDICES], ["dimension_numbers", "fill_value", "mode", "slice_sizes"]),
    "scatter-add": (lambda x: x.at[INDICES].add(x), ["dimension_numbers", "mode"]),
    "dynamic_slice": (lambda x: lax.dynamic_slice(x, [x.argmax()], [2]), ["slice_sizes"]),
    "dynamic_update_slice": (lambda x: lax.dynamic_update_slice(x, x[:1], [x.argmax()]), []),
}


@pytest.mark.parametrize("name", PRIMITIVE_PARAMS)
def test_primitive_has_its_name_and_params(name):
    function, keys = PRIMITIVE_PARAMS[name]
    equation = find_equation(name, function, X)
    assert equation.primitive.name == name
    missing = set(keys) - set(equation.params)
    assert not missing, f"`{name}` no longer has {missing}, but {list(equation.params)}"


@pytest.mark.parametrize("name", ["cond", "custom_linear_solve", "scan", "while"])
def test_bodies_receive_their_operands(name):
    equation = find_equation(name, PRIMITIVE_PARAMS[name][0], X)
    bodies = jax_compat.list_bodies(name, equation.params, list(equation.invars))
    assert bodies
    for jaxpr, operands in bodies:
        assert len(jaxpr.invars) == len(operands)
        assert name == "scan" or jaxpr.in_avals == [var.aval for var in operands]


def test_scan_operands_are_constants_then_carry():
    program = Program(jax.make_jaxpr(run_scan)(X))
    assert count_scan_operands(program.ops[-1]) == (1, 1)


def test_jaxpr_holds_its_constants():
    jaxpr = jax.make_jaxpr(lambda x: x * np.arange(3.0))(X)
    assert isinstance(jaxpr, jax_compat.Jaxpr) and len(jaxpr.consts) == len(jaxpr.constvars) == 1
    assert len(jax_compat.convert_constvars_jaxpr(jaxpr).invars) == 2


def test_dce_jaxpr_returns_the_used_inputs():
    jaxpr = jax.make_jaxpr(lambda a, b: (-a, -b))(X, X)
    assert jax_compat.dce_jaxpr(jaxpr, [False, True])[1] == [False, True]


@pytest.mark.parametrize(
    ("rule", "function"),
    [
        (jax_compat.LOGADDEXP_RULE, lambda x: jnp.logaddexp(x, x)),
        pytest.param(jax_compat.LOGSUMEXP_RULE, special.logsumexp, marks=NEW_IN_0_12),
        (jax_compat.XLOGY_RULE, lambda x: special.xlogy(x, x)),
        (jax_compat.XLOG1PY_RULE, lambda x: special.xlog1py(x, x)),
    ],
)
def test_builtin_rule_has_its_name(rule, function):
    equation = find_equation("custom_jvp_call", function, X)
    assert jax_compat.get_builtin_rule(equation.params) == rule


def test_user_rule_with_a_builtin_name_is_not_builtin():
    def _xlogy_jvp(primals, tangents):
        return primals[0], tangents[0]

    function = jax.custom_jvp(lambda x: x)
    function.defjvp(_xlogy_jvp)
    assert jax_compat.get_builtin_rule(find_equation("custom_jvp", function, X).params) is None


@pytest.mark.parametrize(
    ("name", "function"),
    [
        pytest.param(jax_compat.BETALN_NAME, lambda x: special.betaln(x, x), marks=NEW_IN_0_12),
        ("diagonal", jnp.diagonal),
    ],
)
def test_library_function_is_recognised(name, function):
    with jax.enable_x64(True):
        equation = find_equation("jit", function, np.ones((2, 2)))
        assert jax_compat.get_library_name(jax_compat.get_body(equation.params)) == name
        assert equation.params["name"] == name
        assert find_replacement(equation) is not None


def test_call_site_shows_clip_mode():
    clipped = find_equation("dynamic_slice", lambda x, k: x.at[k].get(mode="clip"), X, 0)
    plain = find_equation("dynamic_slice", lambda x, k: x[k], X, 0)
    assert jax_compat.CallSite(clipped).has_clip_mode, "`.at[].get` has other stack frames"
    assert not jax_compat.CallSite(plain).has_clip_mode
    assert not jax_compat.CallSite(plain).is_in_installed_package


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: jnp.nonzero(x, size=2), id="nonzero"),
        pytest.param(lambda x: jnp.repeat(x, x.astype(int), total_repeat_length=2), id="repeat"),
        pytest.param(lambda x: jnp.unique(x, size=2), id="unique"),
    ],
)
def test_call_site_shows_truncating_function(function):
    equations = jax_compat.iter_equations(jax.make_jaxpr(function)(X).eqns)
    assert any(jax_compat.CallSite(equation).is_truncating for equation in equations)


def test_vmapped_dynamic_slice_is_recognised():
    function = jax.vmap(lambda x, k: lax.dynamic_slice(x, [k], [1]), (None, 0))
    vmapped = find_equation("gather", function, X, INDICES)
    plain = find_equation("gather", lambda x: jnp.take(x, INDICES, mode="clip"), X)
    assert jax_compat.is_dynamic_slice("gather", vmapped.params)
    assert not jax_compat.is_dynamic_slice("gather", plain.params)


def test_symbolic_dimension_is_read_by_dim_as_value():
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("n"), np.float32)
    find_equation("dim_as_value", lambda x: x / x.shape[0], spec)


@pytest.mark.parametrize("name", ["__eq__", "__ne__"])
def test_comparison_of_tracers_is_intercepted(name):
    calls = []
    with jax_compat.intercept_method(jax_compat.Tracer, name, lambda _, *args: calls.append(args)):
        jax.make_jaxpr(lambda x: getattr(x, name)("level"))(X)
    assert [other for _, other in calls] == ["level"]


def test_comparison_of_symbolic_dimensions_is_intercepted():
    (n,) = export.symbolic_shape("n")
    with jax_compat.intercept_method(type(n), "__eq__", lambda *_: True):
        assert n == 5
    assert n != 5


def test_only_jax_compat_imports_unstable_modules():
    unstable = re.compile(r"jax\.(_src|core|extend|interpreters)\b")
    for path in Path(jax_compat.__file__).parents[1].rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom) and path.stem != "jax_compat":
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                assert not any(unstable.match(prefix + alias.name) for alias in node.names), path
