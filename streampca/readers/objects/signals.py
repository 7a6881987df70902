"""Catalogs of HyperSpy signals, lazy or not. The navigation axes are the samples."""

from dataclasses import replace
from typing import Any

from streampca.readers.catalog import Catalog
from streampca.readers.conventions.hyperspy import choose_dim_names
from streampca.readers.objects.arrays import create_array_variable
from streampca.readers.objects.coordinates import create_coordinate

_SOURCE_NAME = "The signal"


def create_signal_catalog(signal: Any) -> Catalog:
    manager = signal.axes_manager
    # HyperSpy lists its axes in another order than the array has them.
    all_axes = [*manager.navigation_axes, *manager.signal_axes]
    axes = sorted(all_axes, key=lambda axis: axis.index_in_array)
    dims, labels = choose_dim_names([axis.name for axis in axes]), {}
    for dim, axis in zip(dims, axes, strict=True):
        units = {"units": axis.units} if isinstance(axis.units, str) else {}
        labels[dim] = create_coordinate([dim], axis.axis, units)
    navigation = tuple(sorted(axis.index_in_array for axis in manager.navigation_axes))
    variable = create_array_variable(_SOURCE_NAME, signal.data)
    variable = replace(variable, dims=dims, coordinates=labels, sample_axes=navigation or None)
    return Catalog(_SOURCE_NAME, {"": variable})
