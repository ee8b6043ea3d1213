import { html } from "../libraries.js";
import { Notice } from "../widgets.js";
import { Chat } from "./chat.js";
import { Events } from "./events.js";
import { AddWorker } from "./joining.js";
import { Model } from "./pipeline.js";
import { Plots } from "./plots.js";
import { IdleWorkers, Links } from "./workers.js";

export function ClusterPage({ state, isLive }) {
  const { status } = state;
  const policyProblem = `The latest edit of the fleet file was not applied: ${status.policy_problem}`;
  const hasWorkers = status.workers.length > 0; // without any, adding one is the thing to do, and comes first
  const joining = html`<${AddWorker} joining=${state.joining} />`;
  return html`<div class="cluster ${isLive ? "" : "stale"}">
    ${status.policy_problem && html`<${Notice} tone="warning" text=${policyProblem} />`}
    ${status.models.map((model) => html`<${Model} key=${model.name} model=${model} status=${status} />`)}
    ${!hasWorkers && joining}
    <div class="columns">
      <div class="column">
        <${IdleWorkers} status=${status} />
        <${Plots} state=${state} />
        <${Events} events=${state.events} />
      </div>
      <div class="column">
        <${Chat} models=${status.models} isLive=${isLive} />
        ${hasWorkers && joining}
        <${Links} links=${status.links} />
      </div>
    </div>
  </div>`;
}
