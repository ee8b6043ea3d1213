// Calls to the coordinator, with the API key.

import { forgetAll, keepText, recallText } from "./storage.js";

const PATIENCE_MS = 8000;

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

/** Yields the chunks of a streamed chat completion. */
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const headers = { "Content-Type": "application/json" };
  const response = await call("v1/chat/completions", apiKey, { method: "POST", body, headers, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("the connection to the coordinator broke before the answer was complete");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message, 500);
      yield chunk;
    }
  }
}

async function call(path, key, options) {
  if (/[^\x20-\x7e]/.test(key)) throw new ApiError("a key has only ASCII characters: copy it again", 401);
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => Promise.reject(unreachable()));
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new ApiError(refusal?.error?.message ?? `the server answered with status ${response.status}`, response.status);
}

const unreachable = () => new ApiError("the coordinator does not answer");
