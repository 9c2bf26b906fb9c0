"""Pair the logarithms and log-gammas of a sum that cancel, wherever they stand in it.

A sum is expanded into calls of those functions, each with a polynomial as its coefficient. The call
f(x + a) becomes f(x) plus an accurate difference, if that cancels part of the coefficient of f(x).
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .gamma_differences import betaln, subtract_lgammas
from .linear_forms import (
    MAX_TERM_COUNT,
    LinearForm,
    ProgramEditor,
    add_forms,
    combine_terms,
    is_identity,
    is_varying,
)
from .program import Op, Value

# The coefficient of each product of values.
type _Polynomial = dict[tuple[Value, ...], float]
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "log": lax.log,
    "lgamma": lax.lgamma,
    "betaln": betaln,
}


class _Call(NamedTuple):
    function: str
    arguments: tuple[Value, ...]


# The coefficient of each call, and at None all other terms.
type _Sum = dict[_Call | None, _Polynomial]


def pair_logarithms(ops: list[Op], outputs: list[Value]) -> list[Op]:
    """Return `ops`, with each sum rewritten that has a pair and is not a part of a longer one."""
    analysis, sums = ProgramEditor(), dict[Value, _Sum]()
    for op in ops:
        analysis.append_op(op)
        terms = _expand_op(analysis, op, sums)
        if terms and sum(map(len, terms.values())) <= MAX_TERM_COUNT:
            sums[op.outputs[0]] = terms
    roots = set(outputs)
    for op in reversed(ops):
        is_expanded = any(x in sums for x in op.outputs) and not _match_call(analysis, op)
        if not is_expanded or (op.outputs[0] in roots and op.name not in ("add", "sub")):
            roots.update(op.inputs)

    editor = ProgramEditor()
    for op in ops:
        is_root = op.name in ("add", "sub") and op.outputs[0] in roots and op.outputs[0] in sums
        if is_root and (result := _SumRewriter(editor, sums[op.outputs[0]]).rewrite_sum()):
            editor.replace_op(op, result)
        else:
            editor.append_op(op)
    return editor.ops


def _match_call(editor: ProgramEditor, op: Op) -> _Call | None:
    function = op.params["function"] if op.name == "gamma_function" else op.name
    if function in _FUNCTIONS and op.is_varying and op.outputs[0].dtype == float:
        return _Call(function, tuple(map(editor.get_original, op.inputs)))
    return None


def _add_term(terms: _Sum, call: _Call | None, coefficient: _Polynomial, scale: float = 1) -> None:
    scaled = ((factors, scale * c) for factors, c in coefficient.items())
    terms[call] = combine_terms([*terms.get(call, {}).items(), *scaled])
    if not terms[call]:
        del terms[call]


def _multiply_polynomial(polynomial: _Polynomial, factor: Value) -> _Polynomial:
    return {(*factors, factor): c for factors, c in polynomial.items()}


def _expand_op(editor: ProgramEditor, op: Op, sums: dict[Value, _Sum]) -> _Sum | None:
    """Return the result of `op` as a sum, if that has a call, from the `sums` of its operands."""
    if call := _match_call(editor, op):
        return {call: {(): 1.0}}
    if not (expanded := [value for value in op.inputs if value in sums]):
        return None
    if scales := (1.0,) if is_identity(op) else editor.get_scales(op):
        terms: _Sum = {}
        for value, scale in zip(op.inputs, scales):
            for call, coefficient in sums.get(value, {None: {(value,): 1.0}}).items():
                _add_term(terms, call, coefficient, scale)
        return terms
    if op.name == "mul" and len(expanded) == 1:
        factor = op.inputs[op.inputs[0] is expanded[0]]
        return {call: _multiply_polynomial(p, factor) for call, p in sums[expanded[0]].items()}
    return None


class _SumRewriter:
    def __init__(self, editor: ProgramEditor, terms: _Sum) -> None:
        self._editor, self._terms = editor, dict(terms)

    def rewrite_sum(self) -> Value | None:
        """Return the sum with its pairs replaced, or None if it has none."""
        editor, terms, original = self._editor, self._terms, dict(self._terms)
        for pair in self._iter_pairs("betaln"):
            self._split_betalns(*pair)
        # A difference in the data is the surest sign of a pair.
        for function, may_vary in ("lgamma", False), ("lgamma", True), ("log", True):
            for call, base in self._iter_pairs(function):
                offset = self._find_offset(call.arguments[0], base.arguments[0], function == "log")
                if offset and (may_vary or not is_varying(offset)):
                    self._replace_pair(call, base, offset)
        if terms == original:
            return None
        parts = list(terms.pop(None, {}).items())
        for call in filter(None, terms):
            value = editor.apply_function(_FUNCTIONS[call.function], *call.arguments)
            parts.append(((editor.build_polynomial(terms[call].items()), value), 1.0))
        return editor.build_polynomial(parts)

    def _iter_pairs(self, function: str) -> Iterator[tuple[_Call, _Call]]:
        """Yield the calls of `function` whose coefficients cancel, while both are in the sum."""
        calls = [call for call in self._terms if call and call.function == function]
        for call, base in itertools.permutations(calls, 2):
            if call in self._terms and base in self._terms:
                cancelled = self._expand_terms(base).keys() - self._expand_terms(call, base).keys()
                # The rounding error of a logarithm is small unless its coefficient grows.
                if any(function != "log" or is_varying(factors) for factors in cancelled):
                    yield call, base

    def _expand_terms(self, *calls: _Call) -> _Polynomial:
        """Return the total coefficient of `calls`, in a form in which equal products are merged."""
        monomials = []
        for factors, scale in (term for call in calls for term in self._terms[call].items()):
            products: list[tuple[tuple[Value, ...], float]] = [((), scale)]
            for factor in factors:
                form = self._editor.get_form(factor)
                form = form if len(form) * len(products) <= MAX_TERM_COUNT else {factor: 1.0}
                pairs = itertools.product(products, form.items())
                products = [((*p, x) if x else p, a * b) for (p, a), (x, b) in pairs]
            monomials += products
        first: dict[tuple[int, ...], tuple[Value, ...]] = {}
        keys = (first.setdefault(tuple(sorted(map(id, p))), p) for p, _ in monomials)
        return combine_terms(zip(keys, (c for _, c in monomials)))

    def _find_offset(self, total: Value, base: Value, is_whole: bool = False) -> LinearForm | None:
        """Return `total - base`, if no varying term of `base`, or if `is_whole` none, is left."""
        form = self._editor.get_form(base)
        offset = add_forms(self._editor.get_form(total), form, -1.0)
        left = offset.keys() & form.keys()
        is_shorter = len(form) <= len(self._editor.get_form(total))
        return offset if is_shorter and not (left if is_whole else is_varying(left)) else None

    def _split_betalns(self, call: _Call, base: _Call) -> None:
        """Write betaln(a + i, b + j) and betaln(a, b) as log-gammas, which pair up three times."""
        for arguments in base.arguments, base.arguments[::-1]:
            if None not in map(self._find_offset, call.arguments, arguments):
                break
        else:
            return
        for beta in call, base:
            coefficient = self._terms.pop(beta)
            total = self._editor.apply_function(jnp.add, *beta.arguments)
            for argument, sign in zip((*beta.arguments, total), (1.0, 1.0, -1.0)):
                _add_term(self._terms, _Call("lgamma", (argument,)), coefficient, sign)

    def _replace_pair(self, call: _Call, base: _Call, offset: LinearForm) -> None:
        editor, terms, (x,) = self._editor, self._terms, base.arguments
        merged = self._expand_terms(call, base)
        coefficient, _ = terms.pop(call), terms.pop(base)
        _add_term(terms, base, merged)
        a = editor.build_form(offset)
        others = (other for other in terms if other and other.function == "lgamma")
        third = next((y for y in others if editor.get_form(y.arguments[0]) == offset), None)
        if call.function == "log":
            difference = editor.apply_function(lambda x, a: jnp.log1p(a / x), x, a)
        elif third:  # Either argument of a beta function may be the large one.
            _add_term(terms, third, coefficient)
            difference = editor.apply_function(lambda x, a: -betaln(x, a), x, a)
        else:
            difference = editor.apply_function(subtract_lgammas, x, a)
        _add_term(terms, None, _multiply_polynomial(coefficient, difference))
