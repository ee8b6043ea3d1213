// The page at /join, which lends this device's GPU to the coordinator.

import { figure, layerRange, milliseconds, size } from "../format.js";
import { html, render, useEffect, useRef, useState } from "../libraries.js";
import { Bar, Notice, Panel, Pill } from "../widgets.js";
import { Lending } from "./lending.js";
import { findGpu, nameOf } from "./replay.js";
import { keepSettings, recallSettings, takeToken } from "./settings.js";
import { deleteWeights } from "./store.js";

const REDRAW_MS = 500;
const SPEED_MS = 3000; // over which it is averaged

function Page() {
  const [gpu, setGpu] = useState(null);
  const [token, setToken] = useState(takeToken);
  const [lending, setLending] = useState(null);
  const [, setDrawn] = useState(0);
  const redraw = () => setDrawn((drawn) => drawn + 1);
  const isLending = Boolean(lending && !lending.isOver);
  useEffect(() => {
    findGpu().then(
      (adapter) => setGpu({ name: nameOf(adapter), isSoftware: adapter.info.isFallbackAdapter }),
      (error) => setGpu({ problem: error.message }),
    );
    addEventListener("hashchange", () => setToken(takeToken()));
  }, []);
  useEffect(() => {
    const timer = isLending && setInterval(redraw, REDRAW_MS);
    return () => clearInterval(timer);
  }, [isLending]);

  const start = (settings) => setLending(new Lending({ ...settings, token }, redraw));
  const problem = gpu?.problem ?? lending?.problem;
  return html`<main class="join">
    <h1 class="top-line"><img src="dashboard/icon.svg" alt="" />Layerline</h1>
    ${problem && html`<${Notice} tone=${isLending ? "warning" : "bad"} text=${problem} />`}
    ${isLending
      ? html`<${Progress} lending=${lending} gpu=${gpu} />`
      : gpu?.name && html`<${Offer} gpu=${gpu} onStart=${start} />`}
    <${About} isLending=${isLending} />
  </main>`;
}

function Offer({ gpu, onStart }) {
  const [settings, setSettings] = useState(recallSettings);
  const change = (name) => (event) => setSettings({ ...settings, [name]: event.target.value });
  function submit(event) {
    event.preventDefault();
    keepSettings(settings);
    onStart({ name: settings.name, memory: settings.mebibytes * 2 ** 20 });
  }
  return html`<${Panel} title="Lend this GPU" name="offer">
    <p>This tab can run some of a language model's layers on <b>${gpu.name}</b>, for as long as it stays open.</p>
    ${gpu.isSoftware && html`<${Notice} tone="warning" text="This GPU is emulated in software, and is very slow." />`}
    <form onSubmit=${submit}>
      <div class="side-by-side">
        <label class="field">
          <span>Name</span>
          <input required maxlength="80" pattern="\\w[\\w.\\-]*" title="Letters, digits, '.', '-' and '_'"
            value=${settings.name} onInput=${change("name")} />
        </label>
        <label class="field">
          <span>Memory limit in MiB</span>
          <input required type="number" min="1" max=${2 ** 20} value=${settings.mebibytes} onInput=${change("mebibytes")} />
        </label>
      </div>
      <button class="primary large">Lend this GPU</button>
    </form>
  <//>`;
}

function stateOf({ status, isStopping, problem }) {
  if (isStopping) return "stopping";
  if (!status.has_joined) return problem ? "offline" : "connecting";
  if (status.is_drained) return status.stages.length ? "draining" : "drained";
  if (!status.stages.length) return status.is_storing ? "loading" : "spare";
  return status.stages.every((stage) => stage.is_loaded) ? "serving" : "loading";
}

function Progress({ lending, gpu }) {
  const { replayer, status } = lending;
  const state = stateOf(lending);
  return html`<${Panel} title="Lending" name="lending" tools=${html`<${Pill} state=${state} />`}>
    ${status.stages.map((stage) => html`<${Stage} key=${`${stage.model} ${stage.layers}`} stage=${stage} />`)}
    ${state === "connecting" && html`<p>Checking that this GPU computes correctly…</p>`}
    ${state === "spare" && html`<p>It has joined, and holds no layers now. It gets some when a model needs them.</p>`}
    ${status.is_storing && html`<p>Fetching the layers that it is about to take over.</p>`}
    ${state === "stopping" && html`<p>Handing its layers over, so that no answer is held up.</p>`}
    <dl>
      <dt>GPU</dt><dd>${gpu.name}</dd>
      <dt>Memory in use</dt><dd>${size(replayer?.heldBytes ?? 0)}</dd>
      <dt>Fetched</dt><dd>${size(replayer?.fetchedBytes ?? 0)}</dd>
      <dt>From storage</dt><dd>${size(replayer?.recalledBytes ?? 0)}</dd>
    </dl>
    ${lending.store.isFull && html`<p class="quiet-text">The browser has no room to keep all the weights for next time.</p>`}
    <button class="large" onClick=${() => lending.stop()}>${lending.isStopping ? "Stop now" : "Stop"}</button>
    <p class="quiet-text">Keep this tab in front: a browser may freeze one that is hidden.</p>
  <//>`;
}

function Stage({ stage }) {
  const samples = useRef([]).current;
  samples.push({ ...stage, time: performance.now() });
  while (samples.length > 2 && samples.at(-1).time - samples[1].time > SPEED_MS) samples.shift();
  const since = (name) => samples.at(-1)[name] - samples[0][name];
  const [doing, done, total] = stage.progress;
  const speed = () =>
    `${figure((1000 * since("rows")) / since("time"))} tokens a second, ` +
    `each ${milliseconds((1000 * since("busy_seconds")) / since("rows"))} on this GPU`;
  return html`<div class="stage series-0">
    <h3>Layers ${layerRange(stage.layers)} of ${stage.model}</h3>
    ${stage.is_loaded
      ? html`<p>${since("rows") > 0 ? speed() : "waiting for a request"}</p>`
      : html`<p>${doing}${total > 0 && `: ${size(done)} of ${size(total)}`}</p>
          <${Bar} shares=${[done / (total || 1)]} role="progressbar" label="Weights loaded" />`}
  </div>`;
}

function About({ isLending }) {
  const [outcome, setOutcome] = useState("");
  const forget = () => deleteWeights().then(() => setOutcome("Deleted"), () => setOutcome("Not deleted"));
  return html`<${Panel} title="Good to know" name="about">
    <p class="quiet-text">
      The tab fetches only its own layers, and the browser keeps them for next time. It sees what passes through them,
      from which prompts and answers can be read.
    </p>
    <details>
      <summary>Did the browser warn about the certificate?</summary>
      <p class="quiet-text">
        Browsers offer WebGPU only over HTTPS. Unless the coordinator was given a certificate, it makes its own, which no
        browser knows. The connection is still encrypted, but the browser cannot tell who is at the other end, so go past
        the warning only on a network that you trust.
      </p>
      <p class="quiet-text">
        To be rid of it, install <code>coordinator-v1/ca.pem</code> from the coordinator's state folder on this device as
        a trusted authority. Do that too if the page opens but never connects.
      </p>
    </details>
    ${isSecureContext &&
    html`<button disabled=${isLending} aria-live="polite" onClick=${forget}>${outcome || "Delete the stored weights"}</button>`}
  <//>`;
}

render(html`<${Page} />`, document.getElementById("app"));
