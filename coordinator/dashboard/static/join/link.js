// The messages between this tab and its proxy worker. worker/tab/link.py is the other end, and has their form.

const VERSION = 1;
const PART_BYTES = 2 ** 20;

export class Link {
  #socket;

  /** `onMessage` gets a header and its bytes. `onClose` is called once, unless this end closes it. */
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
    socket.onmessage = ({ data }) => {
      if (typeof data === "string") {
        const { refusal } = JSON.parse(data);
        return refusal ? onMessage({ kind: "end", problem: refusal }) : socket.send(""); // a ping
      }
      const end = 4 + new DataView(data).getUint32(0, true);
      onMessage(JSON.parse(new TextDecoder().decode(data.slice(4, end))), new Uint8Array(data, end));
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
    this.#socket.onclose = this.#socket.onmessage = null;
    this.#socket.close();
  }
}
