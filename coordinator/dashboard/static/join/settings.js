// What the owner has chosen. The name and the memory are kept for the next visit, and the token for this tab only.

import { keepText, recallText } from "../storage.js";

const KEY = "layerline-join-v1";

/** The link has it in its fragment. It is taken out of there, so that the address bar and bookmarks do not have it. */
export function takeToken() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given) {
    keepText("join-token", given);
    history.replaceState(null, "", location.pathname);
  }
  return given ?? recallText("join-token") ?? "";
}

export function recallSettings() {
  const name = `tab-${crypto.getRandomValues(new Uint16Array(1))[0].toString(16).padStart(4, "0")}`;
  const usual = { name, mebibytes: 256 * Math.min(8, navigator.deviceMemory ?? 4) }; // a quarter, and 2 GiB at most
  try {
    return { ...usual, ...JSON.parse(localStorage.getItem(KEY)) };
  } catch {
    return usual;
  }
}

export function keepSettings(settings) {
  try {
    localStorage.setItem(KEY, JSON.stringify(settings));
  } catch {
    // A browser that forbids storage asks again next time.
  }
}
