"""The kernel that runs the generated solver on a GPU, with a *team* of threads for each request.

A team is one thread, or whole warps that divide the rows of a dataset. Its threads then take the
same Newton steps, since `combine` gives each of them the same bits for each sum over the rows.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.opcodes import REDUCTIONS, Opcode
from ...solvers.modified_cholesky import EliminationOrder
from ..codegen.arithmetic import LIBRARY_FUNCTIONS
from ..codegen.builder import FunctionBuilder, Operand
from ..codegen.memory import ArrayFormat, Header, Lanes, MemoryPlan
from ..codegen.nodes import SPECIAL_FUNCTIONS
from ..codegen.objective import generate_evaluate, generate_prepare
from ..codegen.solver import SETTING_COUNT, generate_solver
from .ptx import KERNEL_NAME, WARP_SIZE

# The parameters of a kernel may take 4 KB.
_MAX_PARAMETER_COUNT = 512


class Launch[Word](NamedTuple):
    """The first parameters of the kernel. The solver's settings and the plan's words follow."""

    requests: Word
    outputs: Word
    scratch: Word  # in which the threads of a warp are interleaved
    lengths: Word
    needs_host: Word  # a word that is set if a result needs the C library
    arrivals: Word  # a zeroed word for each team, which counts the warps at its barriers
    partial_sums: Word  # `count_sums` numbers for each warp
    request_count: Word
    team_count: Word
    team_size: Word
    vector_count: Word  # of the scratch of one thread


_POINTER_COUNT = Launch._fields.index("request_count")

# What `combine` and the library functions need of `Launch`. All threads store the same values.
_SHARED_FIELDS = "needs_host", "arrivals", "partial_sums", "team_size"
_SHARED_VARIABLES = "\n".join(
    f"@{name} = internal addrspace(3) global i64 undef" for name in _SHARED_FIELDS
)

# Only an argument beyond the range of the generated function reaches one of these.
_LIBRARY_FUNCTION = """
define double @{name}(double %x) {{
    %magnitude = call double @llvm.fabs(double %x)
    %is_finite = fcmp olt double %magnitude, 0x7FF0000000000000
    br i1 %is_finite, label %report, label %exit
report:
    %address = load i64, ptr addrspace(3) @needs_host
    %flag = inttoptr i64 %address to ptr
    store i64 1, ptr %flag
    br label %exit
exit:
    ret double 0x7FF8000000000000
}}"""
_PARTIAL_FUNCTIONS = sorted(LIBRARY_FUNCTIONS & {x.name.lower() for x in SPECIAL_FUNCTIONS})

# The warps of a team may be in different blocks, so they meet at a counter in global memory.
_COMBINE = """
declare i64 @get_thread_index()
declare void @synchronize_warp() convergent
declare double @sum_warp(double) convergent

define void @wait_for_team(ptr %arrivals, i64 %warp_count, i1 %is_leader) convergent {{
    call void @synchronize_warp()
    br i1 %is_leader, label %arrive, label %exit
arrive:
    fence seq_cst
    %ticket = atomicrmw add ptr %arrivals, i64 1 monotonic
    %rank = urem i64 %ticket, %warp_count
    %first = sub i64 %ticket, %rank
    %target = add i64 %first, %warp_count
    br label %poll
poll:
    %count = load volatile i64, ptr %arrivals
    %is_early = icmp ult i64 %count, %target
    br i1 %is_early, label %poll, label %acquire
acquire:
    fence seq_cst
    br label %exit
exit:
    call void @synchronize_warp()
    ret void
}}

define void @sum_over_warp(ptr %array, i64 %length) convergent {{
entry:
    br label %element
element:
    %k = phi i64 [0, %entry], [%next, %element]
    %pointer = getelementptr double, ptr %array, i64 %k
    %term = load double, ptr %pointer
    %sum = call double @sum_warp(double %term)
    store double %sum, ptr %pointer
    %next = add i64 %k, 1
    %has_more = icmp slt i64 %next, %length
    br i1 %has_more, label %element, label %exit
exit:
    ret void
}}

