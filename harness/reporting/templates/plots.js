"use strict";
// Draws the figures with Plotly.

const CONFIG = {
  responsive: true,
  displaylogo: false,
  showTips: false,
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d"]],
};
const hiddenLines = new Set();
let environments = {};

function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

// Plotly reads tags in a name, and templates in a tooltip.
function asText(text) {
  return text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
}

function choiceOf(figure) {
  const chosen = (name) => figure.dataset[name] ?? figure.querySelector(`[name=${name}]`).value;
  const metric = chosen("metric");
  return { metric, axis: chosen("axis"), label: figure.dataset.label ?? metric };
}

function tracesOf(line, curve, arrays, axis) {
  const values = (key) => Array.from(new Float64Array(bytesOf(arrays[curve[key]]).buffer));
  const x = values(axis);
  const shared = { legendgroup: line.id, visible: hiddenLines.has(line.id) ? "legendonly" : true };
  const traces = [{
    ...shared,
    x,
    y: values("mean"),
    name: asText(line.label),
    mode: x.length < 8 ? "lines+markers" : "lines",
    line: { color: line.colour, width: 2, dash: line.dashed ? "dash" : "solid" },
    hovertemplate: `${asText(line.label)}<br><b>%{y:,.4~g}</b> at %{x:,.6~r} ${axis}<extra></extra>`,
  }];
  if (curve.low !== curve.high) {
    traces.unshift({
      ...shared,
      x: [...x, ...[...x].reverse()],
      y: [...values("high"), ...values("low").reverse()],
      mode: "none",
      fill: "toself",
      fillcolor: `${line.colour}26`,
      hoverinfo: "skip",
      showlegend: false,
    });
  }
  return traces;
}

function addLevel(level, data) {
  const xs = data.flatMap((trace) => trace.x);
  const x = [0, xs.reduce((a, b) => Math.max(a, b), 0)];
  const [low, high] = [level.value - level.margin, level.value + level.margin];
  const shared = { legendgroup: level.name, visible: hiddenLines.has(level.name) ? "legendonly" : true };
  data.unshift({
    ...shared,
    x: [...x, x[1], x[0]],
    y: [low, low, high, high],
    mode: "none",
    fill: "toself",
    fillcolor: `${level.colour}1f`,
    hoverinfo: "skip",
    showlegend: false,
  });
  data.push({
    ...shared,
    x,
    y: [level.value, level.value],
    name: asText(level.name),
    mode: "lines",
    line: { color: level.colour, width: 1.2, dash: "dash" },
    hovertemplate: `${asText(level.name)}<br><b>%{y:,.4~g}</b><extra></extra>`,
  });
}

function addMarks(line, axis, layout) {
  for (const mark of line.marks) {
    const x = mark[axis];
    const style = { color: line.colour, width: 1, dash: "dot" };
    layout.shapes.push({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: style });
    if (!layout.showlegend || layout.annotations.some((each) => each.text === mark.text)) continue;
    layout.annotations.push({
      text: mark.text, x, yref: "paper", y: 1, xanchor: "right", yanchor: "top", textangle: -90,
      showarrow: false, font: { size: 10, color: line.colour },
    });
  }
}

function plotOf(figure, hasLegend) {
  const { lines, levels, arrays } = environments[figure.parentNode.dataset.environment];
  const { metric, axis, label } = choiceOf(figure);
  const look = { gridcolor: "#e9ecef", zeroline: false, automargin: true, ticklabelstandoff: 4 };
  const layout = {
    uirevision: `${metric} ${axis}`,
    font: { family: "system-ui, sans-serif", size: 12, color: "#1c2024" },
    margin: { l: 56, r: 12, t: 24, b: 44 },
    xaxis: { ...look, rangemode: "tozero", title: { text: axis === "steps" ? "Environment steps" : "Training time (s)" } },
    yaxis: { ...look, title: { text: asText(label) }, exponentformat: "e", separatethousands: true },
    hovermode: "closest",
    hoverdistance: 60,
    // On a touch screen, a drag must scroll the page until zoom is chosen.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    showlegend: hasLegend,
    legend: { orientation: "h", traceorder: "normal", yref: "container", y: 0, yanchor: "bottom", itemdoubleclick: false },
    shapes: [],
    annotations: [],
  };
  const data = [];
  for (const line of lines.filter((each) => metric in each.curves)) {
    data.push(...tracesOf(line, line.curves[metric], arrays, axis));
    if (!hiddenLines.has(line.id)) addMarks(line, axis, layout);
  }
  for (const level of levels[metric] ?? []) addLevel(level, data);
  // It has no lower bound, and one early value would flatten the rest.
  const ys = data.flatMap((trace) => trace.y);
  if (metric.endsWith("/vf_explained_var") && ys.some((y) => y < -1) && ys.some((y) => y > -1)) {
    layout.yaxis.autorangeoptions = { clipmin: -1, clipmax: 1.05 };
  }
  return { data, layout };
}

async function draw(figure) {
  if (!figure.isConnected) return;
  const plot = figure.querySelector(".plot");
  const isWide = figure.classList.contains("wide");
  const { data, layout } = plotOf(figure, isWide);
  const names = data.filter((trace) => trace.name).map((trace) => trace.name.length);
  const perRow = Math.max(1, Math.floor(plot.clientWidth / (60 + 7 * Math.max(0, ...names))));
  plot.style.height = `${isWide ? 340 + 20 * Math.ceil(names.length / perRow) : 250}px`;
  const isNew = !plot.data;
  await Plotly.react(plot, data, layout, CONFIG);
  if (!isNew) return;
  plot.on("plotly_legendclick", (event) => {
    const id = event.data[event.curveNumber].legendgroup;
    if (!hiddenLines.delete(id)) hiddenLines.add(id);
    drawAll();
    return false;
  });
}

// A figure that is drawn already, and is out of sight, is brought up to date when it comes near.
const outdated = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((each) => each.isIntersecting)) {
    outdated.unobserve(target);
    draw(target);
  }
}, { rootMargin: "300px" });

async function drawAll() {
  outdated.disconnect();
  for (const figure of document.querySelectorAll("figure[data-title]")) {
    if (!figure.isConnected) continue;
    if (figure.querySelector(".plot").data) {
      outdated.observe(figure);
      continue;
    }
    await draw(figure);
    await new Promise((resolve) => setTimeout(resolve)); // The page stays usable meanwhile.
  }
}

// The figure as it is zoomed, with a legend even where the page shows none.
async function svgOf(figure) {
  const { data, layout } = plotOf(figure, true);
  for (const axis of ["xaxis", "yaxis"]) {
    layout[axis].range = figure.querySelector(".plot").layout[axis].range;
  }
  const shown = data.filter((trace) => trace.visible === true);
  return Plotly.toImage({ data: shown, layout }, { format: "svg", width: 640, height: 480 });
}

async function save(figure, format) {
  const address = await svgOf(figure);
  if (format === "svg") {
    const link = document.createElement("a");
    const { label, axis } = choiceOf(figure);
    link.download = `${label} by ${axis}.svg`.toLowerCase().replace(/[^\w.]+/g, "-");
    link.href = address;
    link.click();
    return;
  }
  const image = Object.assign(new Image(), { id: "printed", src: address });
  await image.decode();
  document.getElementById("printed")?.remove();
  document.body.append(image);
  addEventListener("afterprint", () => image.remove(), { once: true });
  print();
}

