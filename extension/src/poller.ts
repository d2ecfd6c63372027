import { Widget } from "@lumino/widgets";

import { settings } from "./api";

/** Repeats `work` while it is on and the browser's tab is visible. Calls never overlap. */
export class Poller {
  private timer = 0;
  private isOn = false;
  private isBusy = false;

  constructor(private work: () => Promise<void>) {}

  start(): void {
    this.isOn = true;
    document.addEventListener("visibilitychange", this.now);
    void this.now();
  }

  stop(): void {
    this.isOn = false;
    document.removeEventListener("visibilitychange", this.now);
    clearTimeout(this.timer);
  }

  now = async (): Promise<void> => {
    clearTimeout(this.timer);
    if (!this.isOn || this.isBusy || document.hidden) return;
    this.isBusy = true;
    try {
      await this.work();
    } catch (error) {
      console.warn("tpunb:", error); // Lab itself says when the server is gone
    }
    this.isBusy = false;
    this.timer = window.setTimeout(this.now, 1000 * settings.refreshSeconds);
  };
}

/** A panel that polls only while it can be seen. */
export abstract class PollingPanel extends Widget {
  protected poller = new Poller(() => (this.isVisible ? this.poll() : Promise.resolve()));

  constructor() {
    super();
    this.addClass("tpunb-lab");
  }

  protected abstract poll(): Promise<void>;

  protected onAfterAttach(): void {
    this.poller.start();
  }

  protected onAfterShow(): void {
    void this.poller.now();
  }

  protected onBeforeDetach(): void {
    this.poller.stop();
  }
}
