import { ClusterOffers, loadPlotly, request, settings } from "./api";
import { Feed } from "./feed";
import { PollingPanel } from "./poller";
import { createMonitor, createPicker } from "./views";

export class MonitorPanel extends PollingPanel {
  private feed;
  private view;

  constructor(readonly slice: { id: string; name: string }) {
    super();
    this.id = `tpunb-monitor-${slice.id}`;
    Object.assign(this.title, { label: slice.name, closable: true });
    this.feed = new Feed(slice.id, false);
    this.view = createMonitor(this.feed.series, { loadPlotly });
    this.node.append(this.view.node);
    this.disposed.connect(this.view.dispose);
  }

  protected async poll(): Promise<void> {
    await this.feed.advance();
    this.view.refresh(1000 * settings.refreshSeconds);
  }

  protected onCloseRequest(): void {
    this.dispose();
  }
}

export class PickerPanel extends PollingPanel {
  private view;

  constructor(catalog: object, onPick: (source: string) => void) {
    super();
    this.id = "tpunb-picker";
    Object.assign(this.title, { label: "New slice", closable: true });
    const act = (_: string, { line }: { line: string }) => {
      const cluster = settings.defaultCluster.replace(/\s+/g, " ").trim();
      onPick(
        ["%load_ext tpunb", cluster && `%tpu_connect ${cluster}`, line].filter(Boolean).join("\n"),
      );
      this.dispose();
    };
    this.view = createPicker(catalog, { act, verb: "Insert cell" });
    this.disposed.connect(this.view.dispose);
  }

  protected async poll(): Promise<void> {
    const [cluster] = await request<ClusterOffers[]>("clusters", {
      cluster: settings.defaultCluster,
    });
    if (!this.view.node.isConnected) this.node.append(this.view.node);
    this.view.update({ cluster });
  }

  protected onCloseRequest(): void {
    this.dispose();
  }
}
