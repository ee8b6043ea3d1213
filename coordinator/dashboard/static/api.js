// Calls to the coordinator, with the API key.

import { forgetAll, keepText, recallText } from "./storage.js";

const PATIENCE_MS = 8000;
const JSON_BODY = { "Content-Type": "application/json" };

/** `status` is HTTP's, or 0 if no answer came. */
export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

let apiKey = recallText("api-key") ?? "";

export const hasKey = () => apiKey !== "";

export function setKey(key) {
  apiKey = key;
  if (key) keepText("api-key", key);
  else forgetAll(); // the conversation too, which is not for the next person at this tab
}

export async function getJson(path, key = apiKey) {
  const response = await call(path, key, { signal: AbortSignal.timeout(PATIENCE_MS) });
  return response.json().catch(() => Promise.reject(unreachable()));
}

/** It waits for as long as the action takes. */
export const post = (path, content, key = apiKey, signal = undefined) =>
  call(path, key, { method: "POST", body: JSON.stringify(content), headers: JSON_BODY, signal });

/** Yields the chunks of a streamed chat completion. */
export async function* streamChat(request, signal) {
  const content = { ...request, stream: true, stream_options: { include_usage: true } };
  for await (const line of linesOf(await post("v1/chat/completions", content, apiKey, signal))) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new ApiError(chunk.error.message, 500);
    yield chunk;
  }
  throw new ApiError("the connection to the coordinator broke before the answer was complete");
}

/** Returns the name under which the model is offered. */
export async function streamPull(model, key, signal, onProgress) {
  for await (const line of linesOf(await post("api/pull", { model }, key, signal))) {
    const event = JSON.parse(line);
    if (event.error) throw new ApiError(event.error, 500);
    if (event.status === "success") return event.model;
    onProgress(event);
  }
  throw new ApiError("the connection to the coordinator broke: pull it again to go on from there");
}

/** Ends when the response does, or its connection breaks. */
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}

async function call(path, key, options) {
  if (/[^\x20-\x7e]/.test(key)) throw new ApiError("a key has only ASCII characters: copy it again", 401);
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => Promise.reject(unreachable()));
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error; // Ollama's routes give the message alone
  throw new ApiError(error?.message ?? error ?? `the server answered with status ${response.status}`, response.status);
}

const unreachable = () => new ApiError("the coordinator does not answer");
