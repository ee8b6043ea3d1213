// One spell of lending, from the press of the button until it is stopped or refused. After a break it joins again.

import { Link } from "./link.js";
import { NoGpuError, Replayer } from "./replay.js";
import { Store } from "./store.js";

const FIRST_PAUSE_MS = 1000;
const LONGEST_PAUSE_MS = 30_000;
const NO_STATUS = { has_joined: false, is_drained: false, stages: [] };

export class Lending {
  #settings;
  #onChange;
  #link = null;
  #timer = null;
  #pause = FIRST_PAUSE_MS;
  #wakeLock = null;
  store = new Store();
  replayer = null;
  status = NO_STATUS;
  problem = "";
  isStopping = false;
  isOver = false;

  /** `settings` are a token, a name and the bytes of memory. */
  constructor(settings, onChange) {
    this.#settings = settings;
    this.#onChange = onChange;
    document.addEventListener("visibilitychange", this.#stayAwake);
    this.#stayAwake();
    this.#join();
  }

  /** The first call has the layers handed over, and a second does not wait for that. */
  stop() {
    if (this.isStopping || !this.status.has_joined) return this.#end("");
    this.isStopping = true;
    this.#link.send({ kind: "leave" });
    this.#onChange();
  }

  async #join() {
    let replayer;
    try {
      replayer = await Replayer.open(this.store);
    } catch (error) {
      const isLasting = error instanceof NoGpuError && !this.replayer; // a GPU that was lost may take a while to return
      return isLasting ? this.#end(error.message) : this.#break(`the GPU cannot be opened (${error.message})`);
    }
    if (this.isOver) return replayer.close();
    const { token, name, memory } = this.#settings;
    let turn = Promise.resolve(); // requests are carried out one by one, in order
    const onMessage = (message, bytes) => {
      if (message.kind === "end") return this.#end(message.problem);
      if (message.kind === "status") return this.#show(message);
      turn = turn.then(async () => {
        if (message.kind === "free") replayer.free(message.numbers);
        else link.answer(await replayer.obey(message, bytes));
      });
    };
    const onClose = () => this.#break("the connection to the coordinator is lost");
    const link = new Link(token, { name, memory, ...replayer.offer }, onMessage, onClose);
    this.#link = link;
    this.replayer = replayer;
    replayer.lost.then(() => this.#link === link && this.#break("the browser has lost the GPU"));
  }

  #show(status) {
    this.status = status;
    if (status.has_joined) this.problem = "";
    if (status.stages.some((stage) => stage.rows)) this.#pause = FIRST_PAUSE_MS;
    this.#onChange();
  }

  #break(why) {
    if (this.isStopping || this.isOver) return this.#end("");
    this.#release(`${why}. Trying again…`);
    this.#timer = setTimeout(() => this.#join(), this.#pause);
    this.#pause = Math.min(2 * this.#pause, LONGEST_PAUSE_MS);
  }

  #end(problem) {
    this.isOver = true;
    clearTimeout(this.#timer);
    document.removeEventListener("visibilitychange", this.#stayAwake);
    this.#wakeLock?.then((lock) => lock?.release());
    this.#release(problem);
  }

  #release(problem) {
    this.#link?.close();
    this.#link = null;
    this.replayer?.close();
    this.status = NO_STATUS;
    this.problem = problem;
    this.#onChange();
  }

  /** A phone whose screen goes dark freezes its tabs. The browser drops the lock whenever the tab is hidden. */
  #stayAwake = () => {
    if (!document.hidden) this.#wakeLock = navigator.wakeLock?.request("screen").catch(() => null);
  };
}
