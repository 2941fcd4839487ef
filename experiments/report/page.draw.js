// Draws the charts of pdp_lightning/_flips/charts.py with Plotly.

const INK = "#333333";
const DASHES = { dashed: "dash", dotted: "dot" };
// Dark for none, then inferno, which keeps its order in grey and for colour-blind readers.
const UNLIT = 0.05;
const LIT = ["#7d1e6d", "#bc3754", "#ed6925", "#fbb61a", "#fcffa4"];
const HEAT = [
  [0, "#15151f"],
  [0.9 * UNLIT, "#15151f"],
  ...LIT.map((colour, index) => [Math.max(0.9 * UNLIT, index / (LIT.length - 1)), colour]),
];

const $ = (selector) => document.querySelector(selector);
const count = (value) => value.toLocaleString("en-US");

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Plotly reads tags in its labels, and %{...} in its templates.
const plain = (text) => String(text).replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);

// A chart is drawn when it comes into view, so that the page opens at once.
const pending = new Map();
const observer = new IntersectionObserver(
  (entries) => entries.forEach(({ target, isIntersecting }) => {
    target.inView = isIntersecting;
    if (isIntersecting) flush(target);
  }),
  { rootMargin: "300px" },
);
addEventListener("beforeprint", () => [...pending.keys()].forEach(flush));

function flush(node) {
  const plot = pending.get(node);
  if (!pending.delete(node)) return;
  const config = {
    responsive: true,
    displaylogo: false,
    modeBarButtons: [["toImage", "resetScale2d"]],
    toImageButtonOptions: { format: "svg" },
  };
  Plotly.react(node, plot.traces, plot.layout, config);
}

// Each plot is { title, note, traces, layout }.
function show(container, plots) {
  while (container.children.length > plots.length) {
    const node = container.lastChild.querySelector(".plot");
    observer.unobserve(node);
    pending.delete(node);
    Plotly.purge(node);
    container.lastChild.remove();
  }
  plots.forEach((plot, index) => {
    if (!container.children[index]) {
      const node = element("div", { className: "plot" });
      container.append(element("figure", {}, element("h3"), node, element("figcaption")));
      observer.observe(node);
    }
    const [title, node, caption] = container.children[index].children;
    title.textContent = plot.title;
    caption.textContent = plot.note ?? "";
    pending.set(node, plot);
    if (node.inView) flush(node);
  });
}

function axis(label, options = {}) {
  return {
    title: { text: plain(label), standoff: 6 },
    automargin: true,
    zeroline: false,
    showline: true,
    ticks: "outside",
    ticklen: 3,
    linecolor: "#999",
    gridcolor: "#e8e8e8",
    exponentformat: options.type === "log" ? "power" : "SI",
    minorloglabels: "complete",
    ...options,
  };
}

function frame(options) {
  return {
    font: { family: "system-ui, sans-serif", size: 12, color: INK },
    margin: { l: 10, r: 10, t: 22, b: 10 },
    legend: { orientation: "h", x: 0, y: 0, yref: "container", yanchor: "bottom" },
    ...options,
  };
}

function trace(series) {
  const named = typeof series.x[0] === "string";
  const common = {
    name: plain(series.name),
    x: named ? series.x.map(plain) : series.x,
    y: series.y,
    yaxis: series.right ? "y2" : "y",
    showlegend: series.legend ?? true,
    legendgroup: series.group,
    marker: { color: series.colour, size: series.x.length === 1 ? 9 : 6, pattern: { shape: series.hatch ?? "" } },
    error_y: { array: series.error, visible: Boolean(series.error?.some(Boolean)), thickness: 1, width: 3 },
  };
  if (series.style === "bars") return { ...common, type: "bar", error_y: { ...common.error_y, color: INK } };
  const area = series.style === "area";
  return {
    ...common,
    mode: series.style === "marks" || series.x.length === 1 ? "lines+markers" : "lines",
    line: { color: series.colour, width: area ? 0 : 1.8, dash: DASHES[series.style] ?? series.dash },
    ...(area && { fill: "tozeroy", fillcolor: `${series.colour}bb` }),
  };
}

