import { Hibernated, request } from "./api";
import { button, el, whenChanged } from "./views";

/** The sessions that wait in a store, each with Wake and Delete. */
export class HibernatedList {
  readonly node: HTMLElement = el("div", { class: "tpunb-slices" });
  private sessions: Hibernated[] = [];
  private deleting: string | null = null;

  async refresh(): Promise<void> {
    this.sessions = await request<Hibernated[]>("hibernated");
    this.draw();
  }

  private draw(): void {
    this.node.hidden = !this.sessions.length;
    whenChanged(this.node, [this.sessions, this.deleting], () =>
      this.sessions.map((session) => this.row(session)),
    );
  }

  private row(session: Hibernated): HTMLElement {
    const { name, shape, cluster, saved, error } = session;
    const state = el("span", { class: "tpunb-state" }, "hibernated");
    return el(
      "section",
      { class: "tpunb-slice tpunb-card", "aria-label": "Hibernated session" },
      el("header", {}, el("strong", {}, shape), state, el("small", {}, name)),
      el("p", {}, `On ${cluster}: ${saved}.`),
      error && el("pre", { class: "tpunb-error", role: "alert" }, error),
      el("div", { class: "tpunb-row" }, this.actions(session)),
    );
  }

  private actions({ id, working }: Hibernated): HTMLElement[] {
    const ask = (about: string | null) => () => {
      this.deleting = about;
      this.draw();
    };
    const act = (action: string) => async () => {
      this.deleting = null;
      await request(`hibernated/${id}/${action}`, {});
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
