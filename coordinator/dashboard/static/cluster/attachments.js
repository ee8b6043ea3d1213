// Images for the chat. Each is { name, url }: a data URL of the file as it is, or none if a reload has lost it.

import { html, useRef, useState } from "../libraries.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MOST_MIB = 40; // as on the server

/** The images that wait for the next message. */
export function useAttachments() {
  const [images, setImages] = useState([]);
  const [problem, setProblem] = useState("");

  async function add(files) {
    setProblem("");
    for (const file of files) {
      try {
        const image = await read(file);
        setImages((earlier) => [...earlier, image]);
      } catch (error) {
        setProblem(`${file.name} ${error.message}`);
      }
    }
  }

  return {
    images,
    problem,
    add,
    refuse: setProblem,
    remove: (image) => setImages((earlier) => earlier.filter((one) => one !== image)),
    clear() {
      setImages([]);
      setProblem("");
    },
  };
}

async function read(file) {
  if (!TYPES.includes(file.type)) throw new Error("is not supported: convert it to PNG, JPEG, WebP or GIF");
  if (file.size > MOST_MIB * 2 ** 20) throw new Error(`is larger than ${MOST_MIB} MiB: scale it down`);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, url: reader.result });
    reader.onerror = () => reject(new Error("cannot be read: attach it again"));
    reader.readAsDataURL(file);
  });
}

export function AttachButton({ onFiles }) {
  const picker = useRef();
  function take({ target }) {
    onFiles([...target.files]);
    target.value = ""; // so that the same file can be picked again
  }
  return html`
    <input ref=${picker} type="file" accept=${TYPES.join()} multiple hidden onChange=${take} />
    <button type="button" aria-label="Attach images" onClick=${() => picker.current.click()}>Attach</button>
  `;
}

/** With `onRemove`, each has a button for that. */
export function Thumbnails({ images, onRemove }) {
  if (images.length === 0) return null;
  return html`<ul class="thumbnails" aria-label="Images">
    ${images.map(
      (image) =>
        html`<li>
          ${image.url
            ? html`<img src=${image.url} alt=${image.name} title=${image.name} />`
            : html`<span class="quiet-text">${image.name} was too large to outlive the reload, and is left out</span>`}
          ${onRemove &&
          html`<button type="button" aria-label="Remove ${image.name}" onClick=${() => onRemove(image)}>×</button>`}
        </li>`,
    )}
  </ul>`;
}
