// Weights in the browser's storage, under their SHA-256. A browser that forbids storage keeps nothing.

const PREFIX = "layerline-weights-";
const NAME = `${PREFIX}v1`;

const keyOf = (digest) => new URL(`join/weights/${digest}`, location.href).href; // nothing is served there

async function digestOf(bytes) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

async function deleteCaches(isMeant) {
  for (const name of await caches.keys()) if (name.startsWith(PREFIX) && isMeant(name)) await caches.delete(name);
}

export const deleteWeights = () => deleteCaches(() => true);

export class Store {
  #cache = deleteCaches((name) => name !== NAME).then(() => caches.open(NAME));
  #used = new Set();
  #hasMadeRoom = false;
  isFull = false;

  constructor() {
    this.#cache.catch(() => (this.isFull = true));
  }

  /** Null if they are missing or damaged. */
  async recall(digest) {
    this.#used.add(keyOf(digest));
    try {
      const found = await (await this.#cache).match(keyOf(digest));
      const bytes = found && new Uint8Array(await found.arrayBuffer());
      return bytes && (await digestOf(bytes)) === digest ? bytes : null;
    } catch {
      return null;
    }
  }

  /** Returns whether they are kept. When the storage is full, the weights of earlier visits make room. */
  async keep(digest, bytes) {
    while (!this.isFull) {
      try {
        await (await this.#cache).put(keyOf(digest), new Response(bytes));
        return true;
      } catch {
        this.isFull = this.#hasMadeRoom;
        this.#hasMadeRoom = true;
        await this.#dropUnused().catch(() => {});
      }
    }
    return false;
  }

  async #dropUnused() {
    const cache = await this.#cache;
    for (const key of await cache.keys()) if (!this.#used.has(key.url)) await cache.delete(key);
  }
}
