// Builds the sections from the page's data, and answers the controls.

const data = JSON.parse($("#data").textContent);
const REPEAT_DASHES = ["solid", "longdash", "dashdot", "longdashdot"];
const REPEAT_HATCHES = ["", "/", ".", "x"];
const MOST_TICKED = 8;
const REPLAY_MILLISECONDS = 600;

const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
const options = (select, names) => select.replaceChildren(...names.map((name, index) => new Option(name, index)));

function showComparisons() {
  $("#comparison").hidden = !data.comparisons.length;
  for (const { title, charts, headers, rows } of data.comparisons) {
    const plots = element("div", { className: "charts" });
    const table = element("table", {}, row("th", headers), ...rows.map((cells) => row("td", cells)));
    $("#comparison").append(element("p", {}, title), plots, element("div", { className: "scroll" }, table));
    show(plots, charts.map(chartPlot));
  }
}

function showRuns() {
  const first = JSON.stringify(data.runs[0].group);
  const rows = data.runs.map((run, index) => {
    const checked = index < MOST_TICKED && JSON.stringify(run.group) === first;
    run.tick = element("input", { type: "checkbox", checked, onchange: overlayRuns });
    const swatch = element("span", { className: "swatch", style: `background: ${run.colour}` });
    return row("td", [
      element("label", {}, run.tick, swatch, run.name),
      run.finished ? "finished" : "unfinished",
      ...[run.steps, run.regrown, run.dropped].map(count),
      `${(100 * run.sparsity).toFixed(2)}%`,
      run.warnings.length ? `⚠ ${run.warnings.length}` : "",
    ]);
  });
  $("#run-table").append(row("th", ["run", "state", "steps", "regrown", "dropped", "sparsity", "warnings"]), ...rows);
  overlayRuns();
}

// The same chart of several runs as one. The legend names the runs, and the caption the line styles.
function overlay(charts) {
  if (charts.length === 1) return charts[0].chart;
  // Runs of one seed and sparsity are told apart by their method alone.
  const brief = new Set(charts.map(({ run }) => String(run.group))).size === 1
    && new Set(charts.map(({ run }) => run.label)).size === charts.length;
  const nameOf = (run) => (brief ? run.label : run.name);
  const repeats = new Map();
  const styles = new Set();
  const series = charts.flatMap(({ run, chart }) => {
    const repeat = repeats.get(run.colour) ?? 0;
    repeats.set(run.colour, repeat + 1);
    return chart.series.map((own, index) => {
      if (index) styles.add(`${own.style[0].toUpperCase()}${own.style.slice(1)}: ${own.name}.`);
      const name = index ? `${nameOf(run)}: ${own.name}` : nameOf(run);
      const look = { colour: run.colour, dash: REPEAT_DASHES[repeat % 4], hatch: REPEAT_HATCHES[repeat % 4] };
      return { ...own, ...look, name, group: run.name, legend: !index };
    });
  });
  const { run, chart } = charts[0];
  const sharedPhases = charts.every((other) => String(other.chart.phases) === String(chart.phases));
  const notes = [...new Set(charts.map((other) => other.chart.note)), ...styles];
  if (!sharedPhases && chart.phases.length) notes.push(`The phases are those of ${nameOf(run)}.`);
  return { ...chart, series, log_y: charts.some((other) => other.chart.log_y), note: notes.join(" ").trim() };
}

function overlayRuns() {
  const ticked = data.runs.filter((run) => run.tick.checked);
  $("#warnings").replaceChildren(
    ...ticked.flatMap((run) => run.warnings.map((text) => element("li", {}, element("b", {}, `${run.name}. `), text))),
  );
  for (const view of ["progress", "flips", "settling"]) {
    const alike = new Map();
    for (const run of ticked) {
      for (const chart of run[view]) {
        const key = JSON.stringify([chart.title.split(" ")[0], chart.y_label]);
        alike.set(key, [...(alike.get(key) ?? []), { run, chart }]);
      }
    }
    show($(`#${view} .charts`), [...alike.values()].map((charts) => chartPlot(overlay(charts))));
  }
}

const detailed = data.runs.filter((run) => run.details);
const pair = () => [...new Set([$("#left"), $("#right")].map((select) => detailed[select.value]))];
const titled = (run, plot) => ({ ...plot, title: plot.title ? `${run.name}, ${plot.title}` : run.name });

