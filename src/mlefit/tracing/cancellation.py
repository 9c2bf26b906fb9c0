"""Rewrite the expressions of a program that cancel near a limit of the parameters.

A negative binomial of size r has lgamma(y + r) - lgamma(r) and r log(r / (r + mean)), whose
rounding errors grow with r while the distance from the Poisson limit shrinks. This module rewrites
single operations, and `log_differences.py` pairs the terms of sums. All backends use the result.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special

from .jax_compat import XLOG1PY_RULE, XLOGY_RULE, get_body
from .linear_forms import LinearForm, ProgramEditor, add_forms, is_varying
from .log_differences import pair_logarithms
from .primitives import COPIES, SIGNED_SUMS
from .program import (
    Environment,
    Op,
    Value,
    list_required_ops,
    restore_dtype,
)
from .reduced_lgammas import split_reduced_lgammas
from .traversal import inline_body

_LINEAR = COPIES | SIGNED_SUMS | {"div", "mul", "reduce_sum", "select_n"}


def remove_cancellations(ops: list[Op], outputs: list[Value]) -> list[Op]:
    """Return operations that compute the same `outputs` as `ops`, with less rounding error."""
    ops = split_reduced_lgammas(ops)
    editor, amplified = ProgramEditor(), _find_amplified_values(ops)
    for op in ops:
        if op.name == "scan" and op.is_varying:
            op = _rewrite_scan(op)
        result = None
        if op.is_varying and len(op.outputs) == 1 and op.outputs[0].dtype == np.float64:
            is_amplified = op.outputs[0] in amplified
            result = _rewrite_sum(editor, op) or _rewrite_logarithm(editor, op, is_amplified)
        if result and result.is_varying:
            editor.replace_op(op, result)
        else:
            editor.append_op(op)
    ops = list_required_ops(outputs, editor.ops, keep_effects=True)
    return list_required_ops(outputs, pair_logarithms(ops, outputs), keep_effects=True)


def _rewrite_scan(op: Op) -> Op:
    """Return `op` with its body rewritten, or `op` itself if nothing in that cancels."""
    jaxpr = get_body(op.params)
    body = inline_body(op, jaxpr, op.inputs)
    inputs, ops, outputs = body.inputs, body.ops, body.outputs
    if set(rewritten := remove_cancellations(ops, outputs)) <= set(ops):
        return op

    def evaluate(*arrays: Array) -> list[Array]:
        results = Environment(zip(inputs, arrays)).run(rewritten, Op.bind)
        return [restore_dtype(results[value], value) for value in outputs]

    new_body = jax.make_jaxpr(evaluate)(*(value.spec for value in inputs))
    if new_body.consts:  # which a scan does not accept
        return op
    params = {key: new_body if item is jaxpr else item for key, item in op.params.items()}
    new = Op(op.equation.replace(params=params), op.inputs, op.is_literal)
    new.outputs = op.outputs
    for value in new.outputs:
        value.op = new
    return new


def _find_amplified_values(ops: list[Op]) -> set[Value]:
    """Return the values whose rounding error a function of the parameters multiplies."""
    amplified: set[Value] = set()
    for op in reversed(ops):
        if op.name in ("mul", "div") and op.inputs[1].is_varying:
            amplified.update(op.inputs[: 1 + (op.name == "mul" and op.inputs[0].is_varying)])
        if op.name in _LINEAR and not amplified.isdisjoint(op.outputs):
            amplified.update(op.inputs)
    return amplified


def _match_fraction(
    editor: ProgramEditor, form: LinearForm, sign: float = 1.0
) -> tuple[Value, LinearForm, Value] | None:
    """Return a, b and a + b if `form` is `sign` * a / (a + b)."""
    match list(form.items()):
        case [(Value(op=Op(name="div") as op), coefficient)] if coefficient == sign:
            numerator, denominator = map(editor.get_form, op.inputs)
            rest = add_forms(denominator, numerator, -1.0)
            if numerator and rest and is_varying(denominator) and rest.keys().isdisjoint(numerator):
                return op.inputs[0], rest, op.inputs[1]
    return None


def _build_complement(editor: ProgramEditor, form: LinearForm) -> Value | None:
    """Return b / (a + b) if `form` is 1 - a / (a + b)."""
    if fraction := _match_fraction(editor, add_forms(form, {None: -1.0}), -1.0):
        return editor.apply_function(jnp.divide, editor.build_form(fraction[1]), fraction[2])
    return None


def _rewrite_sum(editor: ProgramEditor, op: Op) -> Value | None:
    """Rewrite (a + b) - a and 1 - a / (a + b)."""
    if op.name not in ("add", "sub"):
        return None
    left, right = map(editor.get_form, op.inputs)
    form = add_forms(left, right, 1.0 if op.name == "add" else -1.0)
    if is_varying(left.keys() - form.keys()):
        return editor.build_form(form)
    return _build_complement(editor, form)


def _rewrite_logarithm(editor: ProgramEditor, op: Op, is_amplified: bool) -> Value | None:
    """Rewrite log1p(-a / (a + b)) and, if it `is_amplified`, log(1 + u) or log(a / (a + b))."""
    is_log1p = op.name == "log1p" or op.rule == XLOG1PY_RULE
    if not (is_log1p or op.name == "log" or op.rule == XLOGY_RULE):
        return None
    *factors, argument = op.inputs
    log, log1p = (special.xlogy, special.xlog1py) if factors else (jnp.log, jnp.log1p)
    form, complement = editor.get_form(argument), None
    if is_log1p:
        if not (complement := _build_complement(editor, add_forms(form, {None: 1.0}))):
            return None
        form = editor.get_form(complement)
    if is_amplified or is_varying(factors):
        if form.get(None) == 1.0:
            return editor.apply_function(
                log1p, *factors, editor.build_form(add_forms(form, {None: -1.0}))
            )
        if fraction := _match_fraction(editor, form):
            ratio = editor.apply_function(jnp.divide, editor.build_form(fraction[1]), fraction[0])
            return editor.apply_function(lambda *args: -log1p(*args), *factors, ratio)
    return complement and editor.apply_function(log, *factors, complement)
