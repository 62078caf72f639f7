"""Lay a graph out for sweeps: groups of sites, no two of them neighbours, in a few dense tables."""

import itertools
from typing import NamedTuple

import numpy as np

from jaxmh.base import graphs
from jaxmh.base.arrays import Array


class Stack(NamedTuple):
    """Groups of one shape, whose sites are consecutive rows of the sweep's own order.

    `neighbours` and `edges` are shaped (groups, width, sites). A slot that a site does not need
    names the last row, whose spin is zero.
    """

    neighbours: Array
    edges: Array


def colour(offsets: Array, neighbours: Array) -> Array:
    """Two colours where that is possible, else greedy from the highest degree down."""
    size, degrees = len(offsets) - 1, np.diff(offsets)
    first, second = graphs.double_cover(np.repeat(np.arange(size), degrees), neighbours, size)
    colours = np.where(first == second, -1, first < second).tolist()
    ends, others = offsets.tolist(), neighbours.tolist()
    for node in np.argsort(-degrees, kind="stable").tolist() if -1 in colours else []:
        if colours[node] < 0:
            taken = {colours[other] for other in others[ends[node] : ends[node + 1]]}
            colours[node] = next(c for c in itertools.count() if c not in taken)
    return np.array(colours)


def lay_out(offsets: Array, neighbours: Array, edges: Array) -> tuple[Array, Array, list[Stack]]:
    """The site in each row (-1 for padding), the row of each site, and the stacks.

    A group shares a colour, and its degrees are within a factor of two. Groups of like size are
    stacked, so that the padding stays linear and the program small, whatever the graph.
    """
    size, degrees = len(offsets) - 1, np.diff(offsets)
    bands = np.ceil(np.log2(np.maximum(degrees, 4))).astype(int)
    labels = colour(offsets, neighbours) * 64 + bands
    by_label = np.argsort(labels, kind="stable")
    alike: dict[tuple[int, int], list[Array]] = {}
    for group in np.split(by_label, np.flatnonzero(np.diff(labels[by_label])) + 1):
        alike.setdefault((bands[group[0]], (len(group) - 1).bit_length()), []).append(group)

    tables = []
    for groups in alike.values():
        most = max(map(len, groups))
        tables.append(np.stack([np.pad(g, (0, most - len(g)), constant_values=-1) for g in groups]))
    sites = np.concatenate([*(table.ravel() for table in tables), [-1]])
    rows = np.zeros(size, np.int32)
    rows[sites[sites >= 0]] = np.flatnonzero(sites >= 0)

    def stack(table: Array) -> Stack:
        degree = np.where(table >= 0, degrees[table], 0)[:, None]
        slots = np.arange(degree.max())[:, None]
        entry = np.where(slots < degree, offsets[table][:, None] + slots, 0)
        found = np.where(slots < degree, rows[neighbours[entry]], len(sites) - 1)
        return Stack(found.astype(np.int32), edges[entry])

    return sites.astype(np.int32), rows, [stack(table) for table in tables]
