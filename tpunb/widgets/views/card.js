// A held slice, and the stages of reserving or restarting one.
import { button, el, setText, whenChanged } from "./dom.js";
import { counted, duration } from "./format.js";

const ASKING_MS = 20_000;
const QUESTIONS = {
  restart: "Restart the kernels? Variables are kept; a running cell is stopped.",
  release: "Release the slice? Its variables and files are lost.",
};

export function createProgress() {
  const stages = el("ol", { class: "tpunb-stages" });
  const outcome = el("pre", { role: "status", hidden: "" });
  const error = el("pre", { class: "tpunb-error", role: "alert", hidden: "" });
  const row = ({ name, detail, seconds }, n, all) => {
    const isLast = n === all.length - 1;
    return el(
      "li",
      {},
      el("span", {}, `${isLast ? "…" : "✓"} ${name}`),
      el("span", {}, `${seconds.toFixed(1)} s`),
      el("small", {}, isLast && detail),
    );
  };
  return {
    node: el("div", { class: "tpunb-progress" }, stages, outcome, error),
    update(data) {
      whenChanged(stages, data.stages, () => (data.stages ?? []).map(row));
      setText(outcome, data.outcome);
      setText(error, data.error);
    },
  };
}

// `more` gives further [label, action] buttons, which need no confirming.
export function createCard({ act, more = () => [] }) {
  const [summary, actions] = [el("div"), el("div", { class: "tpunb-row" })];
  const node = el("section", { class: "tpunb-card", "aria-label": "Held slice" }, summary, actions);
  let [card, working, asking] = [null, null, null];
  let withdrawal;

  const withdraw = () => {
    asking = null;
    draw();
  };
  const ask = (action) => () => {
    asking = action;
    clearTimeout(withdrawal);
    if (action) withdrawal = setTimeout(withdraw, ASKING_MS);
    draw();
    actions.querySelector("button")?.focus();
  };

  function drawSummary() {
    const shown = card.shown_state ?? card.state;
    const state = el("span", { class: "tpunb-state", "data-state": shown }, shown);
    const facts = [
      ["Cluster", card.cluster],
      card.chips && [
        "Size",
        `${counted(card.chips, "chip")}${card.hosts ? `, ${counted(card.hosts, "host")}` : ""}`,
      ],
      card.store && ["When idle", "hibernates"],
      ...(card.facts ?? []),
      card.held_s != null && ["Held for", duration(card.held_s)],
      ...(card.cost ?? []),
      card.idle_left_s != null && ["Idle time left", duration(card.idle_left_s)],
    ];
    return [
      el(
        "header",
        {},
        el("strong", {}, card.shape),
        card.emulated && el("span", { class: "tpunb-tag" }, "emulated"),
        card.is_default && el("span", { class: "tpunb-tag" }, "default"),
        card.gpu && el("span", { class: "tpunb-tag" }, card.gpu),
        state,
        el("small", {}, card.name),
      ),
      el(
        "dl",
        {},
        facts
          .filter(Boolean)
          .map(([term, value]) => el("div", {}, el("dt", {}, term), el("dd", {}, value))),
      ),
      card.caveat && el("p", { class: "tpunb-finding" }, card.caveat),
      card.limit_warning && el("p", { class: "tpunb-finding" }, `It ${card.limit_warning}`),
      card.warning && el("p", { class: "tpunb-finding" }, `It ${card.warning}`),
      card.run?.ending &&
        el("p", { class: "tpunb-error" }, `Run ${card.run.id}: ${card.run.ending}`),
      card.run?.error && el("p", { class: "tpunb-error" }, `Run ${card.run.id}: ${card.run.error}`),
      card.problem && el("p", {}, card.problem),
    ];
  }

  function drawActions() {
    if (card.state === "released") return [];
    if (working)
      return [el("small", { role: "status" }, working === "release" ? "Releasing…" : "Working…")];
    if (!asking) {
      return [
        ...more(card).map(([label, action]) => button(label, () => act(action))),
        button("Restart", ask("restart")),
        button("Release", ask("release")),
      ];
    }
    const action = asking;
    const confirm = () => {
      ask(null)();
      act(action);
    };
    return [
      el("span", {}, QUESTIONS[action]),
      button("Cancel", ask(null)),
      button(`Yes, ${action}`, confirm, { class: "tpunb-danger" }),
    ];
  }

  function draw() {
    node.hidden = !card;
    if (!card) return;
    whenChanged(summary, card, drawSummary);
    whenChanged(actions, [card.state === "released", more(card), working, asking], drawActions);
  }

  return {
    node,
    update(data) {
      ({ card, working } = data);
      draw();
    },
  };
}
