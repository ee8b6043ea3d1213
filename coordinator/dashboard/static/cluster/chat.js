// The chat box.

import { html, useLayoutEffect, useRef, useState } from "../libraries.js";
import { Markdown } from "../markdown.js";
import { keep, recall } from "../storage.js";
import { CopyButton, Notice, Panel, Select } from "../widgets.js";
import { AttachButton, Thumbnails, useAttachments } from "./attachments.js";
import { useConversation } from "./conversation.js";
import { stallOf } from "./stall.js";

export function Chat({ state, isLive }) {
  const conversation = useConversation(); // here, since it must outlast a moment with no model
  const { models, workers } = state.status;
  // A model that could not be opened has no capabilities, and a request to it gives the reason.
  const writers = models.filter(({ capabilities }) => capabilities.length === 0 || capabilities.includes("completion"));
  const named = writers.flatMap((model) => [model.name, ...model.adapters].map((name) => [name, model]));
  const offers = new Map(named.filter(([name]) => state.allowed_models?.includes(name) ?? true));
  const latest = conversation.turns.at(-1);
  if (offers.size > 0 || latest) {
    return html`<${ChatBox} conversation=${conversation} offers=${offers}
      mayAsk=${isLive && !state.is_stopping && offers.size > 0}
      stall=${stallOf(latest, offers.get(latest?.model), workers, isLive)} />`;
  }
  return html`<${Panel} title="Chat" name="chat">
    <p class="quiet-text">
      ${models.length
        ? html`No model here writes text. Use <code>/v1/embeddings</code> or <code>/v1/rerank</code>.`
        : "There is no model to ask yet."}
    </p>
  <//>`;
}

/** `offers` has the status of each model and adapter, by name. */
function ChatBox({ conversation, offers, mayAsk, stall }) {
  const attachments = useAttachments();
  const { turns, isAnswering } = conversation;
  const [form, input] = [useRef(), useRef()];
  const [choice, setChoice] = useState(() => recall("model"));
  const names = [...offers.keys()];
  const first = (test) => names.find((name) => test(offers.get(name)));
  const usual = first((one) => one.is_default) ?? first((one) => one.ready) ?? first((one) => one.state !== "failed");
  const model = offers.has(choice) ? choice : (usual ?? names[0]);
  const sees = offers.get(model)?.capabilities.includes("vision");
  const option = (name) => [name, offers.get(name).state === "unloaded" ? `${name} (not loaded)` : name];

  // The settings and a half-typed message belong to the conversation, and outlive a reload with it.
  const fields = () => [...form.current.querySelectorAll("[name]")];
  const keepFields = () => keep("fields", Object.fromEntries(fields().map((field) => [field.name, field.value])));
  useLayoutEffect(() => {
    const kept = recall("fields") ?? {};
    for (const field of fields()) field.value = kept[field.name] ?? "";
  }, []);

  function choose(name) {
    keep("model", name);
    setChoice(name);
  }

  function settings() {
    const { system, temperature, limit } = form.current.elements;
    const number = (field) => (field.value === "" ? undefined : field.valueAsNumber);
    return { model, system: system.value.trim(), temperature: number(temperature), max_tokens: number(limit) };
  }

  function send(event) {
    event.preventDefault();
    const prompt = input.current.value.trim();
    if (!(prompt || attachments.images.length) || isAnswering || !mayAsk) return;
    choose(model); // or the conversation would pass to whichever model is loaded next
    input.current.value = "";
    keepFields();
    conversation.ask({ prompt, images: attachments.images }, settings());
    attachments.clear();
    input.current.focus();
  }

  function sendOnEnter(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.current.requestSubmit();
  }

  function takeFiles(event, { files }) {
    if (files.length === 0) return;
    event.preventDefault();
    if (sees) attachments.add([...files]);
    else attachments.refuse(`${model} reads text only: use a model that sees images`);
  }

  const fileEvents = {
    onPaste(event) {
      const { types } = event.clipboardData; // a spreadsheet's cells come as text, as markup and as a picture
      if (!(types.includes("text/plain") && types.includes("text/html"))) takeFiles(event, event.clipboardData);
    },
    onDrop: (event) => takeFiles(event, event.dataTransfer),
    onDragOver(event) {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    },
  };

  // These buttons go away when they are pressed, and would take the focus with them.
  const thenType = (action) => (subject) => {
    action(subject);
    input.current.focus();
  };

  const tools = html`
    ${names.length > 1 &&
    html`<${Select} label="Model" hidesLabel value=${model} options=${names.map(option)} onChange=${choose} />`}
    <button onClick=${thenType(conversation.clear)} disabled=${turns.length === 0}>New chat</button>
  `;
  return html`<${Panel} title="Chat" name="chat" tools=${tools} ...${fileEvents}>
    <${Transcript} turns=${turns} model=${model} mayAsk=${mayAsk}
      onRetry=${thenType(() => conversation.retry(settings()))} />
    <div class="stall" role="status" aria-label="Progress">${stall && html`<${Notice} tone="busy" text=${stall} />`}</div>
    <form ref=${form} onSubmit=${send} onInput=${keepFields}
      onKeyDown=${(event) => event.key === "Escape" && conversation.stop()}>
      ${attachments.problem && html`<${Notice} tone="bad" text=${attachments.problem} />`}
      <${Thumbnails} images=${attachments.images} onRemove=${thenType(attachments.remove)} />
      <div class="composer">
        <textarea ref=${input} name="message" rows="2" aria-label="Message" placeholder="Ask something"
          onKeyDown=${sendOnEnter} />
        ${sees && html`<${AttachButton} onFiles=${thenType(attachments.add)} />`}
        ${isAnswering
          ? html`<button key="stop" type="button" onClick=${thenType(conversation.stop)}>Stop</button>`
          : html`<button key="send" class="primary" disabled=${!mayAsk}>Send</button>`}
      </div>
      <${Settings} />
    </form>
  <//>`;
}

