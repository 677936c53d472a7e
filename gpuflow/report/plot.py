"""Choosing the picture that suits a result."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import dask
import numpy as np
import xarray
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.text import Text

from gpuflow.errors import WorkflowError, suggestion
from gpuflow.floquet.spectrum import zone_gaps
from gpuflow.measure.measurement import Picture
from gpuflow.outputs import index_of
from gpuflow.report import families, pictures, searches
from gpuflow.report.opening import (
    ResultOrPath,
    opened,
    own_outputs,
    result_pictures,
    standard_results,
)
from gpuflow.report.plane import complex_plane
from gpuflow.report.product import product_and_mask
from gpuflow.report.selection import View, along_time, narrowed, size_axes, usual_x, with_levels
from gpuflow.report.singular import VECTOR_SIDES, pattern, singular_values
from gpuflow.report.statistics import level_statistics
from gpuflow.studies.search.fitted import RESIDUAL
from gpuflow.text import printable

_SPECTRA = ("quasienergy", "eigenvalue", "multiplier", "exponent")
_PRODUCTS = ("product", "blocks", "attention")
_MAIN_RESULTS = ("quasienergy", "eigenvalue", "singular_value", *_PRODUCTS)
# Without a status, which has just the axes, these are taken for a result's own dimensions.
_OWN_DIMS = ("level", "other_level", "harmonic", "basis", "row", "column", "final", "initial")
_MOST_MAPS = 4
_MOST_CURVES = 24


def draw(
    result: ResultOrPath | xarray.DataArray,
    variable: str | None,
    selected: Mapping[str, float],
    x: str | None = None,
    levels: Sequence[int] | None = None,
    log: bool = False,
    mean: str | None = None,
) -> Figure:
    figure = Figure(figsize=(7, 4.6), layout="constrained")
    if isinstance(result, xarray.DataArray):
        result = result.to_dataset(name=(variable := str(result.name or "value")))
    with dask.config.set(scheduler="synchronous"), opened(result) as data:  # a chunk at a time
        source = Path(data.encoding.get("source", "")).stem
        data = _prepared(data if levels is None else with_levels(data, levels))
        is_usual = variable is None and levels is None and mean is None and not log
        view = _draw_a_search(figure, data, selected, x) if is_usual else None
        if view is None:
            variable = variable or next(iter(searches.varied_names(data)), None)
            view, variable = _view(data, variable, selected, x, mean)
            view = view._replace(log=log)
            _draw(figure, view, _variable(view, variable), variable is not None, levels is not None)
    chosen = ", ".join(f"{dim} = {value:.6g}" for dim, value in view.fixed.items())
    title = figure.suptitle(", ".join(filter(None, [source, chosen and f"at {chosen}"])))
    _keep_as_text(title, *_labels(figure))
    return figure


def _draw_a_search(
    figure: Figure, data: xarray.Dataset, selected: Mapping[str, float], x: str | None
) -> View | None:
    """A fit or a pulse, at one search. None if the result is neither."""
    lists = [name for name in searches.varied_names(data) if index_of(name) in data[name].dims]
    shared = [axis for axis in searches.shared_axes(data) if axis not in selected]
    if RESIDUAL in data and (shared or data.status.size == 1):
        x = x or usual_x(data, shared) or next(iter(shared), None)
        searches.fit(figure, view := narrowed(data, selected, len(shared[:1]), x))
    elif lists and x is None:
        view = narrowed(searches.along_its_axes(data, lists[0]), selected, 0)
        searches.waveforms(figure, view, lists)
    else:
        return None
    return view


def _view(
    data: xarray.Dataset,
    variable: str | None,
    selected: Mapping[str, float],
    x: str | None,
    mean: str | None,
) -> tuple[View, str | None]:
    """Also the variable, if choosing the view has settled it."""
    if variable in data:
        data = searches.along_its_axes(data, str(variable))
    if mean is not None:
        families.require_axis([str(k) for k in data.status.dims if k not in selected], mean)
    is_product = variable != "status" and not standard_results(data).isdisjoint(_PRODUCTS)
    if own_outputs(data):
        data, variable, x = _as_declared(data, variable, selected, x)
    elif variable not in ("error", "status", "objective", *searches.varied_names(data)):
        if variable not in data or {"period", "time"} & set(data[variable].dims):
            data, x = along_time(data, selected, x)
        variable, x = _along_its_own_dimension(data, variable, selected, x)
    is_of_one_point = is_product or (x is None and _is_pattern(data, variable, selected))
    if x is None and not is_of_one_point:
        free = [
            str(k) for k, n in data.status.sizes.items() if n > 1 and k not in (*selected, mean)
        ]
        x = usual_x(data, free)
    return narrowed(data, selected, 0 if is_of_one_point else 2, x, mean), variable


def _along_its_own_dimension(
    data: xarray.Dataset, variable: str | None, selected: Collection[str], x: str | None
) -> tuple[str | None, str | None]:
    """The variable and x. A spectrum or a correlation is drawn first, unless another is chosen."""
    own = {name: own for name, own in result_pictures(data).items() if own.along and name in data}
    name = variable or min(own, key=lambda name: own[name].rank or 0, default=None)
    if (
        x is None
        and name in own
        and (dim := own[name].along) not in selected
        and data.sizes[dim] > 1
    ):
        return name, dim
    return variable, x


def _is_pattern(data: xarray.Dataset, name: str | None, selected: Collection[str]) -> bool:
    """Whether a whole singular vector is asked for."""
    is_vector = name in VECTOR_SIDES.keys() & standard_results(data)
    return is_vector and "component" in data.dims and VECTOR_SIDES[str(name)] not in selected


def _prepared(data: xarray.Dataset) -> xarray.Dataset:
    if not data.data_vars:
        raise WorkflowError("the result is empty, as that of a dry run is")
    if "status" not in data:
        axes = {dim: size for dim, size in data.sizes.items() if dim not in _OWN_DIMS}
        data = data.assign(status=(tuple(axes), np.ones(tuple(axes.values()), np.uint8)))
    # An input's dates and labels are shown, and selected, by their position.
    numeric = {dim for dim, index in data.indexes.items() if index.dtype.kind in "iuf"}
    return data.assign_coords(
        {dim: np.arange(n) for dim, n in data.status.sizes.items() if dim not in numeric}
    )


def _as_declared(
    data: xarray.Dataset, variable: str | None, selected: Mapping[str, float], x: str | None
) -> tuple[xarray.Dataset, str | None, str | None]:
    """For a user's function, whose names mean nothing to gpuflow: the data, the variable and x.

    The first output that fits a picture whole is drawn. A dimension that is too long for a curve
    each becomes a map's axis.
    """

    def free(name: str) -> list[str]:
        return [str(d) for d, n in data[name].sizes.items() if n > 1 and d not in selected]

    names = [name for name in own_outputs(data) if name in data]
    data = data.assign({k: data[k].astype(np.int8) for k in names if data[k].dtype == bool})
    fitting = [name for name in names if 0 < len(free(name)) <= 2]
    variable = variable or next(iter(fitting + names), None)
    if x is None and variable in names and len(free("status")) < 2:
        inner = [dim for dim in free(variable) if dim not in data.status.dims]
        is_long = len(inner) == 1 and data.sizes[inner[0]] > _MOST_CURVES
        x = inner[0] if is_long and inner != ["level"] else None
    return data, variable, x


def _labels(figure: Figure) -> Iterator[Text]:
    for axes in figure.axes:
        yield from (axes.xaxis.label, axes.yaxis.label, axes.title)
    for legend in figure.findobj(Legend):
        yield from legend.get_texts()


def _keep_as_text(*labels: Text) -> None:
    """They hold a user's names, in which $ must not start a formula."""
    for label in labels:
        label.set(text=printable(label.get_text()), parse_math=False)


