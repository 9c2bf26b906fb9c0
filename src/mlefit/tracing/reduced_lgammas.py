"""Move n lgamma(x) out of a sum of lgamma(x + a) over rows, so that it can cancel outside it."""

import math

import jax.numpy as jnp
from jax import lax

from .gamma_differences import subtract_lgammas
from .linear_forms import ProgramEditor, add_forms, is_varying
from .program import Op, Value


def split_reduced_lgammas(ops: list[Op]) -> list[Op]:
    """Return `ops`, with each such sum rewritten if they also have lgamma(x) of a scalar x."""
    analysis, editor = ProgramEditor(), ProgramEditor()
    for op in ops:
        analysis.append_op(op)
    arguments = (op.inputs[0] for op in ops if op.name == "lgamma" and op.is_varying)
    bases = {analysis.get_original(value) for value in arguments if not value.shape}
    for op in ops:
        is_total = op.name == "reduce_sum" and op.is_varying and not op.outputs[0].shape
        if is_total and op.outputs[0].dtype == float and (result := _split_sum(editor, op, bases)):
            editor.replace_op(op, result)
        else:
            editor.append_op(op)
    return editor.ops


def _split_sum(editor: ProgramEditor, op: Op, bases: set[Value]) -> Value | None:
    form, shape = editor.get_form(op.inputs[0]), op.inputs[0].shape
    calls = [(x, x.op) for x in form if x and x.is_varying and x.op and x.op.name == "lgamma"]
    if len(calls) != 1:  # Several may pair within each row.
        return None
    ((call, call_op),) = calls
    argument = editor.get_form(call_op.inputs[0])
    if not (base := next((x for x in argument if x in bases), None)):
        return None
    if is_varying(offset := add_forms(argument, {base: -1.0})):
        return None
    difference = editor.apply_function(subtract_lgammas, base, editor.build_form(offset))
    terms = editor.build_form(add_forms(form, {call: -1.0, difference: 1.0}, form[call]))
    total = editor.apply_function(lambda terms: jnp.broadcast_to(terms, shape).sum(), terms)
    constant = editor.apply_function(lax.lgamma, base)
    return editor.build_form({total: 1.0, constant: form[call] * math.prod(shape)})
