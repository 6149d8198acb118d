// The linked views: learning curves, a scatter plot, parallel coordinates and the trial table.
// Each view contributes a filter to `state`, and all of them show the trials that pass every filter.
"use strict";
{
  const getElement = (id) => document.getElementById(id);
  const data = JSON.parse(getElement("view-data").textContent);
  const allTrials = data.ids.map((_, trial) => trial);
  const PAGE_SIZE = 20;
  const MAX_HOVER_PARAMETERS = 16;
  const BEST_COLOR = "#e08a00";
  const STYLES = {
    stopped: { color: "#7d8894", symbol: "circle-open" },
    interrupted: { color: "#a68a64", symbol: "diamond-open" },
    pending: { color: "#b9c0c8", symbol: "circle-open" },
    paused: { color: "#8a5cc2", symbol: "square" },
    crashed: { color: "#5a1a14", symbol: "cross" },
    diverged: { color: "#d1392c", symbol: "x" },
    running: { color: "#1c9a6c", symbol: "triangle-right" },
    finished: { color: "#1f5fa8", symbol: "circle" },
  }; // in drawing order
  const isTouchScreen = matchMedia("(pointer: coarse)").matches;

  const createFilters = () => ({
    hiddenStatuses: [],
    query: "",
    checkedIds: [],
    clickedId: null,
    boxes: {}, // by plot id: {x: [low, high], y: [low, high]}
    axisRanges: {}, // by the key of a parallel axis: [low, high] in unit coordinates
    page: 0,
  });
  // The browser keeps history.state when the page reloads to follow a running experiment.
  const state = { ...createFilters(), sort: null, curveMetric: 0, xMetric: 0, yMetric: 1 };
  if (history.state?.metricCount === data.metrics.length) Object.assign(state, history.state);

  // Plotly interprets a subset of HTML in labels.
  const escapeText = (text) =>
    String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  const shortenText = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
  const formatCell = (cell) => {
    if (typeof cell !== "number") return cell ?? "";
    if (Number.isInteger(cell) && Math.abs(cell) < 1e9) return String(cell);
    const rounded = Number(cell.toPrecision(5));
    const isExtreme = Math.abs(cell) >= 1e6 || Math.abs(cell) < 1e-4;
    return isExtreme ? rounded.toExponential() : String(rounded);
  };
  const createElement = (tag, properties, ...children) => {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  };
  const isWithin = (value, [low, high]) => value !== null && low <= value && value <= high;
  const hasFailed = (trial) => ["diverged", "crashed"].includes(data.statuses[trial]);

  const configColumns = data.columns.filter((column) => column.isConfig);
  const hoverTexts = allTrials.map((trial) => {
    const formatLine = (name, cell) =>
      escapeText(`${shortenText(name, 40)}: ${shortenText(formatCell(cell), 40)}`);
    return [
      `<b>${escapeText(data.ids[trial])}</b> ${data.statuses[trial]}`,
      ...data.metrics.map(({ name, values }) => `<b>${formatLine(name, values[trial] ?? "NaN")}</b>`),
      ...configColumns
        .filter(({ cells }) => cells[trial] !== null)
        .slice(0, MAX_HOVER_PARAMETERS)
        .map(({ name, cells }) => formatLine(name, cells[trial])),
    ].join("<br>");
  });

  // A value beyond the axis, or a failure without one, is drawn at the edge.
  function clampValue(value, range, sign, trial) {
    if (value === null) return hasFailed(trial) ? (sign > 0 ? range.low : range.high) : null;
    return Math.min(Math.max(value, range.low), range.high);
  }
  const getScore = (metric, trial) =>
    clampValue(metric.values[trial], metric.valueRange, metric.sign, trial);

  function buildAxis(name, range) {
    const axis = { title: { text: escapeText(shortenText(name, 50)) }, zeroline: false };
    Object.assign(axis, { gridcolor: "#edf0f3", automargin: true });
    if (!range) return axis;
    const [low, high] = [range.low, range.high].map(range.is_log ? Math.log10 : Number);
    const margin = 0.04 * (high - low);
    return { ...axis, type: range.is_log ? "log" : "linear", range: [low - margin, high + margin] };
  }

  // A view maps a trial to the points of its line and to its marker, each as [xs, ys].
  function buildCurvesView() {
    const metric = data.metrics[state.curveMetric];
    const getMarker = (trial) => {
      const [xs, ys] = metric.curves[trial];
      const y = clampValue(ys.at(-1) ?? null, metric.curveRange, metric.sign, trial);
      return [[xs.at(-1) ?? 0], [y]];
    };
    const layout = { xaxis: buildAxis(data.timeAttr), yaxis: buildAxis(metric.name, metric.curveRange) };
    return { getLine: (trial) => metric.curves[trial], getMarker, layout, revision: state.curveMetric };
  }

  function buildScatterView() {
    if (data.objectiveCount > 1) {
      const [x, y] = [state.xMetric, state.yMetric].map((index) => data.metrics[index]);
      return {
        getMarker: (trial) => [[getScore(x, trial)], [getScore(y, trial)]],
        layout: { xaxis: buildAxis(x.name, x.valueRange), yaxis: buildAxis(y.name, y.valueRange) },
        revision: `${state.xMetric},${state.yMetric}`,
      };
    }
    const [metric] = data.metrics;
    const line = { shape: "hv", color: BEST_COLOR, width: 1.5 };
    return {
      getMarker: (trial) => [[trial + 1], [getScore(metric, trial)]],
      layout: { xaxis: buildAxis("trial"), yaxis: buildAxis(metric.name, metric.valueRange) },
      guides: [{ x0: 1, y: data.bestValues, mode: "lines", line, hoverinfo: "skip" }],
    };
  }

  const parallelAxes = [
    ...data.metrics.map((metric) => {
      const range = metric.valueRange;
      const [forward, inverse] = range.is_log ? [Math.log, Math.exp] : [Number, Number];
      const [low, span] = [forward(range.low), forward(range.high) - forward(range.low)];
      const positions = allTrials.map((trial) => {
        const score = getScore(metric, trial);
        return score === null ? null : (forward(score) - low) / span;
      });
      const formatTick = (unit) => formatCell(Number(inverse(low + unit * span).toPrecision(4)));
      const ticks = [0, 0.25, 0.5, 0.75, 1].map((unit) => [unit, formatTick(unit)]);
      return { name: metric.name, positions, ticks };
    }),
    ...data.axes,
  ].map((axis, index, axes) => {
    // The order of the axes may change between reloads, and conditional parameters share names.
    const occurrence = axes.slice(0, index).filter(({ name }) => name === axis.name).length;
    return { ...axis, key: `${occurrence} ${axis.name}` };
  });

  function buildParallelView() {
    const xs = parallelAxes.map((_, index) => index);
    const shapes = parallelAxes.flatMap(({ key }, x) => {
      const axisLine = { type: "line", x0: x, x1: x, y0: 0, y1: 1, line: { color: "#56606b", width: 1 } };
      const range = state.axisRanges[key];
      return range ? [axisLine, buildBoxShape({ x: [x - 0.06, x + 0.06], y: range })] : [axisLine];
    });
    const annotations = parallelAxes.flatMap(({ ticks }, x) =>
      ticks.map(([y, text]) => ({
        ...{ x, y, text: escapeText(shortenText(text, 14)), xanchor: "left", xshift: 2 },
        ...{ showarrow: false, font: { size: 10 }, bgcolor: "rgba(255,255,255,0.75)", borderpad: 0 },
      })),
    );
    const ticktext = parallelAxes.map(({ name }) => escapeText(shortenText(name, 16)));
    const bare = { showgrid: false, zeroline: false };
    const layout = {
      xaxis: { ...bare, side: "top", tickvals: xs, ticktext, tickangle: 0, range: [-0.4, xs.length - 0.4] },
      yaxis: { ...bare, visible: false, range: [-0.06, 1.06] },
      margin: { l: 0, r: 0, t: 50, b: 0 },
      selectdirection: "d",
      ...{ shapes, annotations },
    };
    const getLine = (trial) => [xs, parallelAxes.map(({ positions }) => positions[trial])];
    const getMarker = (trial) => [[0], [parallelAxes[0].positions[trial]]];
    return { getLine, getMarker, layout };
  }

  const buildBoxShape = ({ x: [x0, x1], y: [y0, y1] }) => ({
    ...{ type: "rect", x0, x1, y0, y1, fillcolor: "rgba(224,138,0,0.15)" },
    line: { color: BEST_COLOR, width: 1 },
  });

  function passesThroughBox(view, trial, box) {
    const [[markerX], [markerY]] = view.getMarker(trial);
    if (isWithin(markerX, box.x) && isWithin(markerY, box.y)) return true;
    const [xs, ys] = view.getLine?.(trial) ?? [[], []];
    return xs.some((x, index) => {
      if (!index || x < box.x[0] || xs[index - 1] > box.x[1]) return false;
      const slope = (ys[index] - ys[index - 1]) / (x - xs[index - 1] || 1);
      const ends = [Math.max(xs[index - 1], box.x[0]), Math.min(x, box.x[1])];
      const values = ends.map((end) => ys[index] + slope * (end - x));
      return Math.min(...values) <= box.y[1] && Math.max(...values) >= box.y[0];
    });
  }

  // The table's checkboxes are applied separately, since they must not hide its other rows.
  function filterTrials(views) {
    const query = state.query.toLowerCase();
    const matchesQuery = (trial) =>
      data.columns.some(({ cells }) => formatCell(cells[trial]).toLowerCase().includes(query));
    const ranges = parallelAxes.filter(({ key }) => state.axisRanges[key]);
    return allTrials.filter(
      (trial) =>
        !state.hiddenStatuses.includes(data.statuses[trial]) &&
        (state.clickedId === null || data.ids[trial] === state.clickedId) &&
        ranges.every(({ key, positions }) => isWithin(positions[trial], state.axisRanges[key])) &&
        Object.entries(state.boxes).every(([id, box]) => passesThroughBox(views[id], trial, box)) &&
        (!query || matchesQuery(trial)),
    );
  }

  function buildTrace(trials, getPoints, style) {
    const trace = { x: [], y: [], text: [], customdata: [], hoverinfo: "text", ...style };
    const addPoint = (x, y, trial) => {
      trace.x.push(x);
      trace.y.push(y);
      trace.text.push(hoverTexts[trial]);
      trace.customdata.push(trial);
    };
    for (const trial of trials) {
      const [xs, ys] = getPoints(trial);
      // A line skips an inactive parameter, and null separates it from the next trial's line.
      xs.forEach((x, index) => x !== null && ys[index] !== null && addPoint(x, ys[index], trial));
      if (style.mode === "lines") addPoint(null, null, trial);
    }
    return trace;
  }

  function drawPlot(id, view, selected) {
    const isSelected = new Set(selected);
    // In the colour, unlike a trace's opacity, it adds up where lines overlap.
    const opacity = Math.max(0.07, Math.min(0.7, 5 / Math.sqrt(selected.length)));
    const alpha = Math.round(255 * opacity).toString(16);
    const size = selected.length > 500 ? 4 : 7;
    const groups = [
      { name: "excluded", color: "#e6e9ed", trials: allTrials.filter((t) => !isSelected.has(t)) },
      ...Object.entries(STYLES).map(([name, style]) => ({
        ...{ name, ...style },
        trials: selected.filter((trial) => data.statuses[trial] === name && !data.isBest[trial]),
      })),
      { name: "best", color: BEST_COLOR, symbol: "star", trials: selected.filter((t) => data.isBest[t]) },
    ];
    const traces = groups
      .filter(({ trials }) => trials.length)
      .flatMap(({ name, color, symbol, trials }) => {
        const isBest = name === "best";
        const common = { name, hoverinfo: name === "excluded" ? "skip" : "text" };
        const marker = { color, symbol, size: isBest ? 12 : size };
        const markers = buildTrace(trials, view.getMarker, { ...common, mode: "markers", marker });
        if (!view.getLine) return [markers];
        const width = isBest && trials.length < 4 ? 2.5 : 1.2;
        const line = { color: isBest ? color : color + alpha, width };
        return [buildTrace(trials, view.getLine, { ...common, mode: "lines", line }), markers];
      });
    const layout = {
      ...{ showlegend: false, hovermode: "closest", uirevision: `view ${view.revision}` },
      ...{ selections: [], selectionrevision: performance.now() },
      dragmode: isTouchScreen ? false : "select", // on a touch screen, dragging scrolls the page
      font: { family: "system-ui, sans-serif", size: 12, color: "#1d232a" },
      hoverlabel: { align: "left", bgcolor: "#fff" },
      margin: { l: 50, r: 10, t: 26, b: 40 },
      shapes: state.boxes[id] ? [buildBoxShape(state.boxes[id])] : [],
      ...view.layout,
    };
    const modeBarButtons = [id === "parallel" ? ["select2d"] : ["select2d", "zoom2d", "autoScale2d", "resetScale2d"]];
    const config = { responsive: true, displaylogo: false, displayModeBar: true, modeBarButtons };
    return Plotly.react(id, [...(view.guides ?? []), ...traces], layout, { ...config, doubleClick: false });
  }

  function compareTrials(first, second) {
    if (!state.sort) {
      const [{ values, sign }] = data.metrics;
      const getRank = (t) => (data.isBest[t] ? 0 : data.isValid[t] ? 1 : values[t] === null ? 3 : 2);
      return getRank(first) - getRank(second) || sign * (values[second] - values[first]);
    }
    const cells = data.columns.find(({ name }) => name === state.sort.name)?.cells ?? [];
    const [a, b] = [cells[first] ?? null, cells[second] ?? null];
    if (a === null || b === null) return (a === null) - (b === null); // empty cells come last
    if (typeof a !== typeof b) return typeof a === "number" ? -1 : 1;
    return state.sort.direction * (a < b ? -1 : a > b ? 1 : 0);
  }

  const toggleItem = (items, item) =>
    items.includes(item) ? items.filter((other) => other !== item) : [...items, item];

  function drawTable(trials) {
    const pageCount = Math.max(1, Math.ceil(trials.length / PAGE_SIZE));
    state.page = Math.min(state.page, pageCount - 1);
    const headers = data.columns.map(({ name }) => {
      const direction = state.sort?.name === name ? state.sort.direction : 0;
      const onclick = () => updateTable({ sort: { name, direction: -direction || 1 }, page: 0 });
      const ariaSort = ["descending", "none", "ascending"][direction + 1];
      return createElement("th", { ariaSort, onclick }, createElement("button", {}, name));
    });
    const start = state.page * PAGE_SIZE;
    const rows = [...trials].sort(compareTrials).slice(start, start + PAGE_SIZE).map((trial) => {
      const id = data.ids[trial];
      const checkbox = createElement("input", { type: "checkbox", ariaLabel: `Select ${id}` });
      checkbox.checked = state.checkedIds.includes(id);
      const row = createElement(
        "tr",
        { className: data.isBest[trial] ? "best" : "" },
        createElement("td", {}, checkbox),
        ...data.columns.map(({ cells }) =>
          createElement("td", { title: cells[trial] ?? "" }, formatCell(cells[trial])),
        ),
      );
      row.cells[2].style.color = STYLES[data.statuses[trial]].color;
      row.onclick = (event) => {
        // Selecting a cell's text, to copy it, does not select the row.
        if (event.target !== checkbox && String(getSelection())) return;
        updateViews({ checkedIds: toggleItem(state.checkedIds, id), page: state.page });
      };
      return row;
    });
    getElement("trials").tHead.replaceChildren(createElement("tr", {}, createElement("th"), ...headers));
    getElement("trials").tBodies[0].replaceChildren(...rows);
    getElement("page").textContent = `Page ${state.page + 1} of ${pageCount}`;
    getElement("previous").disabled = state.page === 0;
    getElement("next").disabled = state.page === pageCount - 1;
  }

  let listedTrials = allTrials;

  function updateTable(changes) {
    Object.assign(state, changes);
    drawTable(listedTrials);
    // A notebook's frame has no history entry of its own.
    if (location.protocol !== "about:") {
      history.replaceState({ ...state, metricCount: data.metrics.length }, "");
    }
  }

  function updateViews(changes) {
    Object.assign(state, { page: 0 }, changes);
    const views = { curves: buildCurvesView(), scatter: buildScatterView(), parallel: buildParallelView() };
    listedTrials = filterTrials(views);
    const checkedIds = new Set(state.checkedIds);
    const selected = listedTrials.filter((t) => !checkedIds.size || checkedIds.has(data.ids[t]));
    getElement("selection").textContent = `${selected.length} of ${allTrials.length} trials selected`;
    getElement("query").value = state.query;
    for (const button of getElement("statuses").children) {
      button.ariaPressed = String(!state.hiddenStatuses.includes(button.value));
    }
    updateTable({});
    return Promise.all(Object.entries(views).map(([id, view]) => drawPlot(id, view, selected)));
  }

  function selectBox(id, range) {
    const [x, y] = [range.x, range.y].map((ends) => [...ends].sort((a, b) => a - b));
    if (id !== "parallel") return updateViews({ boxes: { ...state.boxes, [id]: { x, y } } });
    const axis = parallelAxes[Math.min(Math.max(Math.round((x[0] + x[1]) / 2), 0), parallelAxes.length - 1)];
    return updateViews({ axisRanges: { ...state.axisRanges, [axis.key]: y } });
  }

  function addControls() {
    for (const status of data.statusNames.filter((name) => data.statuses.includes(name))) {
      const count = data.statuses.filter((other) => other === status).length;
      const onclick = () => updateViews({ hiddenStatuses: toggleItem(state.hiddenStatuses, status) });
      const button = createElement("button", { value: status, onclick }, `${count} ${status}`);
      button.style.setProperty("--color", STYLES[status].color);
      getElement("statuses").append(button);
    }
    for (const [name, id] of [["curveMetric", "curves"], ["xMetric", "scatter"], ["yMetric", "scatter"]]) {
      const select = getElement(name);
      select.append(...data.metrics.map((metric, index) => new Option(metric.name, index)));
      select.value = state[name];
      select.hidden = (id === "curves" ? data.metrics.length : data.objectiveCount) < 2;
      select.onchange = () => {
        delete state.boxes[id];
        updateViews({ [name]: Number(select.value) });
      };
    }
    getElement("clear").onclick = () => updateViews(createFilters());
    getElement("query").oninput = (event) => updateViews({ query: event.target.value });
    getElement("previous").onclick = () => updateTable({ page: state.page - 1 });
    getElement("next").onclick = () => updateTable({ page: state.page + 1 });
    for (const button of document.querySelectorAll("button[data-copy]")) {
      button.onclick = () => {
        getSelection().selectAllChildren(getElement(button.dataset.copy));
        // Unlike navigator.clipboard, this also works over HTTP and in a notebook's frame.
        if (document.execCommand("copy")) getSelection().removeAllRanges();
        button.textContent = String(getSelection()) ? "Selected" : "Copied";
        setTimeout(() => (button.textContent = "Copy"), 1500);
      };
    }
    getElement("parallel").style.minWidth = `${6.5 * parallelAxes.length}rem`;
  }

  addControls();
  updateViews({ page: state.page }).then(() => {
    for (const id of ["curves", "scatter", "parallel"]) {
      // Plotly finishes its own handling of an event before the plot is redrawn.
      getElement(id).on("plotly_selected", (event) => event?.range && setTimeout(selectBox, 0, id, event.range));
      getElement(id).on("plotly_click", ({ points: [point] }) => {
        const clickedId = data.ids[point.customdata];
        setTimeout(updateViews, 0, { clickedId: clickedId === state.clickedId ? null : clickedId });
      });
    }
    document.body.dataset.ready = "true";
  });
}
