// A model, and the pipeline of stages that serves it.

import { count, figure, layerRange, milliseconds, percent, size } from "../format.js";
import { html } from "../libraries.js";
import { Bar, Message, Notice, Pill, series } from "../widgets.js";
import { WAYS, WorkerHeading, WorkerNotes } from "./workers.js";

const PAGE_TOKENS = 32;
const STAGES_IN_A_ROW = 3; // more may wrap, and then no line can be drawn from the last to the first
const PROGRESS = /: ([\d.]+) ([KMG])iB of ([\d.]+) ([KMG])iB$/;

export function Model({ model, status }) {
  const replicas = [];
  for (const stage of model.stages) (replicas[stage.replica] ??= []).push(stage);
  const isToldByStages = model.state === "loading" && model.stages.some((stage) => stage.progress);
  const tone = { failed: "bad", loading: "busy" }[model.state] ?? "warning";
  const detail = `${model.ready || model.state === "stopping" ? "Warning" : "Not ready"}: ${model.detail}`;
  return html`<section class="panel model" aria-label=${model.name}>
    <header>
      <div class="model-name"><h2>${model.name}</h2><${Pill} state=${model.state} /></div>
      <${Facts} model=${model} />
    </header>
    ${model.detail && !isToldByStages && html`<${Notice} tone=${tone} text=${detail} />`}
    ${model.context_note && html`<p class="quiet-text">Context: <${Message} text=${model.context_note} /></p>`}
    ${replicas.length === 0 && model.layer_count > 0 &&
    html`<div class="layers"><span>${model.layer_count} layers, not placed</span></div>`}
    <div class="replicas">
      ${replicas.map(
        (stages, index) =>
          html`<div class=${stages.length > STAGES_IN_A_ROW ? "long" : "short"} style=${{ "--stages": stages.length }}>
            ${replicas.length > 1 && html`<h3>Replica ${index + 1}</h3>`}
            <${Stages} stages=${stages} status=${status} isReady=${model.ready || model.state === "stopping"} />
          </div>`,
      )}
    </div>
  </section>`;
}

function Facts({ model }) {
  const queue = model.queued_requests ? `, ${count(model.queued_requests)} queued` : "";
  const kind = model.attention === "full" ? model.kv_quant : `${model.kv_quant}, ${model.attention}`;
  const inUse = model.pages_in_use * PAGE_TOKENS;
  const speed = model.capabilities.includes("completion") && model.predicted_tokens_per_s;
  const facts = [
    ["Capabilities", model.capabilities.some((name) => name !== "completion") && model.capabilities.join(", ")],
    ["Requests", `${count(model.active_requests - model.queued_requests)} running${queue}`],
    [`Cache (${kind})`, model.cache_tokens && `${count(inUse)} of ${count(model.cache_tokens)} tokens`],
    ["Context", model.context && (model.attention === "full" ? count(model.context) : "endless")],
    ["Predicted, one stream", speed && `${figure(speed)} tokens/s`],
    ["Draft acceptance rate", model.guessed_tokens && percent(model.accepted_guesses / model.guessed_tokens)],
    ["Recoveries", model.recoveries],
  ];
  return html`<dl class="facts">
    ${facts.filter(([, value]) => value).map(([name, value]) => html`<div><dt>${name}</dt><dd>${value}</dd></div>`)}
  </dl>`;
}

