// Saved results of `layerline bench`, side by side.

import { getJson } from "../api.js";
import { html, useEffect, useState } from "../libraries.js";
import { Command, Notice, Panel, Select } from "../widgets.js";
import { Chart } from "./chart.js";
import { CONDITIONS, FIGURES, latest, mostComparable, valuesOf } from "./comparison.js";
import { Table } from "./table.js";

export function BenchmarksPage({ isLive }) {
  const [saved, setSaved] = useState(null);
  const [problem, setProblem] = useState("");

  async function load() {
    try {
      setSaved(await getJson("dashboard/benchmarks"));
      setProblem("");
    } catch (error) {
      setProblem(error.message);
    }
  }

  useEffect(() => {
    if (isLive) load();
  }, [isLive]);

  const reload = html`<button onClick=${load}>Reload</button>`;
  return html`<div class="benchmarks">
    ${problem && isLive && html`<${Notice} tone="bad" text="The results were not read: ${problem}.">${reload}<//>`}
    ${saved && (saved.rows.length ? html`<${Results} rows=${saved.rows} reload=${reload} />` : noResults(reload))}
    ${saved?.skipped.map(({ file, problem }) => html`<${Notice} tone="warning" text="Skipped ${file}: ${problem}" />`)}
  </div>`;
}

const noResults = (reload) =>
  html`<${Panel} title="No saved benchmarks" name="empty" tools=${reload}>
    <p class="quiet-text">Measure something on the coordinator's machine, and keep the results:</p>
    <${Command} text="layerline bench MODEL --streams 1,8 --save" />
    <${Command} text="layerline bench MODEL --streams 1,8 --kv-quant q8_0 --save" />
    <p class="quiet-text">
      For another machine's results, copy their files into <code>benchmarks/</code> in the coordinator's cache folder.
    </p>
  <//>`;

function Results({ rows, reload }) {
  const [compared, setCompared] = useState(() => mostComparable(latest(rows)));
  const [shown, setShown] = useState(FIGURES[0]);
  const [filters, setFilters] = useState({});
  const filterable = CONDITIONS.filter(({ key }) => valuesOf(rows, key).length > 1);
  const chosen = rows.filter((row) => filterable.every(({ key }) => !filters[key] || `${row[key]}` === filters[key]));

  const picker = (label, choices, current, onPick) =>
    html`<${Select} label=${label} value=${current.key} options=${choices.map(({ key, title }) => [key, title])}
      onChange=${(picked) => onPick(choices.find(({ key }) => key === picked))} />`;
  const filter = ({ key, title }) =>
    html`<${Select} key=${key} label=${title} value=${filters[key] ?? ""}
      options=${[["", "All"], ...valuesOf(rows, key).map((value) => [`${value}`, value])]}
      onChange=${(value) => setFilters({ ...filters, [key]: value })} />`;

  return html`
    <${Panel} title="Benchmarks" name="comparison" tools=${reload}>
      <div class="controls">
        <div>${picker("Compare", CONDITIONS, compared, setCompared)}${picker("Figure", FIGURES, shown, setShown)}</div>
        <div>${filterable.map(filter)}</div>
      </div>
      ${chosen.length
        ? html`<${Chart} rows=${latest(chosen)} compared=${compared} shown=${shown} />`
        : html`<${Notice} tone="busy" text="No result passes these filters.">
            <button onClick=${() => setFilters({})}>Clear filters</button>
          <//>`}
    <//>
    ${chosen.length > 0 && html`<${Table} rows=${chosen} />`}
  `;
}
