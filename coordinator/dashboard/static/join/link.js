// The messages between this tab and its proxy worker. worker/tab/link.py is the other end, and has their form.

const VERSION = 1;
const PART_BYTES = 2 ** 16; // as in tabs.py. Each part is a sign of life, even on a slow link
const FIRST_PATIENCE_MS = 30_000;

function joined(parts) {
  const whole = new Uint8Array(PART_BYTES * (parts.length - 1) + parts.at(-1).length);
  parts.forEach((part, index) => whole.set(part, PART_BYTES * index));
  return whole;
}

export class Link {
  #socket;
  #watchdog;

  /** `onMessage` gets a header and its bytes. `onClose` is told of a broken connection, and must call `close`. */
  constructor(token, offer, onMessage, onClose) {
    const address = new URL("join/socket", location.href);
    address.protocol = address.protocol.replace("http", "ws");
    const socket = (this.#socket = new WebSocket(address));
    socket.binaryType = "arraybuffer";
    socket.onclose = onClose;
    socket.onopen = () => {
      socket.send(token);
      this.send({ version: VERSION, ...offer });
    };
    let parts = [];
    let patience = FIRST_PATIENCE_MS;
    // A connection can die with no word of it, as when a phone changes networks.
    const watch = () => {
      clearTimeout(this.#watchdog);
      this.#watchdog = setTimeout(onClose, patience);
    };
    watch();
    socket.onmessage = ({ data }) => {
      if (typeof data === "string") {
        const { refusal, silence } = JSON.parse(data);
        if (refusal) return onMessage({ kind: "end", problem: refusal });
        patience = 2000 * silence; // a ping
      } else parts.push(new Uint8Array(data));
      watch();
      if (typeof data === "string" || data.byteLength === PART_BYTES) return socket.send("");
      const message = joined(parts);
      parts = [];
      const end = 4 + new DataView(message.buffer).getUint32(0, true);
      onMessage(JSON.parse(new TextDecoder().decode(message.subarray(4, end))), message.subarray(end));
    };
  }

  send(header, bytes = new Uint8Array()) {
    if (this.#socket.readyState !== WebSocket.OPEN) return;
    const text = new TextEncoder().encode(JSON.stringify(header));
    const message = new Uint8Array(4 + text.length + bytes.length);
    new DataView(message.buffer).setUint32(0, text.length, true);
    message.set(text, 4);
    message.set(bytes, 4 + text.length);
    this.#socket.send(message);
  }

  answer({ bytes = new Uint8Array(), ...fields } = {}) {
    let start = 0;
    for (; start + PART_BYTES < bytes.length; start += PART_BYTES) {
      this.send({ kind: "answer", has_more: true }, bytes.subarray(start, start + PART_BYTES));
    }
    this.send({ kind: "answer", ...fields }, bytes.subarray(start));
  }

  close() {
    clearTimeout(this.#watchdog);
    this.#socket.onclose = this.#socket.onmessage = null;
    this.#socket.close();
  }
}
