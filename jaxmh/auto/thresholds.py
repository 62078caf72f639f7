"""Every number by which `sample` decides. Those of the verdict itself are in `diagnostics`.

Work is counted in operations, as in `engine/cost.py`.
"""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class Thresholds:
    # How many chains and draws.
    draws: int = 1000
    fewer_draws: int = 400  # enough for R-hat when draws are nearly independent
    accelerator_chains: int = 4096
    cpu_chains: tuple[tuple[float, int], ...] = ((5_000, 512), (25_000, 128), (math.inf, 64))
    fewer_chains: int = 64  # for a costly run, and to tune on when few are asked for
    few_chains: int = 16  # for a costly run in too many dimensions for a fitted move
    least_draws: int = 6400  # of all chains together, with which a costly run begins
    shortest: int = 200  # and of each chain
    most_tuned: int = 256  # chains, of more than twice as many; the rest are copies
    costly_run: float = 4e10  # work beyond which chains and draws are cut
    spare_budget: float = 2e11  # work that a failing run may always use

    # Starts, in the unconstrained space.
    radius: float = 2.0
    scout_radius: float = 60.0  # every fourth chain starts up to this far, to find other modes
    ordinary_decades: int = 4  # a coordinate whose width is further from 1 gets its own unit
    start_tries: int = 12  # each three times nearer than the last

    # Tuning.
    least_warmup: int = 2400  # steps of all chains together
    warmup_sweeps: int = 200  # of moves that change a few entries
    costly_round: float = 2e10  # work of a warm-up that is not repeated more than twice
    always_dense: int = 256  # dimensions of a dense metric, if the density costs far more
    largest_dense: int = 2000  # and of one that a metric of low rank has shown the need for
    misfit: float = 2.0  # as in `Hooks`, that shows the need
    long_trajectory: int = 64  # leapfrogs, beyond which tuning looks for rounding error
    max_rounding_error: float = 2.0  # in the log density
    max_distortion: float = 0.02  # the fraction of the chains at which it may be exceeded
    most_divergences: float = 1e-3  # the share of trajectories above which draws are distrusted
    few_trajectories: int = 10_000  # among which that share is allowed, however slow the chains

    # Modes.
    long_program: int = 300  # operations, whose compilation takes longer than a search
    least_coverage: float = 0.98  # of the mass, by a search that is taken to have finished
    scouts: int = 16  # chains that accept least, from which the search climbs before a verdict
    expensive_scouts: int = 2  # the same for an expensive density
    most_missed: float = 0.01  # of the mass, in modes that they show and the draws lack
    apart: float = 1.5  # the R-hat of tuned chains that shows them to be in different modes
    most_explored: int = 12
    explorers: int = 64  # chains in each
    most_sorted: int = 1024  # chains; sorting them into modes takes their square
    largest_separated: int = 1000  # dimensions

    # Probes around the draws.
    probe_count: int = 2048  # points, within about one sd of the chains
    expensive_probe_count: int = 256  # the same for an expensive density
    probe_origins: int = 64  # distinct states from which they start
    max_lost_mass: float = 1e-3  # the fraction of them that only overflow or rounding may reject

    # The fitted move.
    largest_fitted: int = 128  # dimensions; beyond this no fit from a pilot is close enough
    longest_hold: int = 30  # steps that a chain may be expected to stay put
    trial_draws: int = 200
    radius_margin: float = 2.0  # how much further than any pilot draw it may call Python
    compilation: float = 1e10  # the work that compiling another kernel is worth

    # The ESS at which four standard errors are 0.1 sd of a mean, and 0.03 of a mode's weight.
    default_ess: int = 1700
    default_ess_of_modes: int = 4500

    # After a failed check.
    most_growth: int = 16  # of the thinning, from one attempt to the next
    most_shortfall: float = 8  # by which a run of few chains is lengthened, sooner than thinned
    most_free_draws: int = 2000  # beyond this, thinning is better than more memory

    centred_steps: int = 2000  # the budget of a centred model, before its other form is tried

    # The deadline.
    warmup_share: float = 0.6  # of max_seconds, after which nothing is tuned or thrown away
    drawing_fraction: float = 0.95  # of max_seconds, after which no more is drawn
    verdict_fraction: float = 0.1  # of max_seconds, for which a late verdict may probe the target
    check_seconds_per_number: float = 1e-7  # of the draws, reserved for the convergence checks
    chunk_fraction: float = 1 / 16  # of the steps so far, between two checks of the deadline

    # Memory.
    device_copies: int = 3  # of the draws, that a device must have room for to keep and extend them
    unthinned: int = 2**24  # numbers held at once while thinning on the host


THRESHOLDS = Thresholds()
