// Joins a view to an anywidget model. Only this and the *-widget.js files know about comms.

export function tell(model, action, details = {}) {
  model.send({ ...details, action });
}

// Python stops polling when the last view has gone.
export function announce(model) {
  const view = Math.random().toString(36);
  tell(model, "shown", { view });
  return () => tell(model, "removed", { view });
}

// For a view that is drawn from the model's `data` alone.
export function dataWidget(create) {
  return {
    initialize: ({ model }) => tell(model, "reloaded"),
    render({ model, el }) {
      const view = create(model, (action, details) => tell(model, action, details));
      const update = () => view.update(model.get("data"));
      el.append(view.node);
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
