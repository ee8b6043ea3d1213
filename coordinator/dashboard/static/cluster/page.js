import { plural } from "../format.js";
import { html } from "../libraries.js";
import { Notice } from "../widgets.js";
import { Chat } from "./chat.js";
import { Events } from "./events.js";
import { AddWorker } from "./joining.js";
import { Model } from "./pipeline.js";
import { Plots } from "./plots.js";
import { Training } from "./training.js";
import { IdleWorkers, Links } from "./workers.js";

export function ClusterPage({ state, isLive, admin }) {
  const { status } = state;
  const policyProblem = `The latest edit of the fleet file was not applied: ${status.policy_problem}`;
  const hasWorkers = status.workers.length > 0; // without any, adding one is the thing to do, and comes first
  const joining = html`<${AddWorker} joining=${state.joining} adminKey=${admin.key} />`;
  const shown = status.models.filter((model) => state.featured.includes(model.name));
  return html`<div class="cluster ${isLive ? "" : "stale"} ${hasWorkers ? "" : "no-workers"}">
    ${status.policy_problem && html`<${Notice} tone="warning" text=${policyProblem} />`}
    ${status.idle_rules.map((text) => html`<${Notice} tone="warning" text=${text} />`)}
    ${shown.map((model) => html`<${Model} key=${model.name} model=${model} status=${status} />`)}
    ${status.training && html`<${Training} job=${status.training} />`}
    <${OtherModels} shown=${shown.length} all=${status.models.length} />
    ${!hasWorkers && joining}
    <div class="columns">
      <div class="column">
        <${IdleWorkers} status=${status} />
        <${Plots} state=${state} />
        <${Events} events=${state.events} />
      </div>
      <div class="column">
        <${Chat} state=${state} isLive=${isLive} />
        ${hasWorkers && joining}
        <${Links} links=${status.links} />
      </div>
    </div>
  </div>`;
}

function OtherModels({ shown, all }) {
  if (shown > 0 && shown === all) return null;
  const text = all ? `On offer, and not loaded: ${plural(all - shown, shown ? "more model" : "model")}.` : "No model is on offer.";
  return html`<p class="panel other-models">${text} <a href="#models">${all ? "See all models" : "Add one"}</a></p>`;
}
