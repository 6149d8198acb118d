"""Report: builds the sections for an experiment and renders them as an HTML page."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property, partial
from importlib import util
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow.fs

from kendo_tune.ray_adapter.experiment import ExperimentSource
from kendo_tune.ray_adapter.results import ExperimentResults
from kendo_tune.report import parameters
from kendo_tune.report.bounds import build_bounds_section
from kendo_tune.report.failures import build_failures_section
from kendo_tune.report.figures import render_svg, use_report_style
from kendo_tune.report.page import render_page
from kendo_tune.report.progress import build_best_section, build_progress_section
from kendo_tune.report.section import Section
from kendo_tune.report.sensitivity import MIN_TRIALS, FinalScores, SensitivityModel
from kendo_tune.report.summary import build_summary, format_overview
from kendo_tune.report.trials import TrialRecords
from kendo_tune.report.views import build_view_data
from kendo_tune.study.summary import compute_kernel_weights
from kendo_tune.trials.history import History
from kendo_tune.trials.objectives import Names

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def require_report_extra() -> None:
    """Raise ImportError unless the optional dependencies for figures and HTML are installed."""
    if not all(map(util.find_spec, ("matplotlib", "jinja2", "plotly"))):
        raise ImportError('Figures need the extra "report": in the clone, pip install ".[report]".')


class Report:
    """Analysis of a finished or running Tune experiment, with any searcher.

    It renders in a notebook. The arguments are those of `pareto_front`.

    Attributes:
        answers: The text of each section, by its question.
        summary: The texts at the top of the page, as far as the run has them: "best", "config",
            "checkpoint", "training spent", "training saved", "expected gain" and "next space".
        tables: DataFrames by name.
        notes: Messages about files that could not be read and metrics that were not modelled.
    """

    def __init__(
        self,
        results: ExperimentSource,
        metric: Names = None,
        mode: Names = None,
        scope: str | None = None,
        *,
        outcome_constraints: Sequence[str] | None = None,
        storage_filesystem: pyarrow.fs.FileSystem | None = None,
    ) -> None:
        loaded = ExperimentResults(
            results, storage_filesystem, metric, mode, scope, outcome_constraints
        )
        loaded.validate_objectives()
        is_space_inferred = loaded.prepare_models()
        self.name = PurePosixPath(loaded.experiment.analysis.experiment_path).name
        records = TrialRecords(loaded)
        self.notes = list(loaded.experiment.read_errors)
        self._overview = format_overview(loaded, records)
        self._sections, best_rows, models = self._build_sections(loaded, records, is_space_inferred)
        self.notes = list(dict.fromkeys(self.notes))
        self.summary = build_summary(loaded, records, best_rows, models, is_space_inferred)
        self.answers: dict[str, str] = {}
        self.tables: dict[str, pd.DataFrame] = {"trials": records.table}
        for section in self._sections:
            self.answers[section.question] = " ".join(section.paragraphs)
            self.tables |= section.tables
        ranked_names: list[str] = []
        if models:
            importance = self.tables["importance"].sort_values("total", ascending=False)
            ranked_names = importance["parameter"].tolist()
        self._build_view_data = partial(build_view_data, loaded, records, best_rows, ranked_names)
        # The page has an interactive version of this figure.
        is_single_objective = loaded.history.objectives.objective_count == 1
        self._replaced_figure = "progress" if is_single_objective else "front"

    def _build_sections(
        self, results: ExperimentResults, records: TrialRecords, is_space_inferred: bool
    ) -> tuple[list[Section], np.ndarray, list[SensitivityModel]]:
        """Return the sections, the rows of the best trial or the front, and the bounds' models."""
        history, is_global = results.history, results.settings.goal == "learn"
        sections, best_rows = [], np.empty(0, int)
        # The best trial is selected from the same scores as `best_result` selects it from.
        is_single_objective = history.objectives.objective_count == 1
        if not is_single_objective:
            records.discard_diverged_scores()
        if not is_global:
            best_section, best_rows = build_best_section(results)
            sections.append(best_section)
        if is_single_objective:
            records.discard_diverged_scores()
        if not is_global:
            sections.append(build_progress_section(results, records))
        final_scores = FinalScores.from_history(history)
        models = bound_models = self._fit_models(history, final_scores, is_global)
        if models:
            sections.append(parameters.build_importance_section(models, is_global=is_global))
        if models and len(best_rows):
            if final_scores.uses_configs:
                # Such forecasts fall towards the bounds by their prior, which would hide a gain.
                final_scores = FinalScores.from_history(history, use_configs=False)
                bound_models = self._fit_models(history, final_scores, is_global) or models
            best_points = history["point"][best_rows]
            sections.append(build_bounds_section(bound_models, best_points, is_space_inferred))
        sections.append(build_failures_section(results, records))
        if models:
            weights = {m.metric: m.regressor.ensemble.get_kernel_weights() for m in models}
            if results.experiment.state:  # only KendoSearch has weights of its own
                weights = compute_kernel_weights(results.study)
            sections.append(parameters.build_kernels_section(weights))
            sections.append(parameters.build_model_fit_section(models))
        return sections, best_rows, bound_models

    def _fit_models(
        self, history: History, final_scores: FinalScores, is_global: bool
    ) -> list[SensitivityModel]:
        """Fit a model for each objective that has enough data; add a note for each other one."""
        models = []
        for index, metric in enumerate(history.objectives.metrics):
            scores = final_scores.values[:, index]
            scores = scores[np.isfinite(scores)]
            if len(scores) >= MIN_TRIALS and np.ptp(scores) > 0 and history.space.parameters:
                models.append(SensitivityModel(history, final_scores, index, is_global=is_global))
            else:
                self.notes.append(
                    f"{metric} is not modelled: that requires {MIN_TRIALS} results, whose values "
                    f"and configs vary. It has {len(scores)} results."
                )
        return models

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """Matplotlib figures by name."""
        require_report_extra()
        factories = [item for section in self._sections for item in section.figures.items()]
        with use_report_style():
            return {name: create_figure() for name, create_figure in factories}

    def html(self, poll_interval: float | None = None) -> str:
        """Return a self-contained HTML page, which requests no other resource.

        Args:
            poll_interval: Seconds between the open page's checks of whether its file has changed.
        """
        figures = {name: f for name, f in self.figures.items() if name != self._replaced_figure}
        with use_report_style():
            svgs = {name: render_svg(figure) for name, figure in figures.items()}
        advice = [section.paragraphs[0] for section in self._sections if "bounds" in section.tables]
        return render_page(
            self.notes,
            poll_interval,
            name=self.name,
            created_at=datetime.now().astimezone(),
            overview=self._overview,
            summary=self.summary,
            bounds_advice="".join(advice),
            view_data=self._build_view_data(),
            sections=self._sections,
            svgs=svgs,
        )

    def get_output_path(self, path: str | os.PathLike[str]) -> Path:
        """Return `path` or, if it is a directory, the file `<name>-report.html` in it."""
        output_path = Path(path).expanduser()
        return output_path / f"{self.name}-report.html" if output_path.is_dir() else output_path

    def save(self, path: str | os.PathLike[str] = ".") -> Path:
        """Write the page to a file, or as `<name>-report.html` to a directory; return its path."""
        output_path = self.get_output_path(path)
        output_path.write_text(self.html(), "utf-8", "replace")
        return output_path

    def _repr_html_(self) -> str:
        # The iframe keeps the page's CSS and scripts from applying to the notebook.
        attributes = 'sandbox="allow-scripts" style="width:100%;height:80vh;border:0"'
        page = html.escape(self.html())
        return f'<iframe title="Tuning report" {attributes} srcdoc="{page}"></iframe>'
