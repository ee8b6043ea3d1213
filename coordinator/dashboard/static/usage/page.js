// Running requests, and what each key has used. Without the right to see all, only the tab's own key is shown.

import { AdminLock } from "../admin.js";
import { getJson, post } from "../api.js";
import { count, date, duration } from "../format.js";
import { html, useEffect, useRef, useState } from "../libraries.js";
import { Notice, Panel, Pill } from "../widgets.js";

export function UsagePage({ state, isLive, admin }) {
  const [usage, setUsage] = useState(null);
  const [problem, setProblem] = useState("");
  const latest = useRef(0);

  async function load() {
    const number = ++latest.current;
    try {
      const news = await getJson("dashboard/usage", admin.key);
      if (number >= latest.current - 1) setUsage(news);
    } catch (error) {
      if (error.status === 401 && admin.key) admin.lock(); // it has been replaced. The frame reports outages
    }
  }

  async function cancel(id) {
    setProblem("");
    await post("dashboard/cancel", { id }, admin.key).catch((error) => setProblem(`Not cancelled: ${error.message}`));
    await load();
  }

  useEffect(() => void load(), [state.time, admin.key]);
  if (!usage) return null;
  return html`<div class="page">
    <${Panel} title="Running requests" name="requests">
      <${AdminLock} admin=${admin} purpose=${usage.sees_all ? "cancel requests" : "see other keys, and cancel requests"} />
      ${problem && html`<${Notice} tone="bad" text=${problem} />`}
      ${usage.requests.length
        ? html`<${Requests} requests=${usage.requests} onCancel=${admin.isAllowed && isLive && cancel} />`
        : html`<p class="quiet-text">None is running.</p>`}
    <//>
    <${Panel} title="Keys" name="keys"><${Keys} keys=${usage.keys} /><//>
  </div>`;
}

const numbers = (...values) => values.map((value) => html`<td class="number">${value}</td>`);
const numberHeadings = (...titles) => titles.map((title) => html`<th class="number">${title}</th>`);

function Requests({ requests, onCancel }) {
  const row = (one) =>
    html`<tr key=${one.id}>
      ${onCancel && html`<td><button aria-label="Cancel ${one.id}" onClick=${() => onCancel(one.id)}>Cancel</button></td>`}
      <td class="whole">${one.key}</td>
      <td class="whole">${one.model}</td>
      <td><${Pill} state=${one.state} /></td>
      ${numbers(duration(one.seconds), count(one.prompt_tokens), count(one.generated_tokens))}
      <td class="whole"><code>${one.id}</code></td>
    </tr>`;
  return html`<div class="scrolls" tabindex="0">
    <table>
      <thead>
        <tr>
          ${onCancel && html`<th aria-label="Action" />`}<th>Key</th><th>Model</th><th>State</th>
          ${numberHeadings("Time", "Prompt tokens", "Generated")}<th>ID</th>
        </tr>
      </thead>
      <tbody>${requests.map(row)}</tbody>
    </table>
  </div>`;
}

function Keys({ keys }) {
  const row = (key) =>
    html`<tr key=${key.name}>
      <td class="whole">${key.name}</td>
      ${numbers(count(key.requests), count(key.prompt_tokens), count(key.generated_tokens))}
      ${numbers(`${count(key.active_requests)}${key.max_requests ? ` of ${count(key.max_requests)}` : ""}`)}
      <td class="whole">${key.last_used ? date(key.last_used) : "never"}</td>
      <td class="whole">${key.models.join(", ") || "all"}</td>
    </tr>`;
  return html`<div class="scrolls" tabindex="0">
    <table>
      <thead>
        <tr>
          <th>Key</th>${numberHeadings("Requests", "Prompt tokens", "Generated", "Running")}
          <th>Last used</th><th>Models</th>
        </tr>
      </thead>
      <tbody>${keys.map(row)}</tbody>
    </table>
  </div>`;
}
