// Every model on offer, and loading, unloading and removing them.

import { AdminLock } from "../admin.js";
import { post } from "../api.js";
import { count, duration, plural, size } from "../format.js";
import { html, useState } from "../libraries.js";
import { Message, Notice, Panel, Pill } from "../widgets.js";
import { Pull } from "./pull.js";

const ORIGINS = { listed: "listed at start-up", added: "added by an admin", found: "found on disk" };
const FILE_STAYS = "Its file stays, and `layerline serve` still offers it if it finds it. `layerline rm` deletes a download.";
const FEW_MODELS = 8;
const MOST_PENDING = 3; // a browser opens six connections to a server, and the page needs some

export function ModelsPage({ state, isLive, admin }) {
  const [filter, setFilter] = useState("");
  const [pending, setPending] = useState({}); // the action, by model
  const [notice, setNotice] = useState(null);
  const { models } = state.status;
  const mayAct = admin.isAllowed && isLive && !state.is_stopping;

  async function act(action, model) {
    if (Object.hasOwn(pending, model)) return;
    setNotice(null);
    setPending((others) => ({ ...others, [model]: action }));
    try {
      await post(`dashboard/models/${action}`, { model }, admin.key);
      if (action === "remove") setNotice({ tone: "quiet", text: `${model} is removed. ${FILE_STAYS}` });
    } catch (error) {
      setNotice({ tone: "bad", text: `Could not ${action} ${model}: ${error.message}` });
    }
    setPending(({ [model]: done, ...others }) => others);
  }

  // By name, so that no row moves from under the pointer when its state changes.
  const shown = models
    .filter(({ name }) => name.toLowerCase().includes(filter.trim().toLowerCase()))
    .sort((one, other) => one.name.localeCompare(other.name, "en", { numeric: true }));
  const tools = html`
    <span class="quiet-text">${count(models.filter((one) => one.ready).length)} of ${count(models.length)} loaded</span>
    ${(models.length > FEW_MODELS || filter) &&
    html`<input type="search" aria-label="Filter" placeholder="Filter" value=${filter}
      onInput=${(event) => setFilter(event.target.value)} />`}
  `;
  return html`<div class="page">
    ${notice && html`<${Notice} ...${notice}><button onClick=${() => setNotice(null)}>Dismiss</button><//>`}
    <${Panel} title="Add a model" name="pull">
      <${AdminLock} admin=${admin} purpose="add, load, unload and remove models" />
      <${Pull} adminKey=${admin.key} mayAct=${mayAct} />
    <//>
    <${Panel} title="Models" name="model-list" tools=${tools}>
      <ul>
        ${shown.map(
          (model) =>
            html`<${Row} key=${model.name} model=${model} act=${act}
              pending=${Object.hasOwn(pending, model.name) && pending[model.name]}
              mayAct=${mayAct && Object.keys(pending).length < MOST_PENDING} />`,
        )}
      </ul>
      ${shown.length === 0 &&
      html`<p class="quiet-text">${models.length ? "No model has that in its name." : "No model is on offer yet."}</p>`}
    <//>
  </div>`;
}

function Row({ model, act, pending, mayAct }) {
  const facts = [
    model.size > 0 && size(model.size),
    ORIGINS[model.origin],
    ...model.capabilities.filter((name) => name !== "completion"),
    model.adapters.length > 0 && `adapters: ${model.adapters.join(", ")}`,
    model.ready && `context ${count(model.context)}`,
    model.is_default && "default",
    model.pinned && "pinned",
    model.active_requests > 0 && plural(model.active_requests, "request"),
    model.expires_in_seconds != null && `unloads in ${duration(model.expires_in_seconds)}`,
  ];
  const isUnloading = pending === "unload" && model.active_requests > 0;
  const detail = isUnloading ? "its open answers finish first" : model.state !== "unloaded" && model.detail;
  const isLoaded = model.stages.length > 0;
  // One that is pending keeps the focus, which `disabled` would drop.
  const button = (action, text) =>
    html`<button aria-label="${text} ${model.name}" disabled=${!mayAct && !pending} aria-disabled=${Boolean(pending)}
      onClick=${() => act(action, model.name)}>${text}</button>`;
  return html`<li aria-label=${model.name}>
    <div>
      <h3>${model.name}</h3>
      <p class="quiet-text">${facts.filter(Boolean).join(" · ")}</p>
      ${[detail, model.context_note].map((text) => text && html`<p class="reason"><${Message} text=${text} /></p>`)}
    </div>
    <${Pill} state=${isUnloading ? "unloading" : model.state} />
    <div class="actions">
      ${model.origin === "added" && button("remove", "Remove")}
      ${isLoaded ? button("unload", "Unload") : button("load", "Load")}
    </div>
  </li>`;
}
