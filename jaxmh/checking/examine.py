"""Put one proposal through the tests that suit its space, and say what is wrong with it."""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.checking import balance, draws
from jaxmh.checking.evidence import Amendment, Experiment, Outcome, weigh
from jaxmh.checking.pairs import there_and_back
from jaxmh.checking.prober import Prober
from jaxmh.checking.reference import Reference, UntestableError, whole_rows
from jaxmh.core.proposal import written_by_user

_LEAST_MOVES = 200


class Finding(NamedTuple):
    """`sample` refuses a "wrong" law. A "flaw" may leave the law right, and a "gap" is no fault."""

    kind: Literal["wrong", "flaw", "gap"]
    text: str


_GUESSES: dict[str, Amendment] = {
    "The correction is upside down: it must be log q(x | y) - log q(y | x), and log_q(y, given) is "
    "the density of y": lambda x, y, stated: np.where(np.isfinite(stated), -stated, stated),
    "A multiplicative step needs the Jacobian y / x, which is the term -log y in log_q": (
        lambda x, y, stated: stated + np.where(x == y, 0, np.log(y / x)).sum(axis=0)
    ),
    "The draws are symmetric, and need no correction": (
        lambda x, y, stated: np.where(np.isfinite(stated), 0, stated)
    ),
}
_SUSPECTS = (
    "Look for a drift, a step size or a number of choices that depends on x, a normaliser or "
    "Jacobian that is left out, a variance in place of an sd, or a key that is used twice"
)


def _explained(
    prober: Prober, experiment: Experiment, outcome: Outcome, reference: Reference | None
) -> Finding:
    def cures(amend: Amendment) -> bool:
        amended = weigh(experiment, amend, least_rounds=2 * outcome.rounds)
        return amended.moves > outcome.moves / 4 and not amended.suspect

    proposal = prober.proposal
    if proposal.traits.conditional:
        return Finding("wrong", f"draw is not from the target's conditional: {outcome.imbalance}")
    text = f"draw {proposal.claim}: {outcome.imbalance}"
    if reference and reference.copula and draws.refuses_moves(prober, reference):
        hint = "Or it keeps to a region of its own: then pass a log_density that is -inf outside"
        return Finding("flaw", f"{text}. {hint}")
    if reference and reference.copula and not np.isnan(atoms := reference.copula.atoms).all():
        hint = f"Draws stick to {np.nanmin(atoms):g}: do not clip, but let the target reject them"
    else:
        hint = next((guess for guess, amend in _GUESSES.items() if cures(amend)), _SUSPECTS)
    return Finding("wrong", f"{text}. {hint}")


def _of_balance(prober: Prober, clouds: list[Array], alone: bool) -> Iterator[Finding]:
    moves, obstacle, gibbs = 0, "too few of its moves were made", prober.proposal.traits.conditional
    paired = not gibbs and whole_rows(everywhere := np.hstack(clouds), prober.spacing).all()
    for cloud in [everywhere] if paired else clouds:
        try:
            reference = None if paired else balance.reference_for(prober, cloud, gibbs, alone)
        except UntestableError as error:
            obstacle = str(error)
            if cloud is clouds[0]:  # one draw can lie on a surface that more would leave
                continue
            break
        experiment = (
            functools.partial(balance.paths, prober, reference)
            if reference
            else functools.partial(there_and_back, prober, cloud)
        )
        outcome = weigh(experiment)
        moves += outcome.moves
        if outcome.imbalance:
            yield _explained(prober, experiment, outcome, reference)
            return
    if moves < _LEAST_MOVES:
        yield Finding("gap", f"its correction, since {obstacle}")


def examine(prober: Prober, anchors: Array, alone: bool, thorough: bool) -> Iterator[Finding]:
    """Near the anchors. A proposal that is not `alone` on its block need not reach everywhere."""
    proposal, anchor = prober.proposal, anchors[:, :1]
    if written_by_user(proposal):
        if pair := draws.sharing_noise(prober, anchor):
            text = (
                f"draw moves {pair[0]} and {pair[1]} by the same random number, so it keeps to a "
                "line. Draw noise of the position's whole shape, and split the key for each leaf"
            )
            yield Finding("wrong" if alone else "gap", text)
            if alone:
                return
        if draws.never_returns(prober, anchor):
            yield Finding("wrong", "draw makes one fixed move and never moves back. Use its key")
            return
    clouds = balance.clouds(prober, anchors)
    broken = map(
        prober.broken_promise, [anchors[:, np.arange(prober.count) % anchors.shape[1]], *clouds]
    )
    if proposal.broken_promise and (complaint := next(filter(None, broken), None)):
        yield Finding("wrong", complaint)
    elif all((cloud == anchor).all() for cloud in clouds):
        yield Finding("flaw", "draw never leaves this position, or gives only impossible moves")
    elif proposal.traits.conditional and draws.reads_its_block(prober, clouds[-1]):
        yield Finding("gap", "draw depends on the block's own value")
    elif found := list(_of_balance(prober, clouds, alone)):
        yield from found
    elif thorough and not proposal.ignores_position and draws.contradict_log_q(prober, clouds[1]):
        yield Finding("flaw", "log_q is not the density of the draws: check its centre and scale")
