// Says why an answer is not moving.

import { count, duration } from "../format.js";

const QUIET_MS = 2000;

/** Empty while tokens come. `model` is the status of the turn's model, if it is still on offer. */
export function stallOf(turn, model, workers, isLive) {
  if (!turn?.isOpen) return "";
  const quiet = performance.now() - turn.heardAt;
  if (turn.hasBegun && quiet < QUIET_MS) return "";
  if (!isLive) return "Waiting: the coordinator does not answer.";
  if (model?.state === "unloaded") return `Loading ${model.name}`;
  if (model?.state === "loading") return `Loading ${model.name}${model.detail && `: ${model.detail}`}`;
  if (model && ["waiting", "failed"].includes(model.state)) return `Waiting for ${model.name}: ${model.detail}`;
  if (quiet < QUIET_MS) return "";
  const time = duration(quiet / 1000);
  const away = workers.find(({ name, state }) => state === "away" && model?.stages.some((one) => one.worker === name));
  if (away) return `Waiting for worker ${away.name}: ${away.detail}`;
  if (model?.queued_requests) {
    const running = count(model.active_requests - model.queued_requests);
    return `No token for ${time}: ${model.name} is busy, with ${running} running and ${count(model.queued_requests)} queued.`;
  }
  return turn.hasBegun ? `No token for ${time}: a worker is slow, or has stopped.` : `Reading the prompt, for ${time}.`;
}