def _variable(view: View, asked: str | None) -> str:
    names = [str(name) for name in view.data.data_vars]
    if asked is not None:
        if asked not in names:
            hint = suggestion(asked, names) or f"; it has {', '.join(sorted(names))}"
            raise WorkflowError(f"--variable: the store has no '{asked}'{hint}")
        return asked
    standard, offered = standard_results(view.data), result_pictures(view.data)
    if len(view.axes) == 2:
        spectra = ["steady_state", "exponent"]
    else:
        spectra = ["multiplier"] if view.axes else ["steady_state", "multiplier"]
    ranks = {k: x.rank for k, x in offered.items() if x.rank and len(view.axes) >= x.least_axes}
    if "steady_state" in standard and not view.axes:
        ranks = {}  # each is a single number
    wanted = sorted(ranks, key=ranks.__getitem__)
    wanted += [name for name in (*spectra, *_MAIN_RESULTS, "state") if name in standard]
    return next((name for name in wanted if name in names), names[0])


def _draw(figure: Figure, view: View, name: str, is_asked: bool, has_levels: bool) -> None:
    """`is_asked` says that the user chose the variable, and `has_levels` some levels."""
    if missing := [axis for axis in view.axes if axis not in view.data[name].dims]:
        raise WorkflowError(f"{name} does not vary along {missing[0]}")
    is_family = len(view.axes) == 2 and (view.is_scatter or view.axes[1] in size_axes(view.data))
    if view.mean is not None or is_family:
        _draw_means_or_sizes(figure, view, name, is_family, has_levels)
        return
    inner = [str(dim) for dim in view.data[name].dims if dim not in view.axes]
    if (index := index_of(name)) in inner and (inner != [index] or index in view.fixed):
        view = view._replace(data=view.data.assign({name: _entry(view, name, [index])}))
        inner.remove(index)
    whole_spectrum = inner == ["level"] and "level" not in view.fixed
    standard = standard_results(view.data)
    kind = name if name in standard else None
    spectrum = name if kind in _SPECTRA else next((x for x in _SPECTRA if x in standard), None)
    style = result_pictures(view.data).get(name, Picture()).style
    if kind in _PRODUCTS:
        product_and_mask(figure, _linear(view), name)
    elif not view.axes and _is_pattern(view.data, name, view.fixed):
        pattern(figure, view, name)
    elif kind == "singular_value" and inner == ["component"] and "component" not in view.fixed:
        singular_values(figure, view)
    elif style == "level statistics" and len(view.axes) < 2 and "quasienergy" in standard:
        level_statistics(figure, view)
    elif whole_spectrum and len(view.axes) < 2:
        if spectrum is None or (name != spectrum and (is_asked or view.log)):
            pictures.level_curves(figure, view, name)
        elif view.data[spectrum].dtype.kind == "c":
            complex_plane(figure, _linear(view), spectrum, None if name == spectrum else name)
        else:
            pictures.levels(figure, view, spectrum, None if name == spectrum else name)
    elif (
        (own_outputs(view.data) or inner == [index])
        and len(view.axes) < 2
        and len(inner) == 1
        and inner[0] not in view.fixed
    ):
        pictures.level_curves(figure, view, name, inner[0])
    elif whole_spectrum and name == spectrum:
        pictures.colour_map(figure, _with(view, name, _summary(view, name)), name)
    elif not view.axes:
        _draw_one_point(figure, view, name, inner)
    elif len(view.axes) == 1:
        pictures.curve(figure.subplots(), _with(view, name, _entry(view, name, inner)), name)
    elif has_levels and "level" in inner and "level" not in view.fixed:
        _draw_maps(figure, view, name, [dim for dim in inner if dim != "level"])
    else:
        pictures.colour_map(figure, _with(view, name, _entry(view, name, inner)), name)


