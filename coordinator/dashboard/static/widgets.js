// Small parts that several panels share.

import { html, useEffect, useState } from "./libraries.js";

const SERIES_COLOURS = 6;
const TONES = {
  good: ["ready", "serving", "live", "running", "done"],
  busy: ["loading", "measuring", "connecting", "training"],
  warning: ["waiting", "away", "draining", "stopping", "unloading", "queued"],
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

/** `subject` tells a screen reader what is copied. */
export function CopyButton({ text, subject }) {
  const [outcome, setOutcome] = useState("");
  useEffect(() => {
    const timer = setTimeout(() => setOutcome(""), 2000);
    return () => clearTimeout(timer);
  }, [outcome]);
  const copy = async () => setOutcome((await toClipboard(text)) ? "Copied" : "Not copied");
  return html`<button type="button" class="copy" aria-live="polite" onClick=${copy}>
    ${outcome || "Copy"}<span class="unseen"> ${subject}</span>
  </button>`;
}

async function toClipboard(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Browsers keep that interface from pages on plain HTTP. This way needs no selection, so the focus stays.
    function supply(event) {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    }
    addEventListener("copy", supply);
    const isCopied = document.execCommand("copy");
    removeEventListener("copy", supply);
    return isCopied;
  }
}

export function Command({ text }) {
  const words = text.split(" ").map((word, index) => html`${index > 0 && " "}<span>${word}</span>`); // so flags stay whole
  return html`<div class="command"><code>${words}</code><${CopyButton} text=${text} subject="command" /></div>`;
}
