"""The report sections on parameter importance, kernel weights and model fit."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

from kendo_tune.report.figures import plot_importance, plot_leave_one_out, plot_partial_dependence
from kendo_tune.report.section import AxisRange, Section, decode_value
from kendo_tune.report.sensitivity import SensitivityModel
from kendo_tune.space.parameters import Parameter

_INTERVAL_QUANTILES = (0.05, 0.95)  # of the posterior samples, for error bars and bands
_MAX_CURVES, _MAX_MULTI_OBJECTIVE_CURVES = 9, 3  # partial dependence curves for each metric
_MIN_LISTED_SHARE, _MAX_LISTED_PARAMETERS = 0.1, 5  # which importances the text names
_MAX_PLOTTED_GAP = 1.5  # in cutoffs; worse parts of an effect curve are beyond the axis
_DOMINANT_WEIGHT = 0.6  # above which a kernel is reported as favoured
_GOOD_R2, _GOOD_COVERAGE = 0.7, 0.85  # a good leave-one-out fit exceeds both
_FAIR_R2, _FAIR_RANK_CORRELATION = 0.3, 0.6  # a fair one exceeds either


def build_importance_section(models: Sequence[SensitivityModel], *, is_global: bool) -> Section:
    section, tables, all_curves = Section("Which parameters matter, and how?", []), [], []
    max_curves = _MAX_CURVES if len(models) == 1 else _MAX_MULTI_OBJECTIVE_CURVES
    for model in models:
        table = _build_importance_table(model)
        indices = table.index[:max_curves].tolist()
        curves = [_build_effect_table(model, index) for index in indices]
        scales = [_get_axis_scale(model.space.parameters[index]) for index in indices]
        tables.append(table)
        all_curves += curves
        listed_count = (table["total"] >= _MIN_LISTED_SHARE).sum()
        listed = table[: np.clip(listed_count, 1, _MAX_LISTED_PARAMETERS)]
        # Rounded down, so that the listed shares never exceed 100%.
        percentages = (100 * listed["total"] + 1e-9).astype(int)
        names = ", ".join(map("{} ({}%)".format, listed["parameter"], percentages))
        paragraph = f"{model.metric} depends most on {names}."
        if model.rests_on_forecasts:
            paragraph += " Few trials are fully trained, so this mostly describes early training."
        section.paragraphs.append(paragraph)
        section.figures[f"importance of {model.metric}"] = partial(plot_importance, table)
        value_range = _compute_effect_range(model, indices)
        plot_curves = partial(plot_partial_dependence, curves, scales, value_range)
        section.figures[f"effects on {model.metric}"] = plot_curves
    anchors = "configs from the whole space" if is_global else "the best configs"
    if (fidelity_index := models[0].fidelity_index) is not None:
        anchors += f", at the upper bound of {models[0].space.parameters[fidelity_index].name}"
    section.paragraphs.append(
        f"Each curve varies one parameter of {anchors}, and averages over them. An importance is "
        "the parameter's share of the mean squared regret along those curves"
        f"{'' if is_global else ', in which all poor results count alike'}. Failed trials are "
        "left out. Error bars and bands are 90% credible intervals."
    )
    section.tables["importance"] = pd.concat(tables, ignore_index=True)
    section.tables["effects"] = pd.concat(all_curves, ignore_index=True)
    return section


def _build_importance_table(model: SensitivityModel) -> pd.DataFrame:
    """Return shares in descending order; the table's index is the parameter index."""
    parameters = model.space.parameters
    # The fidelity is no choice to make, and its share would hide the others.
    indices = [i for i in range(len(parameters)) if i != model.fidelity_index] or [0]
    main = np.array([model.effects[index].main_regret for index in indices])  # (P, 1 + S)
    total = np.array([model.effects[index].total_regret for index in indices])
    main, total = (regrets / np.maximum(total.sum(0), 1e-300) for regrets in (main, total))
    names = [parameters[index].name for index in indices]
    table = pd.DataFrame({"metric": model.metric, "parameter": names}, indices)
    table["alone"], table["total"] = main[:, 0], total[:, 0]
    low, high = np.quantile(total[:, 1:], _INTERVAL_QUANTILES, axis=1)
    table["total low"], table["total high"] = np.fmin(low, total[:, 0]), np.fmax(high, total[:, 0])
    return table.sort_values("total", ascending=False)