def _draw_means_or_sizes(
    figure: Figure, view: View, name: str, is_family: bool, has_levels: bool
) -> None:
    def values_of(part: View) -> xarray.DataArray:
        inner = [str(dim) for dim in part.data[name].dims if dim not in part.data.status.dims]
        is_spectrum = name in _SPECTRA and name in standard_results(part.data)
        if not is_spectrum or has_levels or "level" in part.fixed:
            return _entry(part, name, inner)
        levels = part.data[name].notnull().any(part.data.status.dims).values
        unpadded = part.data.isel(level=np.flatnonzero(levels)) if levels.any() else part.data
        return _summary(part._replace(data=unpadded), name).rename(name)

    if len(view.axes) == 2 and not is_family:
        pictures.colour_map(figure, families.averaged(view, values_of(view))[0], name)
    elif view.axes:
        families.curves(figure, view, values_of)
    else:
        found, error = families.averaged(view, values_of(view))
        assert error is not None
        mean = f"{found.data[name].values:.10g} with a standard error of {error.values:.2g}"
        raise WorkflowError(f"the mean of {name} is a single number here, {mean}")


def _linear(view: View) -> View:
    if view.log:
        raise WorkflowError("--log: this picture has no logarithmic form")
    return view


def _draw_maps(figure: Figure, view: View, name: str, inner: list[str]) -> None:
    """One for each level, side by side."""
    if (count := view.data.sizes["level"]) > _MOST_MAPS:
        raise WorkflowError(f"--levels: each level gets a map, so choose at most {_MOST_MAPS}")
    figure.set_size_inches(1.5 + 5 * count, 4.6)
    maps = _entry(view, name, inner)
    for k, panel in enumerate(figure.subfigures(1, count, squeeze=False)[0]):
        pictures.colour_map(panel, _with(view, name, maps.isel(level=k, drop=True)), name)
        panel.axes[0].set_title(pictures.level_names(view)[k])


