"""What a proposal declares about itself."""

import dataclasses
from typing import Any, Self

from jaxmh.base.arguments import parse_flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """What a proposal needs and costs, and how it scales.

    Attributes:
        flat: it sees real positions, and gradients, as one array shaped (size, chains).
        gradient: its states carry the gradient of the log density.
        scale: it has a field `scale`, which warm-up and tempering multiply.
        heat_exponent: on π^β the scale is multiplied by β to minus this power.
        jump_exponent: in high dimension, its squared jump grows as this power of log u's spread.
            That sets the best acceptance rate: 2 for a random walk, 2/3 for a Langevin move.
        trajectory: it reports an `energy_error`, from which divergences are counted.
        group_size: how many consecutive chains look at each other.
        own_support: it is made for a set of its own, so that constraints would mislead it.
        follows_temperature: it stays right when `target.beta` is set.
        warmup_steps: what `sample` begins with; by default it grows with the dimension.
        conditional: it draws from the target's conditional, and takes no accept step.
        sweep: it updates all sites, reports the share that changed, and reads no cached density.
        local_change: the name of the target's function that gives the change of its edits.
    """

    flat: bool = False
    gradient: bool = False
    scale: bool = False
    heat_exponent: float = 0.5
    jump_exponent: float = 2.0
    trajectory: bool = False
    group_size: int = 1
    own_support: bool = False
    follows_temperature: bool = True
    warmup_steps: int | None = None
    conditional: bool = False
    sweep: bool = False
    local_change: str | None = None

    def __post_init__(self) -> None:
        values = vars(self)
        for field in dataclasses.fields(self):
            if field.type is bool:
                values[field.name] = parse_flag(values[field.name], field.name)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)