def _build_effect_table(model: SensitivityModel, index: int) -> pd.DataFrame:
    grid, gaps, *_ = model.effects[index]
    low, high = np.quantile(model.to_values(gaps), _INTERVAL_QUANTILES, axis=1)
    values = pd.Series([decode_value(model.space, index, value) for value in grid], dtype=object)
    names = {"metric": model.metric, "parameter": model.space.parameters[index].name}
    columns = {
        "value": values,
        "mean": model.to_values(np.median(gaps, 1)),
        "low": low,
        "high": high,
    }
    return pd.DataFrame(names | columns)


def _compute_effect_range(model: SensitivityModel, indices: Sequence[int]) -> AxisRange:
    gaps = np.concatenate([model.effects[index].samples for index in indices])
    low, high = np.quantile(gaps, _INTERVAL_QUANTILES, axis=1)
    worst = min(high.max(), max(low.min(), 0) + _MAX_PLOTTED_GAP * model.cutoff)
    if model.is_constant:  # a large model is a trade-off, and no poor result
        worst = high.max()
    ends = model.to_values(np.array([low.min(), max(worst, low.min() + 1e-3 * model.cutoff)]))
    return AxisRange(ends.min(), ends.max(), is_log=False)


def _get_axis_scale(parameter: Parameter) -> str:
    if parameter.options:
        return "categorical"
    return "log" if parameter.log else "linear"


def build_kernels_section(weights_by_metric: dict[str, dict[str, float]]) -> Section:
    paragraphs = []
    for metric, weights in weights_by_metric.items():
        name, weight = max(weights.items(), key=lambda item: item[1])
        if weight > _DOMINANT_WEIGHT:
            paragraphs.append(f"{metric} favours {name}, with {weight:.0%} of the weight.")
        else:
            paragraphs.append(f"{metric} has no dominant kernel; {name} leads with {weight:.0%}.")
    paragraphs.append("rbf models a smooth function, matern32 a rough one; matern52 is in between.")
    table = pd.DataFrame.from_dict(weights_by_metric, orient="index")
    table = table.round(3).reset_index(names="metric")
    return Section("Which kernels does the data favour?", paragraphs, {"kernels": table})


def build_model_fit_section(models: Sequence[SensitivityModel]) -> Section:
    section, rows = Section("Can the model be trusted?", []), []
    for model in models:
        metric, accuracy = model.metric, model.regressor.compute_accuracy()
        values, predictions = model.values, model.predict_leave_one_out()
        rank_correlation = float(spearmanr(values, predictions[0]).statistic)
        forecast_count = int(model.is_forecast.sum())
        accuracy = accuracy._replace(
            rmse=float(np.sqrt(np.mean((values - predictions[0]) ** 2))),
            log_density=accuracy.log_density + model.compute_log_jacobian(),
        )
        columns = {"rank correlation": rank_correlation, "forecasts": forecast_count}
        rows.append({"metric": metric, **accuracy._asdict(), **columns})
        details = (
            f"for {metric}: leave-one-out predictions of {accuracy.labels} trials explain "
            f"{max(accuracy.r2, 0):.0%} of the variance, and their 95% intervals cover "
            f"{accuracy.coverage:.0%} of the final values."
        )
        if forecast_count:
            details += f" {forecast_count} of those values are forecasts from partial curves."
        # Forecasts depend smoothly on the config, so they are easier to predict than measurements.
        is_mostly_measured = 2 * forecast_count <= len(values)
        if not is_mostly_measured:
            details += " These figures are therefore optimistic."
        is_accurate = accuracy.r2 > _GOOD_R2 and accuracy.coverage > _GOOD_COVERAGE
        if is_accurate and is_mostly_measured:
            paragraph = f"Yes {details}"
        elif accuracy.r2 > _FAIR_R2 or rank_correlation > _FAIR_RANK_CORRELATION:
            paragraph = f"Roughly {details}"
        else:
            paragraph = f"No {details} Do not rely on its importances, curves and bounds."
        section.paragraphs.append(paragraph)
        section.figures[f"fit of {metric}"] = partial(
            plot_leave_one_out, metric, model.sign, values, model.is_forecast, predictions
        )
    section.tables["fit"] = pd.DataFrame(rows)
    return section
