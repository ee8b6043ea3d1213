// The latest training job, with its loss curve.

import { count, duration, figure, layerRange } from "../format.js";
import { html } from "../libraries.js";
import { Bar, Message, Panel, Pill, series } from "../widgets.js";
import { chartStyle, useChart } from "./chart.js";

const HEIGHT = 160;
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
const CURVES = { losses: "Training loss", eval_losses: "Eval loss" };

export function Training({ job }) {
  const facts = [
    `step ${count(job.step)} of ${count(job.steps)}`,
    job.tokens_per_s > 0 && `${figure(job.tokens_per_s)} tokens/s`,
    job.seconds_left > 0 && `${duration(job.seconds_left)} left`,
  ];
  const stages = job.stages.map((stage) => `${stage.worker}: layers ${layerRange(stage.layers)} ${stage.backend}`);
  const curves = Object.keys(CURVES).filter((field) => job[field].length > 0);
  return html`<${Panel} title=${`An adapter for ${job.model}`} name="training" tools=${html`<${Pill} state=${job.state} />`}>
    <p>${facts.filter(Boolean).join(", ")}</p>
    <${Bar} shares=${[job.step / job.steps]} role="progressbar" label="Steps done" />
    ${job.detail && html`<p><${Message} text=${job.detail} /></p>`}
    <ul class="legend">
      ${curves.map((field, at) => html`<li class=${series(at)}>${CURVES[field]} ${job[field].at(-1).loss.toFixed(3)}</li>`)}
    </ul>
    ${curves.length > 0 && html`<${LossCurve} curves=${curves.map((field) => job[field])} steps=${job.steps} />`}
    <p class="quiet-text">${stages.join(" → ")}</p>
  <//>`;
}

function LossCurve({ curves, steps }) {
  const times = [...new Set(curves.flat().map((point) => point.step))].sort((a, b) => a - b);
  const lines = curves.map((points) => new Map(points.map((point) => [point.step, point.loss])));
  const data = [times, ...lines.map((line) => times.map((step) => line.get(step) ?? null))];
  const holder = useChart(options, curves.length, data, [0, steps]);
  return html`<figure aria-label="Loss by step"><div class="plot" ref=${holder} /></figure>`;
}

function options(lineCount) {
  const { colour, axis } = chartStyle();
  const line = (_, at) => ({ stroke: colour(series(at)), width: 1.5, spanGaps: true, points: { show: at > 0 || undefined } });
  return {
    width: 300,
    height: HEIGHT,
    padding: [8, 24, 0, 0],
    legend: { show: false },
    cursor: { show: false },
    scales: { x: { time: false } },
    axes: [
      { ...axis, size: 22, space: 75, grid: { show: false }, incrs: WHOLE_STEPS },
      { ...axis, size: 52, space: 26, grid: { stroke: colour("line"), width: 1 } },
    ],
    series: [{}, ...Array.from({ length: lineCount }, line)],
  };
}