function chartPlot(chart) {
  const named = typeof chart.series[0].x[0] === "string";
  const ownBars = named && chart.series.every((series) => series.x.length === 1);
  const positive = chart.series.flatMap((series) => series.y).filter((y) => y > 0);
  const decades = Math.log10(Math.max(...positive) / Math.min(...positive));
  const logY = chart.log_y && positive.length > 0;
  const layout = frame({
    xaxis: axis(chart.x_label, { type: named ? "category" : chart.log_x ? "log" : "linear", showgrid: false }),
    yaxis: axis(chart.y_label, logY ? { type: "log", ...(decades > 1.5 && decades < 7 && { dtick: 1 }) } : { type: "linear" }),
    barmode: ownBars ? "overlay" : "group",
    showlegend: !ownBars && chart.series.length > 1,
    shapes: chart.phases.filter((_, index) => index % 2).map(([, x0, x1]) => (
      { type: "rect", x0, x1, y0: 0, y1: 1, yref: "paper", layer: "below", fillcolor: "#0000000d", line: { width: 0 } }
    )),
    annotations: chart.phases.map(([text, start, end]) => (
      { text, x: (start + end) / 2, y: 1, yref: "paper", yanchor: "bottom", showarrow: false, font: { size: 11, color: "#666" } }
    )),
  });
  if (chart.log_x) layout.xaxis.dtick = 1;
  if (chart.right_label) {
    layout.yaxis.rangemode = "tozero";
    layout.yaxis2 = axis(chart.right_label, { overlaying: "y", side: "right", range: [0, 1.03], showgrid: false, tickmode: "auto" });
  }
  const traces = chart.series.map(trace);
  for (const bar of traces.filter((own) => ownBars && own.type === "bar" && !own.error_y.visible)) {
    Object.assign(bar, { texttemplate: "%{y:,.6~g}", textposition: "outside", cliponaxis: false });
  }
  return { title: chart.title, note: chart.note, traces, layout };
}

// On a logarithmic colour scale that spans `values`.
function heatTrace(z, values, label) {
  const positive = values.filter((value) => value > 0);
  const low = Math.log10(positive.reduce((a, b) => Math.min(a, b), positive[0] ?? 1));
  const high = Math.max(low + 1, Math.log10(positive.reduce((a, b) => Math.max(a, b), 0)));
  const zmin = high - (high - low) / (1 - UNLIT);
  const powers = [];
  for (let power = Math.ceil(low); power <= high; power++) powers.push(power);
  return {
    type: "heatmap",
    z: z.map((row) => row.map((value) => (value === null ? null : value > 0 ? Math.log10(value) : zmin))),
    customdata: z,
    zmin,
    zmax: high,
    colorscale: HEAT,
    hoverongaps: false,
    hovertemplate: `%{customdata:,.6~g} ${label}<extra></extra>`,
    colorbar: {
      title: { text: label, side: "right" },
      thickness: 10,
      outlinewidth: 0,
      tickvals: [zmin, ...powers],
      ticktext: ["0", ...powers.map((power) => (power < 0 ? `10<sup>−${-power}</sup>` : count(10 ** power)))],
    },
  };
}

function heatPlot(map, values) {
  const every = Math.ceil(map.rows.length / 14);
  const tickvals = map.rows.map((_, row) => row).filter((row) => row % every === 0);
  const ticktext = tickvals.map((row) => plain(map.rows[row]));
  return {
    note: map.note,
    traces: [{ ...heatTrace(map.z, values, map.z_label), x: map.x }],
    layout: frame({ xaxis: axis(map.x_label), yaxis: axis("layer", { autorange: "reversed", tickvals, ticktext }) }),
  };
}

function gridPlot(grid, number, values) {
  const counts = grid.frames[number];
  const z = grid.layout.map((row) => row.map((cell) => (cell < 0 ? null : counts[cell])));
  return {
    title: `${grid.captions[number]}: ${count(counts.reduce((a, b) => a + b, 0))} flips`,
    note: grid.note,
    traces: [heatTrace(z, values, "flips in the cell")],
    layout: frame({
      margin: { l: 0, r: 0, t: 4, b: 4 },
      xaxis: { visible: false, constrain: "domain", constraintoward: "left" },
      yaxis: { visible: false, autorange: "reversed", scaleanchor: "x", constrain: "domain" },
      annotations: grid.labels.map(([text, x, y]) => (
        { text: plain(text), x: x - 0.5, y: y - 0.5, xanchor: "left", yanchor: "bottom", borderpad: 0, showarrow: false, font: { size: 11, color: "#666" } }
      )),
    }),
  };
}
