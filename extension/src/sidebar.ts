import { JupyterFrontEnd } from "@jupyterlab/application";

import { ClusterOffers, request, settings, SliceCard } from "./api";
import { Feed } from "./feed";
import { HibernatedList } from "./hibernated";
import { Holdings } from "./holdings";
import { PollingPanel } from "./poller";
import { RunList } from "./runs";
import { button, createCard, createHeatMap, createProgress, el, panel, whenChanged } from "./views";

type Commands = JupyterFrontEnd["commands"];

class SliceRow {
  readonly node: HTMLElement;
  private card;
  private progress = createProgress();
  private question: HTMLElement = el("div", { hidden: "" });
  private feed;
  private heat;
  private heatButton: HTMLElement;
  private data: SliceCard;

  constructor(
    data: SliceCard,
    private holdings: Holdings,
    commands: Commands,
  ) {
    const { id, name } = (this.data = data);
    const act = (action: string) =>
      action === "open"
        ? commands.execute("docmanager:open", { path: this.data.notebook })
        : holdings.act(id, action);
    const more = () => [
      ...(this.data.notebook ? [["Open notebook", "open"]] : []),
      ["Extend 1 h", "extend"],
      ...(this.data.store ? [["Hibernate", "hibernate"]] : []),
    ];
    this.card = createCard({ act, more });
    this.feed = new Feed(id, true);
    this.heat = createHeatMap(this.feed.series, { largest: 18, room: 110 });
    const onclick = () => commands.execute("tpunb:monitor", { id, name });
    this.heatButton = el(
      "button",
      { type: "button", title: "Open the monitor", hidden: "", onclick },
      this.heat.node,
    );
    this.node = el(
      "div",
      { class: "tpunb-slice" },
      this.card.node,
      this.question,
      this.heatButton,
      this.progress.node,
    );
  }

  update(data: SliceCard): void {
    this.data = data;
    const facts = [data.notebook && ["Notebook", data.notebook]];
    this.card.update({ card: { ...data, facts }, working: data.working });
    this.progress.update(data);
    this.question.hidden = !data.unconfirmed;
    whenChanged(this.question, data.unconfirmed, () => this.askToConfirm(data));
  }

  private askToConfirm({ id, unconfirmed }: SliceCard): HTMLElement[] {
    const hibernate = () => this.holdings.act(id, "hibernate", { confirmed: true });
    return [
      el("pre", { class: "tpunb-finding", role: "alert" }, unconfirmed),
      el(
        "div",
        { class: "tpunb-row" },
        button("Keep the slice", () => this.holdings.act(id, "keep")),
        button("Hibernate without it", hibernate, { class: "tpunb-danger" }),
      ),
    ];
  }

  async drawHeat(): Promise<void> {
    if (!this.data.utilization) return;
    await this.feed.advance();
    const { series } = this.feed;
    if (series.layout) this.heat.draw(0, series.ceiling(0, series.within(60)));
    this.heatButton.hidden = !series.layout;
  }
}

export class Sidebar extends PollingPanel {
  private rows = new Map<string, SliceRow>();
  private list: HTMLElement = el("div", { class: "tpunb-slices" });
  private empty: HTMLElement = el("p", {}, "You hold no slice.");
  private hibernated = new HibernatedList();
  private runs = new RunList((id) => void this.commands.execute("tpunb:run", { id }));
  private clusters: HTMLElement = el("div", { class: "tpunb-slices" });

  constructor(
    private holdings: Holdings,
    private commands: Commands,
  ) {
    super();
    this.addClass("tpunb-sidebar");
    const create = button("New slice", () => commands.execute("tpunb:new-slice"), {
      class: "tpunb-primary tpunb-end",
    });
    const content = panel("");
    content.append(
      el("header", {}, el("strong", {}, "Your slices"), create),
      this.empty,
      this.list,
      this.hibernated.node,
      this.runs.node,
      this.clusters,
    );
    this.node.append(content);
    holdings.changed.connect(() => this.drawSlices());
  }

  protected async poll(): Promise<void> {
    for (const row of this.rows.values()) row.drawHeat().catch(console.warn);
    this.runs.refresh().catch(console.warn);
    this.hibernated.refresh().catch(console.warn);
    const clusters = await request<ClusterOffers[]>("clusters", {
      cluster: settings.defaultCluster,
    });
    const texts = clusters.map((cluster) => [cluster.name, ...describeOffers(cluster)]);
    whenChanged(this.clusters, texts, () =>
      texts.map(([name, ...lines]) =>
        el(
          "section",
          {},
          el("strong", {}, `Free on ${name}`),
          lines.map((line) => el("p", {}, line)),
        ),
      ),
    );
  }

  private drawSlices(): void {
    const { cards } = this.holdings;
    this.empty.hidden = cards.length > 0;
    for (const [id, row] of this.rows) {
      if (cards.some((card) => card.id === id)) continue;
      row.node.remove();
      this.rows.delete(id);
    }
    for (const card of cards) {
      const row = this.rows.get(card.id) ?? new SliceRow(card, this.holdings, this.commands);
      if (!this.rows.has(card.id)) this.list.append(row.node);
      this.rows.set(card.id, row);
      row.update(card);
    }
  }
}

function describeOffers({ offers, emulated, problem }: ClusterOffers): string[] {
  if (problem) return [problem];
  const lines = offers
    .filter((offer) => offer.live || !emulated)
    .map(
      ({ shape, chip, free, live, addable }) =>
        `${shape[0]} ${chip}: ${free} of ${live} free${addable && !emulated ? `, can add ${addable}` : ""}`,
    );
  return lines.length
    ? lines
    : [emulated ? "The emulator adds slices as you ask for them." : "No TPU slices."];
}
