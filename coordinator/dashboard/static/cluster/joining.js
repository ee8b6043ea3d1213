// The command that adds a worker. Neither the token nor an admin key typed here is stored.

import { getJson, hasKey } from "../api.js";
import { KeyForm } from "../key-form.js";
import { html, useEffect, useState } from "../libraries.js";
import { Command, Panel } from "../widgets.js";

const ROUTE = "dashboard/worker-command";
const SHOWN_MS = 60_000; // so that a page left on a screen does not go on showing the token

export function AddWorker({ joining, adminKey }) {
  const [withToken, setWithToken] = useState("");
  const [asksForKey, setAsksForKey] = useState(false);
  useEffect(() => {
    const timer = setTimeout(() => setWithToken(""), SHOWN_MS);
    return () => clearTimeout(timer);
  }, [withToken]);

  async function reveal(key) {
    setWithToken((await getJson(ROUTE, key)).command);
    setAsksForKey(false);
  }

  function toggle() {
    if (withToken || asksForKey) {
      setWithToken("");
      setAsksForKey(false);
    } else if (adminKey || hasKey()) {
      reveal(adminKey).catch(() => setAsksForKey(true)); // the tab's own key may be the admin's
    } else {
      setAsksForKey(true);
    }
  }

  const tools =
    joining.needs_token &&
    joining.may_show_token &&
    html`<button onClick=${toggle}>${withToken ? "Hide token" : asksForKey ? "Cancel" : "Show token"}</button>`;
  return html`<${Panel} title="Add a worker" name="joining" tools=${tools}>
    <${Command} text=${withToken || joining.command} />
    ${asksForKey && html`<${KeyForm} label="Admin key" action="Show" onKey=${reveal} />`}
    <p class="quiet-text">
      ${joining.is_local
        ? html`Run it on the coordinator's machine. For others to join, start the coordinator with${" "}
            <code>--listen 0.0.0.0:7470</code>.`
        : "Run it on each machine that should compute."}
      ${joining.needs_token &&
      !withToken &&
      html` On the coordinator, <code>layerline token</code> prints it with the token.`}
    </p>
  <//>`;
}
