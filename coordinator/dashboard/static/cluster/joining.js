// The command that adds a worker, and the link that makes a tab one. Neither the token nor an admin key typed here is stored.

import { getJson, hasKey } from "../api.js";
import { KeyForm } from "../key-form.js";
import { html, useEffect, useState } from "../libraries.js";
import { Command, CopyButton, Panel } from "../widgets.js";

const ROUTE = "dashboard/worker-command";
const SHOWN_MS = 60_000; // so that a page left on a screen does not go on showing the token

const getLink = (key) => getJson(`dashboard/join-link?page=${encodeURIComponent(new URL("join", location.href))}`, key);

export function AddWorker({ joining, adminKey }) {
  const [withToken, setWithToken] = useState("");
  const [link, setLink] = useState(null);
  const [asksForKey, setAsksForKey] = useState(false);
  useEffect(() => {
    const timer = setTimeout(() => setWithToken(""), SHOWN_MS);
    return () => clearTimeout(timer);
  }, [withToken]);

  useEffect(() => {
    if (!joining.needs_token) getLink().then(setLink, () => {});
    else if (!withToken) setLink(null);
  }, [joining.needs_token, withToken]);

  async function reveal(key) {
    const [{ command }, linked] = await Promise.all([getJson(ROUTE, key), getLink(key)]);
    setWithToken(command);
    setLink(linked);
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
    <${TabLink} link=${link} joining=${joining} />
  <//>`;
}

function TabLink({ link, joining }) {
  if (!link) {
    const how = joining.may_show_token ? "Show token gives the link and its QR code." : "That needs HTTPS.";
    return html`<p class="quiet-text">A browser can lend its GPU too. ${joining.needs_token && how}</p>`;
  }
  const isLocal = /^(localhost|127\.|\[::1\])/.test(new URL(link.link).host) || !joining.needs_token;
  return html`<div class="tab-link">
    <img src=${link.code} alt="QR code of the link" />
    <div>
      <p>Or lend a browser's GPU, with nothing to install:</p>
      <p><a href=${link.link} target="_blank" rel="noreferrer">${link.link.split("#")[0]}</a></p>
      ${isLocal &&
      html`<p class="quiet-text">
        For other devices, start the coordinator with <code>--secure --http 0.0.0.0:8080</code>.
      </p>`}
      <${CopyButton} text=${link.link} subject="link" />
    </div>
  </div>`;
}
