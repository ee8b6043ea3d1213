import { clock, date } from "../format.js";
import { html } from "../libraries.js";
import { Message, Panel } from "../widgets.js";

export function Events({ events }) {
  const line = (event) =>
    html`<li key=${event.number} class=${event.level}>
      <time title=${date(event.time)}>${clock(event.time)}</time>
      <span>${event.level !== "info" && html`<b>${event.level}: </b>`}<${Message} text=${event.text} /></span>
    </li>`;
  return html`<${Panel} title="Recent events" name="events">
    ${events.length
      ? html`<ol class="scrolls" tabindex="0" aria-label="Events, the newest first">${events.map(line).reverse()}</ol>`
      : html`<p class="quiet-text">Nothing has happened yet. Workers that join or leave, and new plans, appear here.</p>`}
  <//>`;
}
