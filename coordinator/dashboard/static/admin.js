// The admin key, for pages that change things. It is held in memory only, and a reload forgets it.

import { getJson } from "./api.js";
import { KeyForm } from "./key-form.js";
import { html, useState } from "./libraries.js";
import { Notice } from "./widgets.js";

/** `key` is undefined unless one has been typed: the tab's own then serves, and may be enough. */
export function useAdmin(state) {
  const [key, setKey] = useState();
  return {
    key,
    isAllowed: Boolean(key || state?.is_admin),
    async unlock(typed) {
      await getJson("dashboard/admin", typed);
      setKey(typed);
    },
    lock: () => setKey(undefined),
  };
}

/** `purpose` completes "It takes the admin key to". */
export function AdminLock({ admin, purpose }) {
  const [isAsking, setIsAsking] = useState(false);
  const unlock = (key) => admin.unlock(key).then(() => setIsAsking(false));
  if (admin.key) {
    return html`<p class="admin-lock quiet-text">
      <span>The admin key is held until you reload.</span><button onClick=${admin.lock}>Lock</button>
    </p>`;
  }
  if (admin.isAllowed) return null;
  return html`
    <p class="admin-lock quiet-text">
      <span>It takes the admin key to ${purpose}. <code>layerline keys --admin</code> prints it.</span>
      <button onClick=${() => setIsAsking(!isAsking)}>${isAsking ? "Cancel" : "Unlock"}</button>
    </p>
    ${isAsking &&
    !isSecureContext &&
    html`<${Notice} tone="warning" text="This connection is not encrypted: serve it over HTTPS." />`}
    ${isAsking && html`<${KeyForm} label="Admin key" action="Use key" onKey=${unlock} />`}
  `;
}
