// Small parts that several panels share.

import { html } from "./libraries.js";

const SERIES_COLOURS = 6;
const TONES = {
  good: ["ready", "serving", "live"],
  busy: ["loading", "measuring", "connecting"],
  warning: ["waiting", "away", "draining"],
  bad: ["failed", "refused", "offline"],
};

/** The name of a class, and of the CSS variable with its colour. */
export const series = (index) => `series-${index % SERIES_COLOURS}`;

export function Pill({ state }) {
  const tone = Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "quiet";
  return html`<span class="pill ${tone}">${state}</span>`;
}

/** One of the coordinator's messages, which put commands in backticks. */
export function Message({ text }) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? html`<code>${part}</code>` : part));
}

export function Notice({ tone, text, children }) {
  const role = tone === "bad" ? "alert" : undefined;
  return html`<p class="notice ${tone}" role=${role}>${text && html`<${Message} text=${text} />`}${children}</p>`;
}

export function Panel({ title, name, tools, children, ...events }) {
  return html`<section class="panel ${name}" aria-label=${title} ...${events}>
    <header><h2>${title}</h2>${tools}</header>
    ${children}
  </section>`;
}

/** `shares` lie end to end. Without `role`, the bar only pictures a figure that is written beside it. */
export function Bar({ shares, role, label }) {
  const total = Math.min(100, Math.round(100 * shares.reduce((sum, share) => sum + share, 0)));
  const meaning = role ? { role, "aria-label": label, "aria-valuenow": total } : { "aria-hidden": true };
  return html`<div class="bar" ...${meaning}>
    ${shares.map((share) => html`<i style=${{ width: `${Math.min(100, 100 * share)}%` }} />`)}
  </div>`;
}

/** `options` are [value, text] pairs. */
export function Select({ label, hidesLabel, value, options, onChange }) {
  return html`<label class="field">
    <span class=${hidesLabel && "unseen"}>${label}</span>
    <select aria-label=${label} value=${value} onChange=${(event) => onChange(event.target.value)}>
      ${options.map(([choice, text]) => html`<option key=${choice} value=${choice}>${text}</option>`)}
    </select>
  </label>`;
}