def _draw_one_point(figure: Figure, view: View, name: str, inner: list[str]) -> None:
    if len(inner) < 2:
        raise WorkflowError(
            f"{name} is a single number here, {_entry(view, name, inner).values:.10g}"
        )
    pictures.matrix(figure, _with(view, name, _entry(view, name, inner[:-2])), name)


def _entry(view: View, name: str, dims: list[str]) -> xarray.DataArray:
    """At the selected index of each dimension, or else at the result's default, or the first."""
    indices, picture = {}, result_pictures(view.data).get(name, Picture())
    for dim in dims:
        values = view.data[dim].values
        wanted = view.fixed.get(dim, dict(picture.default_entry).get(dim, values[0]))
        indices[dim] = int(abs(values - wanted).argmin())
        view.fixed[dim] = values[indices[dim]]
    return view.data[name].isel(indices, drop=True)


def _with(view: View, name: str, array: xarray.DataArray) -> View:
    data = xarray.Dataset({name: array, "status": view.data.status}, attrs=view.data.attrs)
    return view._replace(data=data)


def _summary(view: View, name: str) -> xarray.DataArray:
    """One number for a whole spectrum."""
    values = view.data[name]
    if name == "quasienergy":
        return _smallest_gap(view)
    if values.dtype.kind != "c":
        found, label = values.min("level"), "lowest eigenvalue"
    elif name == "multiplier":
        found, label = abs(values).max("level"), "largest modulus of a multiplier"
    else:
        found, label = values.real.max("level"), f"largest real part of an {name}"
    return found.assign_attrs(long_name=label)


def _smallest_gap(view: View) -> xarray.DataArray:
    def smallest(energies: np.ndarray, omega: np.ndarray) -> np.ndarray:
        gaps: np.ndarray = zone_gaps(np.sort(energies), omega, np).min(axis=-1)
        return gaps

    found: xarray.DataArray = xarray.apply_ufunc(
        smallest,
        view.data.quasienergy,
        view.omega(),
        input_core_dims=[["level"], []],
        dask="parallelized",
        output_dtypes=[float],
    )
    return found.assign_attrs(long_name="smallest gap between quasienergies")
