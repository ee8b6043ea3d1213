// Throughput and latency, with a line for each model that was loaded in the period.

import { clock, figure, milliseconds } from "../format.js";
import { html, uPlot, useMemo, useState } from "../libraries.js";
import { Panel, Select, series } from "../widgets.js";
import { chartStyle, useChart } from "./chart.js";

const SPANS = [60, 300, 900].map((seconds) => [seconds, `Last ${seconds / 60} min`]);
const HEIGHT = 120;

const perSecond = (value) => (value == null ? figure(null) : `${figure(value)} /s`);
const PLOTS = [
  { field: "generated_per_s", title: "Tokens generated", format: perSecond, isRate: true },
  { field: "prompt_per_s", title: "Prompt tokens", format: perSecond, isRate: true },
  { field: "between_tokens_ms", title: "Time between tokens", format: milliseconds },
  { field: "first_token_ms", title: "Time to first token", format: milliseconds },
];

export function Plots({ state }) {
  const [span, setSpan] = useState(SPANS[0][0]);
  const samples = state.samples.filter((sample) => sample.time >= state.time - span - 2);
  const names = [...new Set(samples.flatMap((sample) => Object.keys(sample.models)))].sort();
  const end = samples.at(-1)?.time ?? state.time;
  const tools = html`<${Select} label="Period" hidesLabel value=${span} options=${SPANS}
    onChange=${(seconds) => setSpan(Number(seconds))} />`;
  return html`<${Panel} title="Throughput and latency" name="plots" tools=${tools}>
    ${names.length > 1 &&
    html`<ul class="legend">${names.map((name, index) => html`<li class=${series(index)}>${name}</li>`)}</ul>`}
    <div class="plot-grid">
      ${PLOTS.map((plot) => html`<${Plot} ...${plot} names=${names} samples=${samples} range=${[end - span, end]} />`)}
    </div>
  <//>`;
}

function Plot({ field, title, format, isRate, names, samples, range }) {
  const [pointed, setPointed] = useState(null);
  const data = useMemo(() => {
    const values = (name) => samples.map((sample) => sample.models[name]?.[field] ?? null);
    return [samples.map((sample) => sample.time), ...names.map(values)];
  }, [samples]);
  const holder = useChart((lineCount) => options(lineCount, isRate, setPointed), names.length, data, range);

  const lines = data.slice(1);
  const isPointing = pointed !== null && pointed < samples.length;
  const shown = lines.map((line) => (isPointing ? line[pointed] : line.findLast((value) => value !== null)));
  const isEmpty = !lines.some((line) => line.some(Boolean));
  return html`<figure aria-label=${title}>
    <figcaption>
      <span>${title}${isPointing && html` <time>at ${clock(samples[pointed].time)}</time>`}</span>
      ${shown.map((value, index) => html`<b class=${names.length > 1 && series(index)}>${format(value)}</b>`)}
    </figcaption>
    <div class="plot" ref=${holder} />
    ${isEmpty && html`<p class="no-data">None in this period</p>`}
  </figure>`;
}

function options(lineCount, isRate, onPoint) {
  const { colour, axis } = chartStyle();
  const line = (_, index) => ({
    stroke: colour(series(index)),
    width: 1.5,
    fill: isRate ? `${colour(series(index))}22` : undefined,
    // A latency exists only in seconds that had a token, and a lone value draws no line.
    points: { show: !isRate, size: 4, fill: colour(series(index)) },
  });
  const tick = isRate ? compact : (value) => (value >= 1000 ? `${compact(value / 1000)} s` : `${compact(value)} ms`);
  return {
    width: 300,
    height: HEIGHT,
    padding: [8, 24, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false, y: false }, sync: { key: "plots" }, bind: { dblclick: () => null } },
    scales: { y: { range: (_, least, most) => (most ? uPlot.rangeNum(0, most, 0.1, true) : [0, 10]) } },
    axes: [
      { ...axis, size: 22, space: 75, grid: { show: false }, values: (_, times) => times.map(clock) },
      {
        ...axis,
        size: 52,
        space: 26,
        grid: { stroke: colour("line"), width: 1 },
        values: (_, values) => values.map(tick),
      },
    ],
    series: [{}, ...Array.from({ length: lineCount }, line)],
    hooks: { setCursor: [(chart) => onPoint(chart.cursor.idx ?? null)] },
  };
}

const compact = (value) => value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });
