import { Hibernated, request } from "./api";
import { button, el, whenChanged } from "./views";

const LIMITS = [
  ["budget", "Budget, $", "none"],
  ["max_time", "Time limit", "none"],
  ["price", "Chip-hour, $", "list price"],
];

/** The sessions that wait in a store, each with Wake and Delete. */
export class HibernatedList {
  readonly node: HTMLElement = el("div", { class: "tpunb-slices" });
  private sessions: Hibernated[] = [];
  private deleting: string | null = null;
  private typed = new Map<string, Record<string, string>>(); // the limits that were changed
  private rows = new Map<string, HTMLElement>();

  async refresh(): Promise<void> {
    this.sessions = await request<Hibernated[]>("hibernated");
    this.draw();
  }

  private draw(): void {
    this.node.hidden = !this.sessions.length;
    // Each row keeps its node, so that a field stays in focus while the age above it changes.
    const ids = this.sessions.map(({ id }) => id);
    for (const id of this.rows.keys()) if (!ids.includes(id)) this.forget(id);
    const rows = this.sessions.map((session) => this.row(session));
    whenChanged(this.node, ids, () => rows);
  }

  private forget(id: string): void {
    this.rows.delete(id);
    this.typed.delete(id);
  }

  private row(session: Hibernated): HTMLElement {
    const { id, name, shape, cluster, saved, unsaved, env_names, limits, error, working } = session;
    const row =
      this.rows.get(id) ??
      el(
        "section",
        { class: "tpunb-slice tpunb-card", "aria-label": "Hibernated session" },
        el("div"),
        el("div", { class: "tpunb-limits" }),
        el("div", { class: "tpunb-row" }),
      );
    this.rows.set(id, row);
    const [summary, fields, actions] = row.children;
    const state = unsaved ? "hibernated, in part" : "hibernated";
    whenChanged(summary, session, () => [
      el(
        "header",
        {},
        el("strong", {}, shape),
        el("span", { class: "tpunb-state", "data-state": state }, state),
        el("small", {}, name),
      ),
      el("p", {}, `On ${cluster}: ${saved}.`),
      unsaved && el("pre", { class: "tpunb-finding" }, unsaved),
      env_names.length > 0 && el("p", {}, `Afterwards, give it --env ${env_names.join(", ")}.`),
      error && el("pre", { class: "tpunb-error", role: "alert" }, error),
    ]);
    whenChanged(fields, limits, () => this.fields(session));
    whenChanged(actions, [working, this.deleting === id], () => this.actions(session));
    return row;
  }

  private fields({ id, limits }: Hibernated): HTMLElement[] {
    return LIMITS.map(([key, label, placeholder]) => {
      const oninput = (event: Event) => {
        const { value } = event.target as HTMLInputElement;
        this.typed.set(id, { ...this.typed.get(id), [key]: value });
      };
      return el("label", {}, label, el("input", { value: limits[key], placeholder, oninput }));
    });
  }

  private actions({ id, working }: Hibernated): HTMLElement[] {
    const ask = (about: string | null) => () => {
      this.deleting = about;
      this.draw();
    };
    const act = (action: string) => async () => {
      this.deleting = null;
      await request(`hibernated/${id}/${action}`, { limits: this.typed.get(id) ?? {} });
      await this.refresh();
    };
    if (working)
      return [el("small", { role: "status" }, working === "wake" ? "Waking…" : "Deleting…")];
    if (this.deleting !== id) return [button("Wake", act("wake")), button("Delete", ask(id))];
    return [
      el("span", {}, "Delete the session? Only its named saves stay."),
      button("Cancel", ask(null)),
      button("Yes, delete", act("delete"), { class: "tpunb-danger" }),
    ];
  }
}