function Stages({ stages, status, isReady }) {
  const [first, last] = [stages[0], stages.at(-1)];
  const back = hop(last, first, status.links);
  return html`
    <div class="layers" aria-hidden="true">
      ${stages.map(
        ({ layers }, index) =>
          html`<span class=${series(index)} style=${{ flexGrow: layers[1] - layers[0] + 1 }}>
            ${layerRange(layers)}
          </span>`,
      )}
    </div>
    <ol class="stages">
      ${stages.map(
        (stage, index) =>
          html`<li class=${series(index)}>
            <${Stage} stage=${stage} isReady=${isReady} version=${status.version}
              worker=${status.workers.find((worker) => worker.name === stage.worker)} />
            ${stage !== last && html`<${Hop} ...${hop(stage, stages[index + 1], status.links)} />`}
          </li>`,
      )}
    </ol>
    ${stages.length > 1 &&
    html`<div class="way-back ${back.isBroken ? "broken" : ""}">
      <span>tokens return to ${first.worker}: <b>${back.delay}</b>${back.way && `, ${back.way}`}</span>
    </div>`}
  `;
}

function hop(source, target, links) {
  if (source.worker === target.worker) return { delay: "in process" };
  const link = links.find((one) => one.source === source.worker && one.target === target.worker);
  if (source.link_problem || link?.problem) return { delay: "blocked", isBroken: true };
  if (!link) return { delay: "not timed" };
  return { delay: milliseconds(1000 * link.seconds), way: link.way in WAYS && link.way };
}

function Hop({ delay, way, isBroken }) {
  const title = "Hidden states go on to the next stage. The link was timed, one way, when its workers joined.";
  return html`<div class="hop ${isBroken ? "broken" : ""}" title=${title}>
    <b>${delay}</b><i />${way && html`<span title=${WAYS[way]}>${way}</span>`}
  </div>`;
}

function Stage({ stage, worker, version, isReady }) {
  const parts = { weights: stage.weight_bytes, cache: stage.cache_bytes, scratch: stage.scratch_bytes };
  const used = stage.weight_bytes + stage.cache_bytes + stage.scratch_bytes;
  const isTroubled = worker && !["serving", "loading"].includes(worker.state);
  const state = isTroubled ? worker.state : stage.progress ? "loading" : isReady ? "serving" : "loaded";
  return html`<article class="worker stage" aria-label=${stage.worker}>
    <${WorkerHeading} name=${stage.worker} state=${state} host=${worker?.host} backend=${stage.backend}
      device=${stage.device} />
    <p class="reading">
      <span>Layers</span>
      <b>${layerRange(stage.layers)} <small>(${count(stage.layers[1] - stage.layers[0] + 1)})</small></b>
    </p>
    ${stage.progress
      ? html`<${Loading} text=${stage.progress} />`
      : html`<p class="reading"><span>Busy</span><b>${percent(stage.busy_share)}</b></p>
          <${Bar} role="meter" label="Busy" shares=${[stage.busy_share]} />`}
    <p class="reading"><span>Memory</span><b>${size(used)} <small>of ${size(stage.memory)}</small></b></p>
    <${Bar} role="meter" label="Memory" shares=${Object.values(parts).map((bytes) => bytes / stage.memory)} />
    <ul class="legend">
      ${Object.entries(parts).map(([name, bytes]) => html`<li>${name} ${size(bytes)}</li>`)}
    </ul>
    ${isTroubled && worker.detail && html`<p class="reason"><${Message} text=${worker.detail} /></p>`}
    ${stage.link_problem && html`<${Notice} tone="bad" text=${stage.link_problem} />`}
    ${worker && html`<${WorkerNotes} worker=${worker} version=${version} />`}
  </article>`;
}

/** A worker words its progress as "fetching weights: 12 MiB of 1.4 GiB", or with no amounts. */
function Loading({ text }) {
  const [amounts, done, doneUnit, total, totalUnit] = PROGRESS.exec(text) ?? [];
  const bytes = (number, unit) => number * 1024 ** ("KMG".indexOf(unit) + 1);
  const share = amounts ? bytes(done, doneUnit) / bytes(total, totalUnit) || 0 : 0;
  const [activity, amount] = amounts ? text.split(": ") : [text];
  return html`<p class="reading loading"><span>${activity}</span><b>${amount}</b></p>
    <${Bar} role="progressbar" label=${activity} shares=${[share]} />`;
}
