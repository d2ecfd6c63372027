import { dataWidget } from "./bridge.js";
import { createCard, createProgress } from "./card.js";
import { panel } from "./dom.js";

export default dataWidget((model, act) => {
  const parts = [createCard({ act }), createProgress()];
  const node = panel("tpunb-held");
  node.append(...parts.map((part) => part.node));
  return { node, update: (data) => parts.forEach((part) => part.update(data)) };
});