function showPair() {
  const runs = pair();
  const rates = runs.flatMap((run) => run.details.heat_map[0].z.flat());
  show($("#heat_map .charts"), runs.map((run) => titled(run, heatPlot(run.details.heat_map[0], rates))));
  show($("#layers .charts"), runs.map((run) => ({ ...chartPlot(run.details.layers[0]), title: run.name })));

  const { grid, magnitudes, lab } = runs[0].details;
  const longest = Math.max(...runs.map((run) => run.details.grid.frames.length));
  const busiest = grid.frames.findLastIndex((cells) => cells.some(Boolean));
  Object.assign($("#frame"), { max: longest - 1, value: Math.ceil((Math.max(busiest, 0) * 2) / 3) });
  showGrids();
  $("#magnitudes").hidden = $("#lab").hidden = !lab.length;
  if (!lab.length) return;
  const largest = lab.reduce((best, own, index) => (own.weights.flat().length > lab[best].weights.flat().length ? index : best), 0);
  options($("#specimen"), magnitudes.map((chart) => chart.title));
  options($("#lab-layer"), lab.map((layer) => layer.name));
  $("#specimen").value = $("#lab-layer").value = largest;
  showMagnitudes();
  chooseLabLayer();
}

function showGrids() {
  const runs = pair();
  const share = ($("#frame").valueAsNumber + 1) / (Number($("#frame").max) + 1);
  const peaks = runs.flatMap((run) => run.details.grid.frames.map((cells) => cells.reduce((a, b) => Math.max(a, b))));
  show($("#grid .charts"), runs.map((run) => {
    const { grid } = run.details;
    return titled(run, gridPlot(grid, Math.ceil(share * grid.frames.length - 1e-9) - 1, [1, ...peaks]));
  }));
}

let replay = null;
function toggleReplay() {
  const slider = $("#frame");
  const atEnd = () => slider.value === slider.max;
  const advance = () => {
    slider.value = atEnd() ? 0 : slider.valueAsNumber + 1;
    showGrids();
    if (atEnd()) toggleReplay();
  };
  clearInterval(replay);
  replay = replay ? null : setInterval(advance, REPLAY_MILLISECONDS);
  $("#play").textContent = replay ? "Pause" : "Play";
  if (replay) {
    slider.value = slider.max;
    advance();
  }
}

function showMagnitudes() {
  const runs = pair().filter((run) => run.details.magnitudes[$("#specimen").value]);
  show($("#magnitudes .charts"), runs.map((run) => titled(run, chartPlot(run.details.magnitudes[$("#specimen").value]))));
}

const labLayer = () => pair()[0].details.lab[$("#lab-layer").value];
function chooseLabLayer() {
  $("#lab-ratio").value = labLayer().ratio || 0.5;
  drawLab(labLayer());
}

function startDetails() {
  for (const [select, method, fallback] of [[$("#left"), "PDP", 0], [$("#right"), "STR", 1]]) {
    options(select, detailed.map((run) => run.name));
    const found = detailed.findIndex((run) => run.method === method);
    select.value = found < 0 ? Math.min(fallback, detailed.length - 1) : found;
    select.onchange = showPair;
  }
  if ($("#left").value === $("#right").value && detailed.length > 1) $("#right").value = Number($("#left").value === "0");
  $("#pair").hidden = data.runs.length === 1;
  if (detailed.length < data.runs.length) {
    $("#thinned").textContent = `To keep this file small, ${detailed.length} of ${data.runs.length} runs have these views. Name fewer runs to pdp report for the others.`;
  }
  $("#play").onclick = toggleReplay;
  $("#frame").oninput = showGrids;
  $("#specimen").onchange = showMagnitudes;
  $("#lab-layer").onchange = chooseLabLayer;
  $("#lab-ratio").oninput = $("#lab-temperature").oninput = () => drawLab(labLayer());
  showPair();
}

const problems = [...data.unreadable];
if (data.left_out) problems.push(`${data.left_out} more runs are left out, to keep this file small. Name fewer to pdp report.`);
$("#problems").append(...problems.map((text) => element("li", {}, text)));
showComparisons();
if (data.runs.length) {
  showRuns();
  startDetails();
} else {
  document.querySelectorAll(".needs-runs").forEach((node) => { node.hidden = true; });
}
for (const section of document.querySelectorAll("section")) {
  if (section.offsetParent) $("nav").append(element("a", { href: `#${section.id}` }, section.querySelector("h2").textContent));
}
