// The frame: navigation, the connection, and the key.

import { getJson, hasKey, setKey } from "./api.js";
import { BenchmarksPage } from "./benchmarks/page.js";
import { ClusterPage } from "./cluster/page.js";
import { useFeed } from "./feed.js";
import { clock } from "./format.js";
import { KeyForm } from "./key-form.js";
import { html, render, useEffect, useState } from "./libraries.js";
import { Notice, Panel, Pill } from "./widgets.js";

const PAGES = { cluster: "Cluster", benchmarks: "Benchmarks" };

function App() {
  const [attempt, setAttempt] = useState(0);
  const { connection, problem, state } = useFeed(attempt);
  const page = usePage();
  useEffect(() => {
    document.title = `${connection === "offline" ? "Offline" : PAGES[page]} · Layerline`;
  }, [connection, page]);

  function changeKey(key) {
    setKey(key);
    setAttempt(attempt + 1);
  }

  // The cluster's page stays mounted, so that an answer goes on streaming behind the other one.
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
      ${state &&
      html`<div hidden=${page !== "cluster"}><${ClusterPage} state=${state} isLive=${connection === "live"} /></div>`}
      ${state && page === "benchmarks" && html`<${BenchmarksPage} isLive=${connection === "live"} />`}
    </main>
  `;
}

function usePage() {
  const current = () => (location.hash === "#benchmarks" ? "benchmarks" : "cluster");
  const [page, setPage] = useState(current);
  useEffect(() => addEventListener("hashchange", () => setPage(current())), []);
  return page;
}

function Outage({ problem, state }) {
  const age = state ? ` What you see is from ${clock(state.time)}.` : "";
  return html`<${Notice} tone="bad" text="Offline: ${problem}. This page keeps trying.${age}" />`;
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

render(html`<${App} />`, document.getElementById("app"));
