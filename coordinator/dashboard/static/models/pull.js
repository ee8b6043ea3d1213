// Has the coordinator download a model from the Hugging Face Hub, and offer it.

import { streamPull } from "../api.js";
import { size } from "../format.js";
import { html, useEffect, useRef, useState } from "../libraries.js";
import { Bar, Notice } from "../widgets.js";

export function Pull({ adminKey, mayAct }) {
  const [input, pulling] = [useRef(), useRef()];
  const [progress, setProgress] = useState(null);
  const [outcome, setOutcome] = useState(null);
  const stop = () => pulling.current?.abort();
  useEffect(() => stop, []);

  async function pull(event) {
    event.preventDefault();
    const source = input.current.value.trim();
    if (progress || !source || !mayAct) return;
    const { signal } = (pulling.current = new AbortController());
    setOutcome(null);
    setProgress({ status: "looking for the model" });
    input.current.focus();
    try {
      const name = await streamPull(source, adminKey, signal, setProgress);
      setOutcome({ tone: "good", text: `${name} is on offer. A request loads it.` });
      if (input.current) input.current.value = "";
    } catch (error) {
      if (signal.aborted) setOutcome({ tone: "quiet", text: "Stopped. Pull it again to go on from there." });
      else setOutcome({ tone: "bad", text: `Could not add ${source}: ${error.message}` });
    }
    setProgress(null);
  }

  return html`<form class="key-form" onSubmit=${pull}>
      <label class="field">
        <span>Model on Hugging Face</span>
        <input ref=${input} required readonly=${Boolean(progress)} placeholder="owner/repo:Q4_K_M" autocapitalize="off"
          spellcheck=${false} />
      </label>
      ${progress
        ? html`<button key="stop" type="button" onClick=${() => (stop(), input.current.focus())}>Stop</button>`
        : html`<button key="pull" class="primary" disabled=${!mayAct}>Pull</button>`}
    </form>
    ${progress && html`<${Progress} ...${progress} />`}
    <div role="status">${outcome && html`<${Notice} ...${outcome} />`}</div>`;
}

function Progress({ status, completed, total }) {
  return html`<div class="series-0">
    <p class="reading"><span>${status}</span><b>${total > 0 && `${size(completed)} of ${size(total)}`}</b></p>
    <${Bar} role="progressbar" label="Download" shares=${[total ? completed / total : 0]} />
  </div>`;
}
