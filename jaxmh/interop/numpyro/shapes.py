"""Reject sites whose shapes broadcast into another model than the one that was written."""

import math

import numpy as np

from jaxmh.interop.numpyro.sites import SCAN_INDEX, Site, list_layers

Shape = tuple[int, ...]


def _get_axis_size(shape: Shape, axis: int) -> int:
    """Return the size of a negative `axis`, which is 1 beyond the rank, as in broadcasting."""
    return shape[axis] if -axis <= len(shape) else 1


def _drop_event_axes(shape: Shape, event_dim: int) -> Shape:
    return shape[: max(len(shape) - event_dim, 0)]


def _list_unplated_axes(site: Site, batch_shape: Shape) -> list[int]:
    """Return the negative batch axes of size above 1 that no plate of the site declares."""
    plate_axes = {plate.dim for plate in site["cond_indep_stack"]}
    axes = range(-len(batch_shape), 0)
    return [axis for axis in axes if batch_shape[axis] > 1 and axis not in plate_axes]


def _describe_shapes(site: Site, value_shape: Shape) -> str:
    subject = "observations" if site["is_observed"] else "values"
    description = (
        f"The site {site['name']!r} has {subject} of shape {value_shape} and a distribution of "
        f"shape {site['fn'].shape()}"
    )
    details = [
        f"plate {plate.name!r} of size {plate.size} at dim={plate.dim}"
        for plate in site["cond_indep_stack"]
    ]
    parameter_shape = list_layers(site["fn"])[-1].shape()
    if parameter_shape not in ((), site["fn"].shape()):
        details.insert(0, f"expanded from {parameter_shape}")
    if np.ndim(site["scale"]) > 0:
        details.append(f"scale of shape {np.shape(site['scale'])}")
    if details:
        description += f" ({'; '.join(details)})"
    return description


def _check_scan_rank(site: Site, value_shape: Shape) -> None:
    """`scan` stacks values and parameters separately, so their iteration axes must line up."""
    if SCAN_INDEX in site["infer"] and len(value_shape) > len(site["fn"].shape()):
        raise ValueError(
            f"{_describe_shapes(site, value_shape)} in each iteration of scan. NumPyro would "
            "broadcast the iterations of the distribution against another axis of the values. "
            "Give both the same number of axes, with reshape, expand or a plate."
        )


def _check_repetition(site: Site, value_shape: Shape) -> None:
    """The log density may count a value more than once only where the model says so.

    It does if every batch axis is a plate, and if there is a single value, such as the `obs=0.0`
    of a soft constraint.
    """
    distribution = site["fn"]
    event_dim = distribution.event_dim
    scale_shape = np.shape(site["scale"]) + (1,) * event_dim
    try:
        full_shape = np.broadcast_shapes(value_shape, distribution.shape(), scale_shape)
    except ValueError:
        raise ValueError(
            f"{_describe_shapes(site, value_shape)}, which do not broadcast. Give them one shape."
        ) from None

    axes = range(-len(full_shape), 0)
    repeated_axes = [x for x in axes if full_shape[x] > 1 and _get_axis_size(value_shape, x) == 1]
    if not repeated_axes or math.prod(value_shape) == 1:
        return
    repeats_within_event = max(repeated_axes) >= -event_dim
    is_single_event = math.prod(_drop_event_axes(value_shape, event_dim)) == 1
    unplated_axes = _list_unplated_axes(site, _drop_event_axes(full_shape, event_dim))
    # With `to_event(1)` inside a plate, the axis that the plate was meant to declare is an event's.
    event_sizes = full_shape[len(full_shape) - event_dim :]
    is_plate_an_event = is_single_event and any(full_shape[x] in event_sizes for x in repeated_axes)
    if is_plate_an_event and not repeats_within_event and not unplated_axes:
        raise ValueError(
            f"{_describe_shapes(site, value_shape)}. The plate repeats an event of its own size, "
            "so the log density would count each value once for each member of the plate. Remove "
            "either the plate or the event axis, such as to_event(1)."
        )
    if repeats_within_event or (unplated_axes and not is_single_event):
        repeat_count = math.prod(full_shape[axis] for axis in repeated_axes)
        raise ValueError(
            f"{_describe_shapes(site, value_shape)}. They broadcast to {full_shape}, so the log "
            f"density would count each value {repeat_count} times. Give them one shape, for "
            "example with squeeze or reshape. If the repetition is intended, declare every batch "
            "axis with a plate."
        )


def _check_plate_alignment(site: Site) -> None:
    """Parameters with one element for each member of a plate must lie along the plate's axis."""
    distribution = site["fn"]
    for layer in list_layers(distribution):
        batch_shape = _drop_event_axes(layer.shape(), distribution.event_dim)
        unplated_sizes = {batch_shape[axis] for axis in _list_unplated_axes(site, batch_shape)}
        for plate in site["cond_indep_stack"]:
            if plate.size in unplated_sizes and _get_axis_size(batch_shape, plate.dim) == 1:
                raise ValueError(
                    f"The site {site['name']!r} has a distribution of batch shape {batch_shape} "
                    f"in plate {plate.name!r} of size {plate.size} at dim={plate.dim}. They "
                    f"broadcast to {distribution.batch_shape}. Move the axis of size {plate.size} "
                    f"to dim={plate.dim}, or declare it with a second plate."
                )


def check_site_shapes(site: Site) -> None:
    """Check that the value, distribution, plates, mask and scale of a site agree in shape.

    Args:
        site: a message as the outermost handler sees it. Inside `scan`, that of one iteration.

    Raises:
        ValueError: if broadcasting them changes the model. It names the site and the shapes.
    """
    if site["type"] != "sample":
        return
    if site["is_observed"]:
        value_shape = np.shape(site["value"])
    else:
        value_shape = site["fn"].shape(site["kwargs"]["sample_shape"])
    _check_scan_rank(site, value_shape)
    _check_repetition(site, value_shape)
    # Observations of the full shape confirm it. Nothing confirms the shape of other sites.
    if not site["is_observed"] or math.prod(value_shape) < math.prod(site["fn"].shape()):
        _check_plate_alignment(site)
