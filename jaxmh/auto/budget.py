"""Apply the `max_steps` of a call to a run that was saved under another budget."""

from jaxmh.auto.request import Request
from jaxmh.auto.state import Counts


def limit_draws(num_draws: int, counts: Counts, request: Request) -> int:
    """Return how many of `num_draws` draws the saved attempt may hold within `max_steps`.

    The result is below `counts.have` if the saved draws already span more steps than that.

    Raises:
        ValueError: if the call needs more draws than `max_steps` allows.
    """
    options = request.options
    if options.max_steps is None:
        return num_draws
    max_draws = options.max_steps // counts.thin
    discarded_steps = 0
    if counts.goal != options.goal:  # else `counts.wanted` already accounts for earlier attempts
        discarded_steps = counts.budget - counts.left - counts.wanted * counts.thin
        affordable_draws = (options.max_steps - discarded_steps) // counts.thin
        max_draws = min(max_draws, max(affordable_draws, counts.have))

    min_draws = options.num_draws or 1
    if request.statistics is not None:  # running sums cannot be truncated
        min_draws = max(min_draws, counts.have)
    if max_draws < min_draws:
        required_steps = min_draws * counts.thin
        if min_draws > counts.have:
            required_steps += discarded_steps
        raise ValueError(
            f"The run in the checkpoint has thin={counts.thin}, and needs {required_steps} steps "
            f"for {min_draws} draws, but max_steps={options.max_steps}. Raise max_steps, or "
            "choose another checkpoint directory."
        )
    return min(num_draws, max_draws)
