"""Metropolis-Hastings for JAX."""

from jaxmh.auto.result import Samples
from jaxmh.auto.sample import sample
from jaxmh.checking.report import check_proposal
from jaxmh.core.acceptance import barker, metropolis
from jaxmh.core.adapter import Adapter
from jaxmh.core.constraint import Constraint
from jaxmh.core.kernel import MH, Kernel
from jaxmh.core.proposal import Move, Proposal
from jaxmh.core.state import Info, State
from jaxmh.core.traits import Traits
from jaxmh.diagnostics.convergence import ess, mcse, rhat
from jaxmh.diagnostics.diagnosis import diagnose
from jaxmh.diagnostics.exact import FiniteChain, transition_matrix
from jaxmh.diagnostics.problems import ConvergenceWarning
from jaxmh.diagnostics.running import Statistics
from jaxmh.engine.anneal import anneal
from jaxmh.engine.chains import Chains
from jaxmh.engine.faults import PrecisionWarning
from jaxmh.engine.result import Result
from jaxmh.engine.run import iterate, run, start
from jaxmh.engine.step import init, mh_step
from jaxmh.interop.numpyro.sample import sample_numpyro
from jaxmh.kernels.combine import Block, Cycle, Mixture
from jaxmh.kernels.tempering import ParallelTempering
from jaxmh.proposals.custom import Asymmetric, Corrected, Independent, Symmetric
from jaxmh.proposals.edits import IntegerWalk, Reversal, SingleSite, Swap
from jaxmh.proposals.ensemble import DifferentialEvolution
from jaxmh.proposals.finite import GraphWalk, MatrixProposal
from jaxmh.proposals.gibbs import Gibbs
from jaxmh.proposals.hamiltonian import HMC
from jaxmh.proposals.involution import Involution
from jaxmh.proposals.langevin import MALA, BarkerProposal
from jaxmh.proposals.random_walk import LogNormalWalk, RandomWalk
from jaxmh.proposals.sweep import SpinSweep
from jaxmh.proposals.user_edit import Edit
from jaxmh.search.evidence import log_evidence
from jaxmh.storage.checkpoint import load
from jaxmh.targets.callback import Callback
from jaxmh.targets.constraints import interval, ordered, positive, simplex
from jaxmh.targets.directions import periodic, unit_vector
from jaxmh.targets.local import Local
from jaxmh.targets.matrices import correlation_cholesky, positive_definite
from jaxmh.targets.noisy import Noisy
from jaxmh.targets.padded import Padded
from jaxmh.targets.spins import Ising, Potts
from jaxmh.tuning.warmup import warmup

__all__ = [
    "HMC",
    "MALA",
    "MH",
    "Adapter",
    "Asymmetric",
    "BarkerProposal",
    "Block",
    "Callback",
    "Chains",
    "Constraint",
    "ConvergenceWarning",
    "Corrected",
    "Cycle",
    "DifferentialEvolution",
    "Edit",
    "FiniteChain",
    "Gibbs",
    "GraphWalk",
    "Independent",
    "Info",
    "IntegerWalk",
    "Involution",
    "Ising",
    "Kernel",
    "Local",
    "LogNormalWalk",
    "MatrixProposal",
    "Mixture",
    "Move",
    "Noisy",
    "Padded",
    "ParallelTempering",
    "Potts",
    "PrecisionWarning",
    "Proposal",
    "RandomWalk",
    "Result",
    "Reversal",
    "Samples",
    "SingleSite",
    "SpinSweep",
    "State",
    "Statistics",
    "Swap",
    "Symmetric",
    "Traits",
    "anneal",
    "barker",
    "check_proposal",
    "correlation_cholesky",
    "diagnose",
    "ess",
    "init",
    "interval",
    "iterate",
    "load",
    "log_evidence",
    "mcse",
    "metropolis",
    "mh_step",
    "ordered",
    "periodic",
    "positive",
    "positive_definite",
    "rhat",
    "run",
    "sample",
    "sample_numpyro",
    "simplex",
    "start",
    "transition_matrix",
    "unit_vector",
    "warmup",
]
