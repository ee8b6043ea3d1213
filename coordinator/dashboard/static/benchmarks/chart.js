// Bars for results that differ in one condition alone.

import { figure } from "../format.js";
import { html } from "../libraries.js";
import { Bar, series } from "../widgets.js";
import { CONDITIONS, comparisons, valuesOf } from "./comparison.js";

export function Chart({ rows, compared, shown }) {
  const others = CONDITIONS.filter((condition) => condition !== compared);
  const varying = others.filter(({ key }) => valuesOf(rows, key).length > 1);
  const shared = others.filter((condition) => !varying.includes(condition));
  const words = (conditions, row) => conditions.map(({ key, phrase }) => phrase(row[key])).join(" · ");
  const groups = comparisons(rows, compared, shown);
  const values = valuesOf(rows, compared.key);
  const longest = rows.reduce((most, row) => Math.max(most, row[shown.key]), 0);
  const namesDevices = groups.some((group) => valuesOf(group, "device").length > 1);
  const nameLetters = Math.max(namesDevices ? 24 : 0, ...values.map((value) => compared.phrase(value).length));

  const bar = (row, index, group) =>
    html`<li class=${series(values.indexOf(row[compared.key]))}>
      <span class="name">
        ${compared.phrase(row[compared.key])}
        ${namesDevices && html`<small>${row.device}</small>`}
      </span>
      <${Bar} shares=${[row[shown.key] / longest || 0]} />
      <b>${figure(row[shown.key])}</b>
      <span class="ratio">${index ? ratio(row[shown.key], group[0][shown.key]) : group.length > 1 && "best"}</span>
    </li>`;

  return html`
    <p class="caption">
      <b>${shown.title}, in ${shown.unit}.</b> ${shown.isDelay ? "Shorter" : "Longer"} bars are better, and all have one
      scale. ${shared.length > 0 && ` In common: ${words(shared, rows[0])}.`}
      ${groups[0].length === 1 && ` No two results differ only in ${compared.title.toLowerCase()}.`}
    </p>
    <div class="groups" style=${{ "--name-width": `${nameLetters + 1}ch` }}>
      ${groups.map(
        (group) =>
          html`<figure>
            ${varying.length > 0 && html`<figcaption>${words(varying, group[0])}</figcaption>`}
            <ol>${group.map(bar)}</ol>
          </figure>`,
      )}
    </div>
  `;
}

const ratio = (value, best) => (best ? `${(value / best).toFixed(2)}×` : "");
