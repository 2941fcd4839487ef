// The mask lab: PDP's threshold, mask and gradient on one layer's stored weights.

const LAB_COLOUR = "#0072B2";
const PLAIN_TEMPERATURE = 0.3;
const SIGNED = [[0, "#b35806"], [0.5, "#f7f7f7"], [1, "#542788"]];

function labFormulas(weights, ratio, temperature) {
  const sorted = weights.map(Math.abs).sort((a, b) => a - b);
  const pruned = Math.min(Math.round(ratio * sorted.length), sorted.length - 1);
  const t = pruned ? (sorted[pruned - 1] + sorted[pruned]) / 2 : 0;
  const tau = temperature * t * t;
  const mask = (w) => (t ? 1 / (1 + Math.exp((t * t - w * w) / tau)) : 1);
  const factor = (w) => (t ? mask(w) + ((2 * w * w) / tau) * mask(w) * (1 - mask(w)) : 1);
  return { t, mask, factor, hard: (w) => Number(Math.abs(w) > t), largest: sorted.at(-1) };
}

function showLab() {
  const [run] = pair();
  const { lab, masking } = run.details;
  const excuse = masking.pattern
    ? `${run.name} prunes with the pattern ${masking.pattern}, whose mask needs whole groups of weights. Its record holds only a corner of each layer, so the lab has nothing to show. Choose a run without a pattern on the left.`
    : !lab.length && `The record of ${run.name} holds no weights.`;
  $("#lab .controls").hidden = $("#lab-figures").hidden = Boolean(excuse);
  if (excuse) {
    $("#lab-source").textContent = excuse;
    show($("#lab .charts"), []);
    return;
  }
  const layer = chosenLayer($("#lab-layer"), lab, "lab");
  const ratio = Math.min(Math.max(state.number("ratio") ?? (layer.ratio || 0.5), 0), 1);
  const { t } = labFormulas(layer.weights.flat(), ratio, 1);
  const own = run.method === "PDP" && (masking.temperature ?? (t && masking.tau / t ** 2));
  const temperature = Math.max(state.number("temperature") ?? (own || PLAIN_TEMPERATURE), 1e-12);

  const power = Math.log10(temperature);
  const ends = [-3, 0.5, power, Math.log10(own || 1)];
  Object.assign($("#lab-temperature"), { min: Math.min(...ends), max: Math.max(...ends), value: power });
  $("#lab-ratio").value = ratio;
  $("#lab-ratio").nextSibling.value = `${Number((100 * ratio).toFixed(1))}%`;
  $("#lab-temperature").nextSibling.value = temperature.toPrecision(2);

  const [shown, size] = [layer.weights.flat().length, layer.shape.reduce((a, b) => a * b)];
  $("#lab-source").textContent = [
    `PDP's formulas for single weights, on the stored weights of ${run.name}.`,
    own ? "The sliders start at its own settings." : `It has no PDP temperature, so that slider starts at ${PLAIN_TEMPERATURE}.`,
    masking.score && masking.score !== "magnitude" && `It ranked by the ${masking.score} score, which is not recorded, so the lab ranks by magnitude.`,
    shown < size && `This is a corner of the layer: ${count(shown)} of its ${count(size)} weights.`,
  ].filter(Boolean).join(" ");
  drawLab(layer, ratio, temperature, `${run.name}, ${layer.name}`);
}

function drawLab(layer, ratio, temperature, context) {
  const weights = layer.weights.flat();
  const { t, mask, factor, hard, largest } = labFormulas(weights, ratio, temperature);
  const norm = (of) => Math.hypot(...weights.map(of));
  const gap = norm((w) => w * (mask(w) - hard(w))) / (norm((w) => w * hard(w)) || 1);
  $("#lab-figures").textContent =
    `Threshold t = ${t.toPrecision(4)}. Gradient factor at t: ${factor(t).toPrecision(3)}. ` +
    `Rounding the mask would move the weights by ${(100 * gap).toFixed(1)}% of their norm.`;

  // Denser near the threshold, where a cold mask does everything.
  const end = Math.min(largest, 2.5 * t || largest);
  const near = Array.from({ length: 121 }, (_, index) => t * (1 + (temperature * (index - 60)) / 15));
  const x = [...Array.from({ length: 201 }, (_, index) => (end * index) / 200), ...near]
    .filter((w) => w >= 0 && w <= end)
    .sort((a, b) => a - b);
  const curves = (title, label, soft, rounded) => chartPlot({
    title,
    x_label: "stored magnitude |w|",
    y_label: label,
    phases: [],
    series: [
      { name: "PDP", x, y: x.map(soft), colour: LAB_COLOUR },
      { name: "hard mask", x, y: x.map(rounded), colour: INK, style: "dotted" },
    ],
  });
  const picture = (title, of) => ({
    title,
    traces: [{
      type: "heatmap",
      z: layer.weights.map((row) => row.map(of)),
      zmin: -largest,
      zmax: largest,
      colorscale: SIGNED,
      colorbar: { thickness: 10, outlinewidth: 0 },
      hovertemplate: "%{z:.4g}<extra></extra>",
    }],
    layout: frame({ xaxis: axis("column"), yaxis: axis("row", { autorange: "reversed" }) }),
  });
  show($("#lab .charts"), [
    curves("Mask", "m", mask, hard),
    curves("Gradient factor", "dŵ / dw", factor, hard),
    curves("Masked weight", "ŵ = m·w", (w) => w * mask(w), (w) => w * hard(w)),
    picture("Stored weights", (w) => w),
    picture("Through PDP's mask", (w) => w * mask(w)),
    picture("Through the hard mask", (w) => w * hard(w)),
  ].map((plot) => ({ ...plot, context })));
}
