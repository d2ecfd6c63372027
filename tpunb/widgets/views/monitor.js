// The live monitor. Everything that the user does here stays in the browser.
import { button, el, panel, radio, radioGroup, setText, whenChanged } from "./dom.js";
import { HEAT, quantity } from "./format.js";
import { createHeatMap } from "./heat-map.js";
import { drawTimePlot } from "./time-plot.js";

const SPANS = { "1 min": 60, "10 min": 600, "1 h": 3600 };
const SILENCE_MS = 6000;
const HINT = "Click a chip or a host to see it alone. Shift-click a chip for its host.";

export function createMonitor(series, { loadPlotly, onClose }) {
  const chosen = { metric: 0, span: "1 min", only: null, pointed: null };
  let Plotly = null;
  let heardAt = Date.now();

  const choose = (change) => () => {
    Object.assign(chosen, change);
    draw();
  };
  const isolate = (only) =>
    choose({ only: JSON.stringify(only) === JSON.stringify(chosen.only) ? null : only })();
  const point = (chip) => {
    chosen.pointed = chip;
    drawReadout();
  };

  const [title, state] = [el("strong"), el("span", { class: "tpunb-state" })];
  const rate = el("span", { class: "tpunb-rate" });
  const emulated = el("span", { class: "tpunb-tag", hidden: "" }, "emulated");
  const problem = el("p", { class: "tpunb-error", role: "status", hidden: "" });
  const [metrics, spans] = [
    radioGroup("Metric", "tpunb-tabs"),
    radioGroup("Time span", "tpunb-tabs"),
  ];
  const heat = createHeatMap(series, { onPoint: point, onChoose: isolate });
  const top = el("span");
  const ramp = el("span", { class: "tpunb-ramp" });
  ramp.style.background = `linear-gradient(to right, ${HEAT})`;
  const plot = el("div", {
    class: "tpunb-plot",
    role: "img",
    "aria-label": "The metric over time",
  });
  const showAll = button("Show all chips", choose({ only: null }), { hidden: "" });
  const readout = el("p", { class: "tpunb-readout" });
  const findings = el("div", { class: "tpunb-findings" });
  const node = panel("tpunb-monitor");
  node.append(
    el(
      "header",
      {},
      title,
      emulated,
      state,
      rate,
      onClose && button("Close", onClose, { class: "tpunb-end" }),
    ),
    problem,
    el(
      "div",
      { class: "tpunb-row tpunb-apart" },
      metrics,
      el("div", { class: "tpunb-row" }, showAll, spans),
    ),
    el(
      "div",
      { class: "tpunb-columns" },
      el(
        "div",
        { class: "tpunb-map" },
        heat.node,
        el("div", { class: "tpunb-scale" }, "0", ramp, top),
      ),
      plot,
    ),
    readout,
    findings,
  );

  function isChosen(chip) {
    const { only } = chosen;
    return !only || only.host === chip.host || only.chip === chip.number;
  }

  function draw() {
    drawProblem();
    if (!series.layout) return;
    const { layout } = series;
    setText(title, layout.title);
    setText(rate, series.stepRate());
    emulated.hidden = !layout.emulated;
    showAll.hidden = !chosen.only;
    whenChanged(metrics, chosen.metric, () =>
      layout.metrics.map(
        (metric, n) =>
          metric.name !== "hbm_total" &&
          radio(metric.name, n === chosen.metric, choose({ metric: n }), {}, metric.title),
      ),
    );
    whenChanged(spans, chosen.span, () =>
      Object.keys(SPANS).map((span) =>
        radio(span, span === chosen.span, choose({ span }), {}, span),
      ),
    );
    whenChanged(findings, series.findings, () => series.findings.map(findingRow));

    const frames = series.within(SPANS[chosen.span]);
    const ceiling = series.ceiling(chosen.metric, frames);
    setText(top, quantity(ceiling, layout.metrics[chosen.metric].unit));
    heat.draw(chosen.metric, ceiling, isChosen);
    drawReadout();
    if (Plotly && frames.length && plot.clientWidth) {
      const isNew = !plot.on;
      const chips = series.chips.filter(isChosen);
      const revision = `${chosen.metric} ${chosen.span}`;
      drawTimePlot(Plotly, plot, series, {
        metric: chosen.metric,
        frames,
        ceiling,
        chips,
        revision,
      });
      if (isNew)
        plot.on(
          "plotly_click",
          ({ points: [{ data }] }) => "meta" in data && isolate({ chip: data.meta }),
        );
    }
  }

  function findingRow({ kind, text, hosts, metric }) {
    const only = hosts.length === 1 ? { host: hosts[0] } : null;
    const show =
      metric &&
      button("Show", choose({ metric: series.metricNumber(metric), only }), { "data-key": kind });
    return el("p", { class: "tpunb-finding" }, el("span", {}, text), show);
  }

  function drawReadout() {
    const { metric, pointed } = chosen;
    const { name, title, unit, meaning } = series.layout.metrics[metric];
    if (!pointed) {
      const gap = series.gaps.find((found) => found.metric === name);
      return setText(
        readout,
        `${meaning} ${gap ? `Hatched chips are unknown: ${gap.reason}.` : HINT}`,
      );
    }
    const value = series.latest(metric)[pointed.column];
    const reason = Number.isNaN(value) && series.reason(metric, pointed.host);
    const total =
      name === "hbm_used" &&
      quantity(series.latest(series.metricNumber("hbm_total"))[pointed.column], unit);
    const detail = reason ? ` (${reason})` : total ? ` of ${total}` : "";
    setText(readout, `${series.describe(pointed)} — ${title}: ${quantity(value, unit)}${detail}`);
  }

  function drawProblem() {
    const silent = !series.gone && Date.now() - heardAt > SILENCE_MS;
    setText(
      problem,
      series.problem ?? (silent ? "No updates are arriving, so what is shown is old." : ""),
    );
    setText(state, series.gone ? "released" : series.state);
    state.dataset.state = state.textContent;
    node.classList.toggle("tpunb-stale", !problem.hidden);
  }

  const watchdog = setInterval(drawProblem, 2000);
  const resizes = new ResizeObserver(() => requestAnimationFrame(draw));
  resizes.observe(plot);
  loadPlotly().then((loaded) => {
    Plotly = loaded;
    draw();
  });
  draw();

  return {
    node,
    // Call after adding to the series.
    refresh(nextWithinMs = 0) {
      heardAt = Date.now() + nextWithinMs;
      if (!document.hidden) draw();
    },
    dispose() {
      clearInterval(watchdog);
      resizes.disconnect();
      Plotly?.purge(plot);
    },
  };
}
