import { actor, announce, greet, tell } from "./bridge.js";
import { createMonitor } from "./monitor.js";
import { Series } from "./series.js";

// One copy serves every monitor on the page.
function unpackPlotly(text) {
  return (globalThis.tpunbPlotly ??= (async () => {
    const packed = new Blob([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))]);
    const script = await new Response(
      packed.stream().pipeThrough(new DecompressionStream("gzip")),
    ).text();
    const module = { exports: {} };
    new Function("module", script)(module);
    return module.exports;
  })());
}

export default () => {
  const series = new Series();
  const views = new Set();
  let givePlotly;
  const plotly = new Promise((resolve) => (givePlotly = resolve));

  function receive(update) {
    if (update.still || update.pong) return;
    if (update.plotly) return givePlotly(unpackPlotly(update.plotly));
    series.add(update);
    for (const view of views) view.refresh();
  }

  return {
    initialize({ model }) {
      model.on("msg:custom", receive);
      receive(model.get("data"));
      greet(model);
      if (globalThis.tpunbPlotly || model.get("plotly"))
        givePlotly(unpackPlotly(model.get("plotly")));
      else tell(model, "need plotly");
    },
    render({ model, el }) {
      const act = actor(model, el);
      const view = createMonitor(series, {
        loadPlotly: () => plotly,
        onClose: () => act("close"),
      });
      views.add(view);
      el.append(view.node);
      const retract = announce(model);
      return () => {
        views.delete(view);
        view.dispose();
        view.node.remove();
        retract();
      };
    },
  };
};
