// The turns of a chat, and the answer that is streaming.

import { streamChat } from "../api.js";
import { figure, milliseconds, plural } from "../format.js";
import { useEffect, useLayoutEffect, useRef, useState } from "../libraries.js";
import { keep, recall } from "../storage.js";

const KEPT_IMAGE_LETTERS = 1_500_000; // a tab's storage holds a few million, and the text must always fit

/** A turn is { prompt, images, model, answer, reasoning, summary, problem, isOpen, hasBegun, heardAt }. */
export function useConversation() {
  const [turns, setTurns] = useState(keptTurns);
  const isAnswering = turns.at(-1)?.isOpen ?? false;
  const streaming = useRef(null);
  const stop = () => streaming.current?.abort();
  useEffect(() => stop, []);
  // An answer grows in place, and is saved when it ends or the page goes, rather than at every token.
  useLayoutEffect(() => {
    const save = () => keep("turns", withFewImages(turns));
    save();
    addEventListener("pagehide", save);
    return () => removeEventListener("pagehide", save);
  }, [turns.at(-1), isAnswering]);

  /** `earlier` are the turns that the new one follows. An `answer` from an earlier try stays until a new one begins. */
  async function ask({ prompt, images, answer = "", reasoning = "" }, { system, ...settings }, earlier = turns) {
    const { signal } = (streaming.current = new AbortController());
    const turn = { prompt, images, model: settings.model, answer, reasoning, summary: "", problem: "" };
    Object.assign(turn, { isOpen: true, hasBegun: false, heardAt: performance.now() });
    setTurns([...earlier, turn]);
    const show = () => setTurns((shown) => [...shown]); // a turn that has been cleared stays away
    const timing = { asked: performance.now() };
    try {
      const request = { ...settings, messages: messages(system, earlier, turn), truncate: true };
      for await (const chunk of streamChat(request, signal)) {
        const [choice] = chunk.choices;
        if (choice) {
          if (!turn.hasBegun) Object.assign(turn, { answer: "", reasoning: "", hasBegun: true });
          turn.heardAt = timing.last = performance.now();
          timing.first ??= timing.last;
          timing.finish = choice.finish_reason;
          turn.answer += choice.delta.content ?? "";
          turn.reasoning += choice.delta.reasoning_content ?? "";
        }
        if (chunk.usage) turn.summary = summary(chunk.usage, timing);
        show();
      }
    } catch (error) {
      if (signal.aborted) turn.summary = "stopped";
      else turn.problem = error.message;
    }
    turn.isOpen = false;
    show();
  }

  return {
    turns,
    isAnswering,
    ask,
    stop,
    retry: (settings) => ask(turns.at(-1), settings, turns.slice(0, -1)),
    clear() {
      stop();
      setTurns([]);
    },
  };
}

function keptTurns() {
  const cutShort = { isOpen: false, problem: "the page was left before the answer was complete" };
  return (recall("turns") ?? []).map((turn) => ({ images: [], ...turn, ...(turn.isOpen && cutShort) }));
}

function withFewImages(turns) {
  let room = KEPT_IMAGE_LETTERS;
  function kept({ name, url = "" }) {
    if (url.length > room) return { name };
    room -= url.length;
    return { name, url };
  }
  return turns.map((turn) => ({ ...turn, images: turn.images.map(kept) }));
}

// A turn with no answer is left out, since many templates insist that the roles alternate.
function messages(system, turns, latest) {
  const exchanges = turns
    .filter((turn) => turn.answer)
    .flatMap((turn) => [question(turn), { role: "assistant", content: turn.answer }]);
  return [...(system ? [{ role: "system", content: system }] : []), ...exchanges, question(latest)];
}

function question({ prompt, images }) {
  const parts = images.filter(({ url }) => url).map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (parts.length === 0) return { role: "user", content: prompt };
  return { role: "user", content: prompt ? [...parts, { type: "text", text: prompt }] : parts };
}

function summary({ completion_tokens: tokens, dropped_messages: dropped }, { asked, first, last, finish }) {
  const parts = [
    plural(tokens, "token"),
    tokens > 1 && last > first && `${figure((1000 * (tokens - 1)) / (last - first))} tokens/s`,
    `first after ${milliseconds(first - asked)}`,
    finish === "length" && "cut off at the limit",
    dropped && `the context is full: the oldest ${plural(dropped, "message")} left out`,
  ];
  return parts.filter(Boolean).join(" · ");
}
