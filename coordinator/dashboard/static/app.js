// The frame: navigation, the connection, and the key.

import { useAdmin } from "./admin.js";
import { getJson, hasKey, setKey } from "./api.js";
import { BenchmarksPage } from "./benchmarks/page.js";
import { ClusterPage } from "./cluster/page.js";
import { useFeed } from "./feed.js";
import { clock } from "./format.js";
import { KeyForm } from "./key-form.js";
import { html, render, useEffect, useState } from "./libraries.js";
import { ModelsPage } from "./models/page.js";
import { UsagePage } from "./usage/page.js";
import { Notice, Panel, Pill } from "./widgets.js";

const PAGES = { cluster: "Cluster", models: "Models", usage: "Usage", benchmarks: "Benchmarks" };

function App() {
  const [attempt, setAttempt] = useState(0);
  const { connection, problem, state } = useFeed(attempt);
  const page = usePage();
  const admin = useAdmin(state);
  const shared = { state, admin, isLive: connection === "live" || connection === "stopping" };
  useEffect(() => {
    document.title = `${connection === "offline" ? "Offline" : PAGES[page]} · Layerline`;
  }, [connection, page]);

  function changeKey(key) {
    setKey(key);
    admin.lock();
    setAttempt(attempt + 1);
  }

  // Two pages stay mounted, so that an answer or a download goes on behind another one.
  return html`
    <header class="top">
      <h1><img src="dashboard/icon.svg" alt="" />Layerline</h1>
      <nav>
        ${Object.entries(PAGES).map(
          ([name, title]) => html`<a href="#${name}" aria-current=${name === page ? "page" : undefined}>${title}</a>`,
        )}
      </nav>
      ${state && hasKey() && html`<button onClick=${() => changeKey("")}>Forget key</button>`}
      <span role="status" aria-label="Connection"><${Pill} state=${connection} /></span>
    </header>
    <main>
      ${connection === "locked" && html`<${SignIn} problem=${hasKey() && problem} onKey=${changeKey} />`}
      ${connection === "offline" && html`<${Outage} problem=${problem} state=${state} />`}
      ${connection === "stopping" &&
      html`<${Notice} tone="warning" text="The coordinator is stopping. It finishes open answers, and takes no more." />`}
      ${connection === "live" && state.hasRestarted && html`<${Restart} key=${state.started} time=${state.started} />`}
      ${state && html`<div hidden=${page !== "cluster"}><${ClusterPage} ...${shared} /></div>`}
      ${state && html`<div hidden=${page !== "models"}><${ModelsPage} ...${shared} /></div>`}
      ${state && page === "usage" && html`<${UsagePage} ...${shared} />`}
      ${state && page === "benchmarks" && html`<${BenchmarksPage} isLive=${shared.isLive} />`}
    </main>
  `;
}

function usePage() {
  const current = () => Object.keys(PAGES).find((name) => location.hash === `#${name}`) ?? "cluster";
  const [page, setPage] = useState(current);
  useEffect(() => addEventListener("hashchange", () => setPage(current())), []);
  return page;
}

function Outage({ problem, state }) {
  const age = state ? ` What you see is from ${clock(state.time)}.` : "";
  const cause = state?.is_stopping ? "the coordinator has stopped" : problem;
  return html`<${Notice} tone="bad" text="Offline: ${cause}. This page keeps trying.${age}" />`;
}

function Restart({ time }) {
  const [isDismissed, setIsDismissed] = useState(false);
  const text = `The coordinator restarted at ${clock(time)}. Plots and events start afresh from there.`;
  if (isDismissed) return null;
  return html`<${Notice} tone="busy" text=${text}><button onClick=${() => setIsDismissed(true)}>Dismiss</button><//>`;
}

function SignIn({ problem, onKey }) {
  async function tryKey(key) {
    await getJson("dashboard/state", key);
    onKey(key);
  }

  return html`<${Panel} title="This coordinator asks for a key" name="sign-in">
    <p class="quiet-text">
      ${problem ? "The key that this tab had no longer works. " : ""}Give the one that it printed at start-up, or make
      one there with <code>layerline keys --add NAME</code>. It is kept until you close this tab.
    </p>
    ${!isSecureContext && html`<${Notice} tone="warning" text="This connection is not encrypted: serve it over HTTPS." />`}
    <${KeyForm} label="API key" action="Open" onKey=${tryKey} />
  <//>`;
}

// Many buttons give way to their opposite, as Send does to Stop, which a double click would then press too.
function dropSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button") || event.target.closest("th")) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", dropSecondClick, { capture: true });
render(html`<${App} />`, document.getElementById("app"));
