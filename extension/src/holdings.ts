import { Notification } from "@jupyterlab/apputils";
import { Signal } from "@lumino/signaling";

import { request, RunRow, SliceCard } from "./api";
import { Poller } from "./poller";
import { duration } from "./views";

const TOLD = "tpunb:endings-told";

/** The user's slices. The status bar and the warnings need them even when no panel is open. */
export class Holdings {
  cards: SliceCard[] = [];
  readonly changed = new Signal<this, void>(this);
  readonly poller = new Poller(() => this.refresh());
  private warnings = new Map<string, string>();
  private toldOfEndings = new Set<string>();

  constructor(private openRun: (id: string) => void) {}

  async act(id: string, action: string, details: object = {}): Promise<void> {
    await request(`slices/${id}/${action}`, details);
    await this.poller.now();
  }

  private async refresh(): Promise<void> {
    this.cards = await request<SliceCard[]>("slices");
    for (const card of this.cards) {
      const isOneOfSeveral = this.cards.some(
        (other) => other !== card && other.chips && other.notebook === card.notebook,
      );
      card.is_default = isOneOfSeveral && card.default_of?.includes(card.notebook ?? "");
    }
    this.warn();
    this.changed.emit();
    this.tellOfEndings().catch(console.warn);
  }

  /** Once in this browser for each, since the slice may have gone while it was closed. */
  private async tellOfEndings(): Promise<void> {
    const told: string[] = JSON.parse(localStorage.getItem(TOLD) ?? "[]");
    const runs = (await request<RunRow[]>("runs")).filter((run) => run.ending);
    const keyOf = (run: RunRow) => `${run.id} ${run.ending}`;
    for (const run of runs.filter((run) => !told.includes(keyOf(run)))) {
      if (this.toldOfEndings.has(keyOf(run))) continue;
      this.toldOfEndings.add(keyOf(run));
      const actions = [{ label: "Open the run", callback: () => this.openRun(run.id) }];
      const lines = run.ending.split("\n").map((line) => line.trim());
      const text = lines.length > 1 ? lines.slice(1).join(" ") : lines[0];
      Notification.error(`Run ${run.id} on ${run.session}: ${text}`, { autoClose: false, actions });
      localStorage.setItem(TOLD, JSON.stringify([...told, ...this.toldOfEndings].slice(-100)));
    }
  }

  private warn(): void {
    const due = new Map<string, () => string>();
    for (const card of this.cards) {
      const { id, name, state, is_expiring, idle_left_s, store, run, limit_warning, warning } =
        card;
      const offer = (label: string, action: string) => ({
        autoClose: false as const,
        actions: [{ label, callback: () => void this.act(id, action) }],
      });
      if (state === "host lost") {
        due.set(`${id} lost`, () =>
          Notification.error(
            `The slice ${name} lost a host, and is still held.`,
            offer("Restart", "restart"),
          ),
        );
      }
      if (run) {
        const actions = [{ label: "Open the run", callback: () => this.openRun(run.id) }];
        const failure = run.outcome === "failed" ? [`It failed with ${run.error}`] : [];
        for (const text of [...run.alerts, ...failure]) {
          const said = `Run ${run.id} on ${name}: ${text}`;
          due.set(said, () => Notification.warning(said, { autoClose: false, actions }));
        }
      }
      if (warning) {
        const text = `The slice ${name} ${warning}`;
        due.set(text, () => Notification.warning(text, { autoClose: false }));
      }
      if (limit_warning) {
        const [text, shown] = [
          `The slice ${name} ${limit_warning}`,
          this.warnings.get(`${id} limit`),
        ];
        if (shown) Notification.update({ id: shown, message: text });
        due.set(`${id} limit`, () => Notification.warning(text, { autoClose: false }));
      }
      if (is_expiring) {
        const text = `The slice ${name} is idle, and will be released in ${duration(idle_left_s)}.${store && !warning ? " Its variables and files are saved first." : ""}`;
        const shown = this.warnings.get(`${id} idle`);
        if (shown) Notification.update({ id: shown, message: text });
        due.set(`${id} idle`, () => Notification.warning(text, offer("Keep it", "extend")));
      }
    }
    for (const [key, shown] of this.warnings) {
      if (due.has(key)) continue;
      Notification.dismiss(shown);
      this.warnings.delete(key);
    }
    for (const [key, show] of due) {
      if (!this.warnings.has(key)) this.warnings.set(key, show());
    }
  }
}