; Set `target` to `source`, or add to it. Volatile accesses bypass the cache of a multiprocessor.
define void @transfer(ptr %target, ptr %source, i64 %length, i1 %is_publishing) {{
entry:
    br label %element
element:
    %k = phi i64 [0, %entry], [%next, %advance]
    %from = getelementptr double, ptr %source, i64 %k
    %to = getelementptr double, ptr %target, i64 %k
    br i1 %is_publishing, label %publish, label %accumulate
publish:
    %own = load double, ptr %from
    store volatile double %own, ptr %to
    br label %advance
accumulate:
    %term = load volatile double, ptr %from
    %old = load double, ptr %to
    %new = fadd double %old, %term
    store double %new, ptr %to
    br label %advance
advance:
    %next = add i64 %k, 1
    %has_more = icmp slt i64 %next, %length
    br i1 %has_more, label %element, label %exit
exit:
    ret void
}}

define void @combine(i64 %part_index, ptr %array, i64 %length) convergent {{
    call void @sum_over_warp(ptr %array, i64 %length)
    %team_size = load i64, ptr addrspace(3) @team_size
    %warp_count = udiv i64 %team_size, {warp_size}
    %has_one_warp = icmp eq i64 %warp_count, 1
    br i1 %has_one_warp, label %exit, label %locate
locate:
    %thread = call i64 @get_thread_index()
    %team = udiv i64 %thread, %team_size
    %warp = udiv i64 %thread, {warp_size}
    %lane = urem i64 %thread, {warp_size}
    %is_leader = icmp eq i64 %lane, 0
    %arrivals_address = load i64, ptr addrspace(3) @arrivals
    %all_arrivals = inttoptr i64 %arrivals_address to ptr
    %arrivals = getelementptr i64, ptr %all_arrivals, i64 %team
    %sums_address = load i64, ptr addrspace(3) @partial_sums
    %sums = inttoptr i64 %sums_address to ptr
    %first_warp = mul i64 %team, %warp_count
    br i1 %is_leader, label %publish, label %meet
publish:
    %own = getelementptr [{sum_count} x double], ptr %sums, i64 %warp
    call void @transfer(ptr %own, ptr %array, i64 %length, i1 true)
    br label %meet
meet:
    call void @wait_for_team(ptr %arrivals, i64 %warp_count, i1 %is_leader)
    %byte_count = mul i64 %length, 8
    call void @llvm.memset(ptr %array, i8 0, i64 %byte_count, i1 false)
    br label %test
test:
    %k = phi i64 [%lane, %meet], [%next, %accumulate]
    %has_more = icmp ult i64 %k, %warp_count
    br i1 %has_more, label %accumulate, label %finish
accumulate:
    %other_warp = add i64 %first_warp, %k
    %other = getelementptr [{sum_count} x double], ptr %sums, i64 %other_warp
    call void @transfer(ptr %array, ptr %other, i64 %length, i1 false)
    %next = add i64 %k, {warp_size}
    br label %test
finish:
    call void @sum_over_warp(ptr %array, i64 %length)
    call void @wait_for_team(ptr %arrivals, i64 %warp_count, i1 %is_leader)
    br label %exit
exit:
    ret void
}}"""


def count_sums(plan: MemoryPlan) -> int:
    """Return a bound on the number of sums in one loop."""
    return max(sum(node.opcode in REDUCTIONS for node in plan.kernel.nodes), 1)


def _count_plan_words(plan: MemoryPlan) -> int:
    counter = itertools.count()
    plan.parse_context(counter)
    return next(counter) - len(Header._fields)


def explain_unsupported(plan: MemoryPlan) -> str | None:
    """Return what `plan` needs that the host has and a GPU lacks."""
    for node in plan.kernel.nodes:
        name = node.opcode.name.lower()
        # PTX has no exact remainder, and only that by 1 is generated without it.
        is_remainder = node.opcode is Opcode.REM and node.dtype.kind == "f"
        is_remainder = is_remainder and node.args[1].constant != 1
        if is_remainder or (name in LIBRARY_FUNCTIONS and name not in _PARTIAL_FUNCTIONS):
            return f"it has `{name}`, which generated code takes from the host's C library"
    if len(Launch._fields) + SETTING_COUNT + _count_plan_words(plan) > _MAX_PARAMETER_COUNT:
        return f"it reads {len(plan.arrays)} arrays, which exceed the parameters of a kernel"
    return None


def _generate_entry(plan: MemoryPlan, splits_rows: bool) -> str:
    """Return the kernel, in which each team solves a range of consecutive requests."""
    word_count = len(Launch._fields) - _POINTER_COUNT + SETTING_COUNT + _count_plan_words(plan)
    builder = FunctionBuilder(KERNEL_NAME, ["ptr"] * _POINTER_COUNT + ["i64"] * word_count, 1)
    parameters, compute = iter(builder.parameters), builder.compute_word
    launch: Launch[Operand] = Launch._make(itertools.islice(parameters, len(Launch._fields)))

    def as_word(operand: Operand) -> Operand:
        is_pointer = operand.type == "ptr"
        return builder.emit(f"ptrtoint {operand} to i64", "i64") if is_pointer else operand

    def store_words(words: list[Operand]) -> Operand:
        builder.store_vectors(list(map(as_word, words)), array := builder.allocate(len(words)))
        return array

    for name in _SHARED_FIELDS:
        builder.store(as_word(getattr(launch, name)), Operand("ptr addrspace(3)", f"@{name}"))
    thread = builder.emit("call i64 @get_thread_index()", "i64")
    team_size = launch.team_size if splits_rows else Operand("i64", "1")
    team, part_index = (compute(name, thread, team_size) for name in ("udiv", "urem"))
    settings = store_words(list(itertools.islice(parameters, SETTING_COUNT)))
    header = Header(part_index, team_size, Operand("ptr", "@combine"), launch.lengths)
    context = store_words([*header, *parameters])
    warp_start = compute("mul", compute("and", thread, -WARP_SIZE), launch.vector_count)
    scratch = builder.offset(
        launch.scratch, compute("add", warp_start, compute("urem", thread, WARP_SIZE))
    )
    # The range is empty for a thread beyond the last team.
    first, end = (
        compute("udiv", compute("mul", k, launch.request_count), launch.team_count)
        for k in (team, compute("smin", compute("add", team, 1), launch.team_count))
    )
    # The host stops between launches, since the threads of a team must not stop at different steps.
    stop = store_words([Operand("i64", "0")])
    objective = Operand("ptr", "@prepare"), Operand("ptr", "@evaluate"), context, scratch
    arrays = launch.requests, launch.outputs, settings, stop
    builder.invoke(Operand("ptr", "@solve"), *objective, *arrays, first, end, launch.request_count)
    builder.declare("declare void @prepare(ptr, ptr, ptr)")
    builder.declare("declare void @evaluate(ptr, ptr, ptr, ptr)")
    builder.declare(f"declare void @solve({'ptr, ' * 8}i64, i64, i64)")
    return str(builder).replace("define void", "define ptx_kernel void")


def generate_assemblies(
    plan: MemoryPlan,
    size: int,
    order: EliminationOrder,
    formats: Sequence[ArrayFormat],
    splits_rows: bool,
) -> list[str]:
    """Return the LLVM modules of the kernel for `size` coordinates, with its entry first."""
    lanes = Lanes(1, splits_rows, WARP_SIZE)
    entry = [
        _generate_entry(plan, splits_rows),
        _SHARED_VARIABLES,
        _COMBINE.format(warp_size=WARP_SIZE, sum_count=count_sums(plan)),
        *(_LIBRARY_FUNCTION.format(name=name) for name in _PARTIAL_FUNCTIONS),
    ]
    generated = [
        generate_solver(size, order, 1, splits_rows),
        generate_prepare(plan, formats, lanes),
        generate_evaluate(plan, size, lanes),
    ]
    # Arrays on the GPU are aligned, and PTX would read an unaligned number a byte at a time.
    return ["\n".join(entry), *(re.sub(r", align 1\b", "", text) for text in generated)]
