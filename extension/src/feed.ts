import { MetricsUpdate, request } from "./api";
import { Series } from "./views";

/** One slice's metrics, fetched as what is new since the last time. */
export class Feed {
  readonly series = new Series();
  private since = 0;
  private starts = 0;

  constructor(
    private id: string,
    private latestOnly: boolean,
  ) {}

  async advance(): Promise<void> {
    if (this.isOver) return;
    const { since, starts, latestOnly } = this;
    const update = await request<MetricsUpdate>(`slices/${this.id}/metrics`, {
      since,
      starts,
      latest_only: latestOnly,
    });
    this.series.add(update);
    this.since = update.times?.at(-1) ?? since;
    this.starts = update.starts ?? starts;
    this.isOver = Boolean(update.gone);
  }

  private isOver = false;
}