function Settings() {
  // A browser cannot point at a wrong value that is folded away.
  const unfold = (event) => (event.target.closest("details").open = true);
  return html`<details class="notes">
    <summary>Settings</summary>
    <div class="settings">
      <label class="field"><span>System message</span><textarea name="system" rows="2" /></label>
      <label class="field">
        <span>Temperature</span>
        <input name="temperature" type="number" min="0" step="any" placeholder="default" onInvalid=${unfold} />
      </label>
      <label class="field">
        <span>Most tokens</span>
        <input name="limit" type="number" min="1" placeholder="no limit" onInvalid=${unfold} />
      </label>
    </div>
  </details>`;
}

function Transcript({ turns, model, mayAsk, onRetry }) {
  const list = useRef();
  const followsEnd = useRef(true); // until the reader scrolls up
  useLayoutEffect(() => {
    followsEnd.current = true;
  }, [turns.length]);
  useLayoutEffect(() => {
    if (followsEnd.current) list.current.scrollTop = list.current.scrollHeight;
  });
  const noteScroll = ({ target }) => {
    followsEnd.current = target.scrollHeight - target.scrollTop - target.clientHeight < 30;
  };
  return html`<div class="transcript" ref=${list} onScroll=${noteScroll} role="log" aria-label="Conversation"
    aria-busy=${turns.at(-1)?.isOpen ?? false} tabindex="0">
    ${turns.length === 0 &&
    html`<p class="quiet-text welcome">
      Ask ${model} something, and watch the stages work.<br />
      <kbd>Enter</kbd> sends, <kbd>Shift</kbd>+<kbd>Enter</kbd> adds a line, <kbd>Esc</kbd> stops.
    </p>`}
    ${turns.map((turn) => html`<${Turn} turn=${turn} mayAsk=${mayAsk} onRetry=${turn === turns.at(-1) && onRetry} />`)}
  </div>`;
}

function Turn({ turn, mayAsk, onRetry }) {
  return html`
    <${Thumbnails} images=${turn.images} />
    ${turn.prompt && html`<p class="prompt" dir="auto">${turn.prompt}</p>`}
    ${turn.reasoning &&
    html`<details class="notes"><summary>Reasoning</summary><p class="reasoning">${turn.reasoning}</p></details>`}
    ${(turn.answer || turn.isOpen) &&
    html`<div class="answer ${turn.isOpen ? "open" : ""}" dir="auto"><${Markdown} text=${turn.answer} /></div>`}
    ${!turn.isOpen &&
    html`<div class="turn-end">
      ${turn.answer && html`<${CopyButton} text=${turn.answer} subject="answer" />`}
      ${turn.summary && html`<p class="summary">${turn.summary}</p>`}
    </div>`}
    ${turn.problem &&
    html`<${Notice} tone="bad" text="${turn.answer ? "Interrupted" : "No answer"}: ${turn.problem}">
      ${onRetry && html`<button onClick=${onRetry} disabled=${!mayAsk}>Try again</button>`}
    <//>`}
  `;
}
