// Workers that hold no layers, and the links between all of them.

import { milliseconds, plural, size } from "../format.js";
import { html } from "../libraries.js";
import { Message, Notice, Panel, Pill } from "../widgets.js";

export const WAYS = {
  reversed: "The sender cannot dial the receiver, so the receiver dials the sender.",
  relayed: "Neither can dial the other, so the link goes through the coordinator.",
};

export function WorkerHeading({ name, state, host, backend, device }) {
  return html`
    <header><h3>${name}</h3><${Pill} state=${state} /></header>
    ${backend &&
    html`<p class="hardware"><span class="tag">${backend}</span>${[host, device].filter(Boolean).join(" · ")}</p>`}
  `;
}

/** `version` is the coordinator's. */
export function WorkerNotes({ worker, version }) {
  const devices = worker.devices.map((device) => `${device.backend}: ${device.name}, ${size(device.memory)}`);
  const notes = [
    ["Host", [worker.host].filter(Boolean)],
    ["Address", [worker.address].filter(Boolean)],
    ["Version", [worker.version].filter(Boolean)],
    ["Devices", devices],
    ["Not used", worker.passed_over],
    ["Tensor overrides", worker.overrides.map(({ pattern, device }) => `${pattern} on the ${device.toUpperCase()}`)],
  ].filter(([, lines]) => lines.length);
  if (notes.length === 0) return null;
  const skew = `It has version ${worker.version}, and the coordinator ${version}: upgrade all machines alike`;
  return html`${worker.labels.length > 0 &&
  html`<ul class="labels" aria-label="Labels">${worker.labels.map((label) => html`<li class="tag">${label}</li>`)}</ul>`}
  ${worker.version && worker.version !== version && html`<${Notice} tone="warning" text=${skew} />`}
  <details class="notes">
    <summary>Details</summary>
    <dl>
      ${notes.map(
        ([name, lines]) => html`<dt>${name}</dt>
          ${lines.map((line) => html`<dd><${Message} text=${line} /></dd>`)}`,
      )}
    </dl>
  </details>`;
}

export function IdleWorkers({ status }) {
  const holders = new Set(status.models.flatMap((model) => model.stages.map((stage) => stage.worker)));
  const idle = status.workers.filter((worker) => !holders.has(worker.name));
  if (idle.length === 0) return null;
  return html`<${Panel} title="Workers with no layers" name="idle">
    <div class="cards">
      ${idle.map(
        (worker) =>
          html`<article key=${worker.name} class="worker" aria-label=${worker.name}>
            <${WorkerHeading} ...${worker} />
            <p class="reason"><${Message} text=${worker.detail || "its speed and its links are being measured"} /></p>
            <${WorkerNotes} worker=${worker} version=${status.version} />
          </article>`,
      )}
    </div>
  <//>`;
}

export function Links({ links }) {
  if (links.length === 0) return null;
  const blocked = links.filter((link) => link.problem);
  const relayed = links.filter((link) => link.way === "relayed" && !link.problem);
  const row = (link) =>
    html`<tr>
      <td class="whole">${link.source}</td>
      <td class="whole">${link.target}</td>
      ${link.problem
        ? html`<td colspan="3" class="problem"><${Message} text=${link.problem} /></td>`
        : html`<td title=${WAYS[link.way]}>${link.way}</td>
            <td class="number">${milliseconds(1000 * link.seconds)}</td>
            <td class="number">${size(link.speed)}/s</td>`}
    </tr>`;
  return html`<details class="panel links">
    <summary>
      <h2>Links between workers</h2>
      <span class="quiet-text">${plural(links.length, "link")}</span>
      ${relayed.length > 0 && html`<span class="pill warning">${relayed.length} relayed</span>`}
      ${blocked.length > 0 && html`<span class="pill bad">${blocked.length} blocked</span>`}
    </summary>
    <div class="scrolls" tabindex="0">
      <table>
        <thead>
          <tr>
            <th>From</th><th>To</th><th>Way</th><th class="number">Delay</th><th class="number">Estimated speed</th>
          </tr>
        </thead>
        <tbody>${[...blocked, ...links.filter((link) => !link.problem)].map(row)}</tbody>
      </table>
    </div>
  </details>`;
}
