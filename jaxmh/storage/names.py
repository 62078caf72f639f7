"""What checkpoints call the library's classes. A class may be renamed; its name here may not."""

import dataclasses
import operator
from typing import Any

from jaxmh.base.module import Module
from jaxmh.capture.function import is_function
from jaxmh.core.constraint import Constraints
from jaxmh.core.kernel import MH, Kernel
from jaxmh.kernels.combine import Block, Cycle, Mixture, with_move
from jaxmh.kernels.tempering import ParallelTempering
from jaxmh.proposals import custom, edits, finite, langevin, random_walk
from jaxmh.proposals.ensemble import DifferentialEvolution
from jaxmh.proposals.fitted import Fit, FittedMove, Margins
from jaxmh.proposals.gibbs import Gibbs
from jaxmh.proposals.hamiltonian import HMC
from jaxmh.proposals.involution import Involution
from jaxmh.proposals.sweep import SpinSweep
from jaxmh.proposals.user_edit import Edit
from jaxmh.targets import constraints, directions, matrices

# A name, and the fields that tell one design from another.
_DESIGNS: dict[type, str] = {
    MH: "MH proposal acceptance.name",
    Cycle: "Cycle members",
    Mixture: "Mixture members shared",
    Block: "Block members path",
    ParallelTempering: "ParallelTempering members levels",
    random_walk.RandomWalk: "RandomWalk increment",
    random_walk.LogNormalWalk: "LogNormalWalk",
    langevin.MALA: "MALA",
    langevin.BarkerProposal: "BarkerProposal",
    HMC: "HMC",
    DifferentialEvolution: "DifferentialEvolution group",
    FittedMove: "FittedMove",
    custom.Symmetric: "Symmetric",
    custom.Asymmetric: "Asymmetric",
    custom.Independent: "Independent",
    custom.Corrected: "Corrected",
    Edit: "Edit",
    Involution: "Involution",
    Gibbs: "Gibbs takes_beta",
    edits.SingleSite: "SingleSite",
    edits.Swap: "Swap",
    edits.Reversal: "Reversal",
    edits.IntegerWalk: "IntegerWalk",
    finite.GraphWalk: "GraphWalk",
    finite.MatrixProposal: "MatrixProposal search_depth",
    SpinSweep: "SpinSweep graph",
    Constraints: "Constraints of_leaves",
    constraints.Positive: "Positive",
    constraints.Interval: "Interval",
    constraints.Simplex: "Simplex",
    constraints.Ordered: "Ordered",
    directions.Periodic: "Periodic",
    directions.UnitVector: "UnitVector",
    matrices.CorrelationCholesky: "CorrelationCholesky",
    matrices.PositiveDefinite: "PositiveDefinite",
}

BLANK_MIXTURE = FittedMove(Fit(Margins(*[0] * 4), *[0] * 6), 0)

# The kernels that `sample` may choose.
_DEFAULTS = {
    "HMC": HMC(),
    "RandomWalk": random_walk.RandomWalk(),
    "FittedMove": BLANK_MIXTURE,
}


def design(part: Any) -> str:
    """The classes and fixed settings of a kernel or of constraints, without numbers."""
    if isinstance(part, list | tuple):
        return ", ".join(filter(None, map(design, part)))
    if not isinstance(part, Module) or is_function(part):
        return repr(part) if isinstance(part, str | int) else ""
    own = [type(part).__name__, *(field.name for field in dataclasses.fields(part))]  # type: ignore[arg-type]
    name, *fields = _DESIGNS[type(part)].split() if type(part) in _DESIGNS else own
    return f"{name}({design([operator.attrgetter(field)(part) for field in fields])})"


def kind_of(kernel: Kernel, given: Kernel | None) -> str:
    """Enough to rebuild a kernel that `sample` chose, or made of the `given` one."""
    if given is None:
        return design(kernel.proposals[0]).partition("(")[0]
    return "given" if len(kernel.moves) == len(given.moves) else "given with jumps"


def blank_kernel(kind: str, given: Kernel | None) -> Kernel:
    if given is None:
        return MH(_DEFAULTS[kind])
    return with_move(given, BLANK_MIXTURE) if kind == "given with jumps" else given
