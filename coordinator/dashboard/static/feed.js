// Follows the coordinator's state, through outages and restarts.

import { getJson } from "./api.js";
import { useEffect, useState } from "./libraries.js";

const POLL_MS = 1000;
const KEPT_SAMPLES = 900;
const KEPT_EVENTS = 200;
const BLANK = { connection: "connecting", problem: "", state: null };

/**
 * `connection` is connecting, live, stopping, offline or locked. Offline, `state` is the last one heard; locked, there
 * is none. `state.hasRestarted` says that this page has known an earlier run of the coordinator.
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
          next = { connection: state.is_stopping ? "stopping" : "live", problem: "", state };
        }
      } catch (error) {
        const isLocked = error.status === 401;
        const connection = isLocked ? "locked" : "offline";
        next = { connection, problem: error.message, state: isLocked ? null : aged(state) };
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
  if (!news.continues) return { ...news, hasRestarted: old !== null };
  const samples = [...old.samples, ...news.samples].slice(-KEPT_SAMPLES);
  const events = [...old.events, ...news.events].slice(-KEPT_EVENTS);
  return { ...news, samples, events, hasRestarted: old.hasRestarted };
}

/** What was ready or serving when last heard of may no longer be. */
function aged(state) {
  if (!state) return null;
  const unknown = (one) => ({ ...one, state: "unknown" });
  const { models, workers } = state.status;
  return { ...state, status: { ...state.status, models: models.map(unknown), workers: workers.map(unknown) } };
}
