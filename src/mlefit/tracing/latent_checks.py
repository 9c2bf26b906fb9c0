"""Check and describe a model with latent variables."""

from collections.abc import Sequence
from functools import partial

from jax import Array

from ..errors import ModelError, OptionError, format_list
from ..parameters.layout import ParameterLayout
from .program import Program
from .sparsity import HessianSparsity, LatentArray
from .traversal import Dataflow

MAX_DENSE_SIZE = 2000  # of the latent Hessian's dense block, in which a step takes cubic time
# Differentiating the Laplace approximation keeps this many copies of each array.
_LATENT_COPY_COUNT = 8
NO_MODE_MESSAGE = (
    "With ml.latent, the joint density must also have a maximum in the latent variables: return a "
    "log density for every one of them, with a variance above 0."
)
_UNSUPPORTED = {
    "`weights`": "a weighted joint density has no integral that is a likelihood",
    "`batch_size`": "the rows that share a latent variable must be evaluated together",
    'cov="none"': "the marginal likelihood is computed from second derivatives",
    "ml.estimator": "it would need a fifth derivative. Use ml.fit or ml.fit_many",
}


def reject_unsupported_options(layout: ParameterLayout, requested: dict[str, bool]) -> None:
    """Raise if `layout` has latent variables and any option is true in `requested`."""
    for name, is_requested in requested.items():
        if is_requested and layout.latent_leaves:
            raise OptionError(f"{name} cannot be used with ml.latent, since {_UNSUPPORTED[name]}.")


def _format_names(layout: ParameterLayout, program: Program, arrays: list[LatentArray]) -> str:
    leaves = dict(zip(program.latent, layout.latent_leaves))
    return format_list([leaves[array.value].name for array in arrays])


def check_sparsity(layout: ParameterLayout, program: Program) -> None:
    """Raise if a latent array is unused, or the latent Hessian is too dense for the method."""
    sparsity = program.analyse(HessianSparsity, False)
    format_names = partial(_format_names, layout, program)
    if sparsity.unused:
        raise ModelError(
            f"{format_names(sparsity.unused)} is latent, but the log-likelihood does not depend on "
            "it. Use it and return its log density, or remove it."
        )
    if sparsity.dense_size > MAX_DENSE_SIZE:
        cause = (
            f"{format_names(sparsity.ungrouped)} does not fall into independent groups: some term "
            "reads it at several indices, as through a lag or a matrix product"
            if sum(array.size for array in sparsity.ungrouped) > MAX_DENSE_SIZE
            else f"{format_names(sparsity.crossed + sparsity.ungrouped)} does not share the groups "
            f"of {format_names(sparsity.block_diagonal)}"
        )
        raise ModelError(
            f"{sparsity.dense_size:,} latent variables would have to be solved for together, and "
            f"at most {MAX_DENSE_SIZE:,} can be. {cause}. Use fewer, or one index, as in u[group]."
        )
    is_scalar_per_group = sparsity.size <= sparsity.group_count * (sparsity.effect_count == 1)
    if not is_scalar_per_group and any(x.quadrature_points > 1 for x in layout.latent_leaves):
        raise ModelError(
            "`quadrature` needs one latent array, with one scalar for each independent group. This "
            f"model has {describe_sparsity(layout, program, sparsity)}. Omit it to use Laplace."
        )


def describe_sparsity(layout: ParameterLayout, program: Program, sparsity: HessianSparsity) -> str:
    """Return text such as "latent u in 50 independent groups of 2"."""
    parts, groups = [], f"{sparsity.group_count:,} independent groups of {sparsity.effect_count}"
    if names := _format_names(layout, program, sparsity.block_diagonal):
        parts.append(f"{names} in {groups}")
    if names := _format_names(layout, program, sparsity.crossed + sparsity.ungrouped):
        parts.append(f"{names} dense, of size {sparsity.dense_size:,}")
    return "latent " + ", and ".join(parts)


def describe_missing_densities(
    layout: ParameterLayout, program: Program, data_indices: tuple[int, ...]
) -> str | None:
    """Name the latent arrays with no density. Only a failed fit shows it, since REML omits one."""
    dataflow, sparsity = program.analyse(Dataflow), program.analyse(HessianSparsity, False)
    observed = dataflow.find_dependents(program.inputs[k] for k in data_indices)
    priors = [*sparsity.densities, *(term for term in sparsity.factors if term not in observed)]
    with_density, pairs = dataflow.find_ancestors(priors), zip(layout.latent_leaves, program.latent)
    if not (names := [leaf.name for leaf, value in pairs if value not in with_density]):
        return None
    return (
        f"{format_list(names)} is latent, but the log-likelihood returns no log density for it. "
        f"Unless a flat one is meant, also return one, such as norm.logpdf({names[0]}, 0, sd)."
    )


def find_weighted_output(
    outputs: list[Array], latent: Sequence[Array], factor: Array, role: str
) -> int:
    """Return the index of the output that `factor` multiplies, which is never a latent density."""
    rows = factor.shape[:1]
    indices = [k for k, output in enumerate(outputs) if output.shape[:1] == rows]
    if len(indices) != 1 or any(array.shape[:1] == rows for array in latent):
        raise ModelError(
            f"With ml.latent, `{role}` needs one array of terms with a row for each of its values, "
            "and latent variables that several rows share. Repeat the rows instead."
        )
    return indices[0]


def estimate_latent_bytes(
    layout: ParameterLayout, program: Program, sparsity: HessianSparsity
) -> int:
    """Return roughly the memory that the Hessian of the marginal likelihood needs."""
    effect_count = sum(array.effect_count for array in sparsity.block_diagonal + sparsity.crossed)
    pass_count = effect_count * (effect_count + 1) // 2 + layout.latent_leaves[0].quadrature_points
    pass_count += sum(array.size for array in sparsity.ungrouped)
    size = pass_count * program.largest_array_size + sparsity.dense_size * sparsity.size
    return 8 * _LATENT_COPY_COUNT * size * (1 + min(layout.coordinate_count, 32))
