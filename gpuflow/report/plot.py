"""Choosing the picture that suits a result."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import dask
import numpy as np
import xarray
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.text import Text

from gpuflow.errors import WorkflowError, suggestion
from gpuflow.floquet.results.base import Picture
from gpuflow.floquet.spectrum import zone_gaps
from gpuflow.report import pictures
from gpuflow.report.plane import complex_plane
from gpuflow.report.product import product_and_mask
from gpuflow.report.selection import View, narrowed, open_result, result_pictures, standard_results
from gpuflow.report.singular import singular_values
from gpuflow.report.text import printable

FORMATS = (".png", ".svg", ".pdf")
_SPECTRA = ("quasienergy", "eigenvalue", "multiplier", "exponent")
_PRODUCTS = ("product", "blocks")
_MAIN_RESULTS = ("quasienergy", "eigenvalue", "singular_value", *_PRODUCTS)


def save_plot(url: str, output: Path, variable: str | None, selected: Mapping[str, float]) -> None:
    if output.suffix.lower() not in FORMATS:
        raise WorkflowError(f"--output must end in {', '.join(FORMATS)}, but is {output}")
    figure = draw(url, variable, selected)
    try:
        figure.savefig(output, dpi=150)
    except OSError as error:
        raise WorkflowError(f"{output} cannot be written: {error.strerror}") from None


def draw(url: str, variable: str | None, selected: Mapping[str, float]) -> Figure:
    figure = Figure(figsize=(7, 4.6), layout="constrained")
    with dask.config.set(scheduler="synchronous"):  # one chunk in memory at a time
        data = open_result(url)
        is_product = variable != "status" and not standard_results(data).isdisjoint(_PRODUCTS)
        view = narrowed(data, selected, most_axes=0 if is_product else 2)
        try:
            _draw(figure, view, _variable(view, variable))
        except ValueError as error:
            if "checksum" not in str(error):
                raise
            raise WorkflowError(
                f"{url} has a damaged chunk; run its sweep again to mend it"
            ) from None
    chosen = ", ".join(f"{dim} = {value:.6g}" for dim, value in view.fixed.items())
    title = figure.suptitle(Path(url).stem + (f", at {chosen}" if chosen else ""))
    _keep_as_text(title, *_labels(figure))
    return figure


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
    wanted += [name for name in (*spectra, *_MAIN_RESULTS) if name in standard]
    return next((name for name in wanted if name in names), "status")


def _draw(figure: Figure, view: View, name: str) -> None:
    inner = [str(dim) for dim in view.data[name].dims if dim not in view.axes]
    whole_spectrum = inner == ["level"] and "level" not in view.fixed
    standard = standard_results(view.data)
    kind = name if name in standard else None
    spectrum = name if kind in _SPECTRA else next((x for x in _SPECTRA if x in standard), name)
    colour = None if name == spectrum else name
    style = result_pictures(view.data).get(name, Picture()).style
    if kind in _PRODUCTS:
        product_and_mask(figure, view, name)
    elif kind == "singular_value" and inner == ["component"] and "component" not in view.fixed:
        singular_values(figure, view)
    elif style == "level statistics" and len(view.axes) < 2:
        pictures.statistics(figure, view)
    elif whole_spectrum and len(view.axes) < 2:
        is_complex = view.data[spectrum].dtype.kind == "c"
        (complex_plane if is_complex else pictures.levels)(figure, view, spectrum, colour)
    elif whole_spectrum and name == spectrum:
        pictures.colour_map(figure, _with(view, name, _summary(view, name)), name)
    elif not view.axes:
        _draw_one_point(figure, view, name, inner)
    else:
        view = _with(view, name, _entry(view, name, inner))
        if len(view.axes) == 2:
            pictures.colour_map(figure, view, name)
        else:
            pictures.curve(figure.subplots(), view, name)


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
        default = values[min(dict(picture.default_entry).get(dim, 0), len(values) - 1)]
        indices[dim] = int(abs(values - view.fixed.setdefault(dim, default)).argmin())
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
