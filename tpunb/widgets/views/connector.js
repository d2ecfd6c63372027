// The known clusters, each a button, and a field for any other.
import { createProgress } from "./card.js";
import { copyLine, el, panel, whenChanged } from "./dom.js";

export function createConnector({ act }) {
  const list = el("div", { class: "tpunb-targets" });
  const address = el("input", { type: "text", placeholder: "http://HEAD:8265", required: "" });
  const onsubmit = (event) => {
    event.preventDefault();
    act("connect", { target: address.value });
  };
  const other = el("form", { class: "tpunb-row", onsubmit }, el("label", {}, "Another ", address), el("button", {}, "Connect"));
  const [progress, line] = [createProgress(), copyLine()];
  const node = panel("tpunb-connector");
  node.append(el("header", {}, el("strong", {}, "Choose a cluster")), list, other, progress.node, line.node);

  const row = ({ name, about }, current) =>
    el(
      "button",
      { type: "button", "data-key": name, "aria-pressed": name === current, onclick: () => act("connect", { target: name }) },
      el("strong", {}, name),
      el("small", {}, about),
    );
  return {
    node,
    update(data) {
      whenChanged(list, [data.targets, data.current], () => data.targets.map((target) => row(target, data.current)));
      progress.update({ ...data, outcome: data.working ? `Connecting to ${data.working}…` : data.outcome });
      line.show(data.current && `%tpu_connect ${data.current}`);
    },
  };
}
