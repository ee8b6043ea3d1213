import { html, useLayoutEffect, useRef, useState } from "./libraries.js";
import { Notice } from "./widgets.js";

/** Asks for a key. If `onKey` rejects, its reason is shown. */
export function KeyForm({ label, action, onKey }) {
  const input = useRef();
  const [problem, setProblem] = useState("");
  useLayoutEffect(() => input.current.focus(), []);

  async function submit(event) {
    event.preventDefault();
    try {
      await onKey(input.current.value.trim());
    } catch (error) {
      setProblem(error.message);
      input.current?.select();
    }
  }

  return html`<form class="key-form" onSubmit=${submit}>
    <label class="field"><span>${label}</span><input ref=${input} type="password" required autocomplete="off" /></label>
    <button class="primary">${action}</button>
    ${problem && html`<${Notice} tone="bad" text=${problem} />`}
  </form>`;
}
