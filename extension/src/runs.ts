import { request, RunRow } from "./api";
import { PollingPanel } from "./poller";
import { createCurves, el, panel, whenChanged } from "./views";

/** The latest runs, whether or not their slices are still held. */
export class RunList {
  readonly node: HTMLElement = el("div", { class: "tpunb-slices", hidden: "" });

  constructor(private open: (id: string) => void) {}

  async refresh(): Promise<void> {
    const runs = await request<RunRow[]>("runs");
    this.node.hidden = !runs.length;
    whenChanged(this.node, runs, () => [
      el("strong", {}, "Runs"),
      ...runs.map((run) => this.row(run)),
    ]);
  }

  private row({ id, session, outcome, started, error, values }: RunRow): HTMLElement {
    const when = new Date(1000 * started).toLocaleString([], {
      weekday: "short",
      hour: "2-digit",
      minute: "2-digit",
    });
    const state = el("span", { class: "tpunb-state", "data-state": outcome }, outcome);
    return el(
      "button",
      { type: "button", class: "tpunb-run", "data-key": id, onclick: () => this.open(id) },
      el("span", { class: "tpunb-row tpunb-apart" }, el("strong", {}, id), state),
      el("small", {}, `${when} on ${session}`),
      (error || values) && el("small", {}, error || values),
    );
  }
}

/** One run's curves, code, output and error. */
export class RunPanel extends PollingPanel {
  private zoom = {};
  private isSettled = false;
  private text: HTMLElement = el("pre");
  private curves = createCurves({
    onZoom: (span: [number, number] | null) => {
      [this.zoom, this.isSettled] = [span ? { from: span[0], to: span[1] } : {}, false];
      void this.poller.now();
    },
  });

  constructor(readonly run: string) {
    super();
    this.id = `tpunb-run-${run}`;
    Object.assign(this.title, { label: `Run ${run}`, closable: true });
    const record = panel("tpunb-record");
    record.append(this.text);
    this.node.append(this.curves.node, record);
    this.disposed.connect(this.curves.dispose);
  }

  protected async poll(): Promise<void> {
    if (this.isSettled) return;
    const { zoom } = this;
    type Answer = {
      text: string;
      is_running?: boolean;
      problem?: string;
      runs: { series: object }[];
    };
    const answer = await request<Answer>(`runs/${this.run}`, zoom);
    this.isSettled = !answer.is_running && !answer.problem && zoom === this.zoom;
    if (this.text.textContent !== answer.text) this.text.textContent = answer.text;
    this.curves.node.hidden = !answer.problem && !Object.keys(answer.runs[0].series).length;
    this.curves.update(answer);
  }

  protected onCloseRequest(): void {
    this.dispose();
  }
}
