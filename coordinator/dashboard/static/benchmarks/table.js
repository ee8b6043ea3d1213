// Every figure of every run, earlier ones included.

import { count, date, figure, plural } from "../format.js";
import { html, useState } from "../libraries.js";
import { Panel } from "../widgets.js";
import { CONDITIONS, FIGURES, order, valuesOf } from "./comparison.js";

const ALWAYS_SHOWN = ["model", "backend", "cache"];
const FIRST_ROWS = 100;

export function Table({ rows }) {
  const [sorting, setSorting] = useState({ key: "time", sign: -1 });
  const [showsAll, setShowsAll] = useState(false);
  const conditions = [...CONDITIONS, { key: "device", title: "Device" }]
    .filter(({ key }) => ALWAYS_SHOWN.includes(key) || valuesOf(rows, key).length > 1)
    .map((column) => ({ ...column, format: typeof rows[0][column.key] === "number" ? count : null }));
  const columns = [
    ...conditions,
    ...FIGURES.map((column) => ({ ...column, format: figure })),
    { key: "time", title: "Measured", format: date },
  ];
  const sorted = [...rows].sort((one, other) => sorting.sign * order(one[sorting.key], other[sorting.key]));

  function heading({ key, title, unit, format, isDelay }) {
    const direction = key === sorting.key ? (sorting.sign > 0 ? "ascending" : "descending") : undefined;
    const bestFirst = (unit && !isDelay) || key === "time" ? -1 : 1;
    return html`<th key=${key} class=${format && "number"} aria-sort=${direction}>
      <button onClick=${() => setSorting({ key, sign: direction ? -sorting.sign : bestFirst })}>
        <span>${title}</span>${unit && html` <small>${unit}</small>`}
      </button>
    </th>`;
  }

  const cells = (row) =>
    columns.map(({ key, format }) => html`<td class=${format && "number"}>${format ? format(row[key]) : row[key]}</td>`);
  const tools = html`<span class="quiet-text">${plural(rows.length, "result")}</span>`;
  return html`<${Panel} title="Every run" name="runs" tools=${tools}>
    <div class="scrolls" tabindex="0">
      <table>
        <thead><tr>${columns.map(heading)}</tr></thead>
        <tbody>${sorted.slice(0, showsAll ? undefined : FIRST_ROWS).map((row) => html`<tr>${cells(row)}</tr>`)}</tbody>
      </table>
    </div>
    ${!showsAll && rows.length > FIRST_ROWS && html`<button onClick=${() => setShowsAll(true)}>Show all</button>`}
  <//>`;
}
