// Decides which saved results belong side by side. It touches no page.

import { count, plural } from "../format.js";

/** What a measurement was made with. `phrase` words a value that stands without its heading. */
export const CONDITIONS = [
  { key: "model", title: "Model", phrase: (name) => name },
  { key: "backend", title: "Backend", phrase: (name) => name },
  { key: "cache", title: "Cache", phrase: (kind) => `${kind} cache` },
  { key: "workers", title: "Workers", phrase: (number) => plural(number, "worker") },
  { key: "streams", title: "Streams", phrase: (number) => plural(number, "stream") },
  { key: "depth", title: "Depth", phrase: (number) => `depth ${count(number)}` },
  { key: "tokens", title: "Tokens", phrase: (number) => `${plural(number, "token")} a stream` },
  { key: "host", title: "Host", phrase: (name) => `on ${name}` },
  { key: "others", title: "Other settings", phrase: (text) => text },
];

export const FIGURES = [
  { key: "decode_tokens_per_s", title: "Decode", unit: "tokens/s" },
  { key: "total_tokens_per_s", title: "All streams", unit: "tokens/s" },
  { key: "prefill_tokens_per_s", title: "Prefill", unit: "tokens/s" },
  { key: "decode_gb_per_s", title: "Memory read", unit: "GB/s" },
  { key: "first_token_ms", title: "First token", unit: "ms", isDelay: true },
  { key: "between_tokens_ms", title: "Gap, median", unit: "ms", isDelay: true },
  { key: "between_tokens_p99_ms", title: "Gap, p99", unit: "ms", isDelay: true },
];

export const order = (one, other) =>
  typeof one === "number" ? one - other : one.localeCompare(other, "en", { numeric: true });

export const valuesOf = (rows, key) => [...new Set(rows.map((row) => row[key]))].sort(order);

/** Of rows that come newest first, the newest under each set of conditions. */
export function latest(rows) {
  return grouped(rows, [...CONDITIONS.map(({ key }) => key), "device"]).map(([newest]) => newest);
}

/** Groups of rows that differ only in `compared`: the largest groups first, and the best row first in each. */
export function comparisons(rows, compared, { key, isDelay }) {
  const equal = CONDITIONS.filter((condition) => condition !== compared).map((condition) => condition.key);
  const byConditions = ([one], [other]) => equal.map((name) => order(one[name], other[name])).find(Boolean) ?? 0;
  return grouped(rows, equal)
    .map((group) => group.sort((one, other) => (one[key] - other[key]) * (isDelay ? 1 : -1)))
    .sort((one, other) => other.length - one.length || byConditions(one, other));
}

/** The first condition in which some two rows differ, with all else equal. */
export function mostComparable(rows) {
  const hasPairs = (condition) => comparisons(rows, condition, FIGURES[0])[0]?.length > 1;
  return CONDITIONS.find(hasPairs) ?? CONDITIONS[0];
}

function grouped(rows, keys) {
  const groups = new Map();
  for (const row of rows) {
    const identity = JSON.stringify(keys.map((key) => row[key]));
    if (!groups.has(identity)) groups.set(identity, []);
    groups.get(identity).push(row);
  }
  return [...groups.values()];
}
