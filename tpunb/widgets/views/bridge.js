// Joins a view to an anywidget model. Only this and the *-widget.js files know about comms.
import { el } from "./dom.js";

const ANSWER_MS = 1500;
const DEAF =
  "The kernel does not answer, so that click did nothing. It is gone, or it is an ipykernel 6 " +
  "that is running a cell. The TPU sidebar works without it.";

export function tell(model, action, details = {}) {
  model.send({ ...details, action });
}

// A kernel that cannot hear a click would act on it hours later, so it must answer first.
export function actor(model, container) {
  const notice = el("p", { class: "tpunb-error", role: "alert", hidden: "" }, DEAF);
  const setDeaf = (isDeaf) => {
    notice.hidden = !isDeaf;
    container.classList.toggle("tpunb-deaf", isDeaf);
  };
  container.append(notice);
  return (action, details) => {
    const number = Math.random();
    let isLate = false;
    const timer = setTimeout(() => setDeaf((isLate = true)), ANSWER_MS);
    const hear = ({ pong }) => {
      if (pong !== number) return;
      model.off("msg:custom", hear);
      clearTimeout(timer);
      setDeaf(false);
      if (!isLate) tell(model, action, details);
    };
    model.on("msg:custom", hear);
    tell(model, "ping", { number });
  };
}

// Python stops polling when the last view has gone.
export function announce(model) {
  const view = Math.random().toString(36);
  tell(model, "shown", { view });
  return () => tell(model, "removed", { view });
}

// Jupyter forgets which output to update when its page is reloaded, so the still is put there here.
export function greet(model) {
  model.on("msg:custom", ({ still }) => {
    for (const { outputs } of (still && model.widget_manager?.context?.model.cells) || []) {
      for (let n = 0; n < outputs?.length; n++) {
        const { metadata, data, output_type } = outputs.get(n).toJSON();
        const isOurs = metadata?.tpunb_still === model.get("still_id");
        if (isOurs && Object.keys(still).some((kind) => still[kind] !== data[kind]))
          outputs.set(n, { output_type, metadata, data: still });
      }
    }
  });
  tell(model, "reloaded");
}

// For a view that is drawn from the model's `data` alone.
export function dataWidget(create) {
  return {
    initialize: ({ model }) => greet(model),
    render({ model, el: container }) {
      const view = create(model, actor(model, container));
      const update = () => view.update(model.get("data"));
      container.append(view.node);
      model.on("change:data", update);
      update();
      const retract = announce(model);
      return () => {
        view.dispose?.();
        retract();
      };
    },
  };
}
