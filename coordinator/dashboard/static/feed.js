// Follows the coordinator's state, through outages and restarts.

import { getJson } from "./api.js";
import { useEffect, useState } from "./libraries.js";

const POLL_MS = 1000;
const KEPT_SAMPLES = 900;
const KEPT_EVENTS = 200;
const BLANK = { connection: "connecting", problem: "", state: null };

/**
 * `connection` is connecting, live, offline or locked. Offline, `state` is the last one heard; locked, there is none.
 * It starts afresh whenever `attempt` changes.
 */
export function useFeed(attempt) {
  const [feed, setFeed] = useState(BLANK);
  useEffect(() => {
    let state = null;
    let isWanted = true;
    let timer;
    async function poll() {
      let next = null;
      try {
        if (!(document.hidden && state)) {
          state = merged(state, await getJson(`dashboard/state?cursor=${state?.cursor ?? ""}`));
          next = { connection: "live", problem: "", state };
        }
      } catch (error) {
        const isLocked = error.status === 401;
        next = { connection: isLocked ? "locked" : "offline", problem: error.message, state: isLocked ? null : state };
      }
      if (!isWanted) return;
      if (next) setFeed(next);
      if (next?.connection !== "locked") timer = setTimeout(poll, POLL_MS);
    }
    setFeed(BLANK);
    poll();
    return () => {
      isWanted = false;
      clearTimeout(timer);
    };
  }, [attempt]);
  return feed;
}

function merged(old, news) {
  if (!news.continues) return news;
  const samples = [...old.samples, ...news.samples].slice(-KEPT_SAMPLES);
  return { ...news, samples, events: [...old.events, ...news.events].slice(-KEPT_EVENTS) };
}
