"""Bring a saved state from an earlier format up to the present one, in memory."""

import collections
import re
from typing import Any

import numpy as np

from jaxmh.storage.encoding import Named

_RENAMED_IN_2 = {
    r"^(kernel|fallback)\.kernel\b": r"\1.members[0]",
    r"\.proposal\.cholesky$": ".proposal.metric.cholesky",
}
_COUNTS_IN_2 = {"number": "attempt", "troubles": "failures", "lasting": "handed_out"}


def _renamed_in_2(name: str, arrays: Named) -> str:
    if name.removesuffix("lazy") + "destinations" not in arrays:  # a table of moves keeps its own
        name = re.sub(r"\.proposal\.lazy$", ".lazy", name)
    for old, new in _RENAMED_IN_2.items():
        name = re.sub(old, new, name)
    return name


def _from_format_1(arrays: Named, facts: dict[str, Any]) -> tuple[Named, dict[str, Any]]:
    """A warm-up that was under way is done again."""
    counts = facts["ledger"] and {_COUNTS_IN_2.get(k, k): x for k, x in facts["ledger"].items()}
    added: dict[str, Any] = {"stage": None, "journal": [], "pilots": 0, "counts": counts}
    if counts:
        added["stage"] = "draw" if counts["problems"] is None else "done"
        added["notes"] = {"unjoined_modes": counts.pop("unjoined_modes")}
        counts["problems"] = counts["problems"] and [[x, "", [], ""] for x in counts["problems"]]
        kinds = [kind for kind, _ in facts["kernels"]]
        if facts["kernels"][0][1] > 1:  # a move that joins modes is its own fallback
            kinds = [kinds[0]] * 2
            arrays = arrays | {re.sub("^kernel", "fallback", k): x for k, x in arrays.items()}
        added["kernels"] = kinds
    stacks = collections.defaultdict(list)
    for name in filter(lambda name: ".fits[" in name, list(arrays)):
        stacks[re.sub(r"\.fits\[\d+\]", ".fits", name)].append(arrays[name])
    arrays = arrays | {name: np.stack(parts) for name, parts in stacks.items()}
    return {_renamed_in_2(name, arrays): x for name, x in arrays.items()}, facts | added


def migrated(format: int, arrays: Named, facts: dict[str, Any]) -> tuple[Named, dict[str, Any]]:
    return _from_format_1(arrays, facts) if format == 1 else (arrays, facts)
