// The frames that a monitor has been sent, and what is worked out from them.

const MOST_FRAMES = 3600;
const MOST_VALUES = 8e6;

export class Series {
  layout = null;
  chips = [];
  frames = [];
  cells = new Map();
  gaps = [];
  findings = [];

  add(update) {
    Object.assign(this, { problem: update.problem, gone: this.gone || update.gone });
    if (update.layout) {
      this.layout = update.layout;
      this.chips = update.layout.chips.map(([number, host, slice, ...coords], column) => ({
        number,
        host,
        slice,
        coords,
        column,
      }));
    }
    if (!this.layout || !update.times) return;
    Object.assign(this, { gaps: update.gaps, findings: update.findings, state: update.state });
    const bytes = Uint8Array.from(atob(update.values), (letter) => letter.charCodeAt(0));
    const values = new Float32Array(bytes.buffer);
    const width = this.chips.length * this.layout.metrics.length;
    const added = update.times.map((time, row) => ({
      time,
      values: values.slice(row * width, (row + 1) * width),
      spreads: [],
    }));
    // A backfill overlaps what is here already.
    const before = this.frames.filter((frame) => !(frame.time >= update.times[0]));
    const after = this.frames.filter((frame) => frame.time > update.times.at(-1));
    this.frames = [...before, ...added, ...after].slice(
      -Math.min(MOST_FRAMES, MOST_VALUES / width),
    );
    for (const cell of update.cells) this.cells.set(cell.start, cell);
    for (const [start, cell] of this.cells) {
      if (cell.end && cell.end < this.frames[0]?.time) this.cells.delete(start);
    }
  }

  metricNumber(name) {
    return this.layout.metrics.findIndex((metric) => metric.name === name);
  }

  // In words, or nothing if the cell logs no step.
  stepRate() {
    const metric = this.layout ? this.metricNumber("steps_per_second") : -1;
    const rate = metric < 0 ? NaN : this.latest(metric)[0];
    return Number.isNaN(rate) ? "" : `${+rate.toPrecision(3)} steps/s`;
  }

  row(frame, metric) {
    return frame.values.subarray(metric * this.chips.length, (metric + 1) * this.chips.length);
  }

  latest(metric) {
    const frame = this.frames.at(-1);
    return frame ? this.row(frame, metric) : this.chips.map(() => NaN);
  }

  // The lowest, median and highest known value of a frame.
  spread(frame, metric) {
    if (!frame.spreads[metric]) {
      const known = this.row(frame, metric).filter(Number.isFinite).sort();
      frame.spreads[metric] = [known[0], known[known.length >> 1], known.at(-1)];
    }
    return frame.spreads[metric];
  }

  within(seconds) {
    const since = this.frames.at(-1)?.time - seconds;
    return this.frames.filter((frame) => frame.time >= since);
  }

  // The top of the colour scale and of the plot.
  ceiling(metric, frames) {
    const { name, unit } = this.layout.metrics[metric];
    const capacity = name === "hbm_used" ? this.metricNumber("hbm_total") : metric;
    const highest = frames.flatMap((frame) =>
      [metric, capacity].map((n) => this.spread(frame, n)[2] ?? 0),
    );
    return Math.max({ bytes: 1024, "steps/s": 0.1 }[unit] ?? 100, ...highest);
  }

  // The chips that have lately been far from the median, farthest first.
  outliers(metric, ceiling, most) {
    const frames = this.frames.slice(-15);
    const distance = (chip) =>
      Math.abs(
        frames.reduce(
          (sum, frame) =>
            sum + (this.row(frame, metric)[chip.column] - this.spread(frame, metric)[1] || 0),
          0,
        ),
      ) / frames.length;
    return this.chips
      .map((chip) => [distance(chip), chip])
      .filter(([far]) => far > 0.15 * ceiling)
      .sort((a, b) => b[0] - a[0])
      .slice(0, most)
      .map(([, chip]) => chip);
  }

  reason(metric, host) {
    const { name } = this.layout.metrics[metric];
    return this.gaps.find((gap) => gap.metric === name && gap.hosts.includes(host))?.reason;
  }

  describe(chip) {
    const place = chip.coords.slice(0, this.layout.dimensions).join(", ");
    const slice = this.layout.slices > 1 ? ` · slice ${chip.slice}` : "";
    return `chip ${chip.number} · host ${chip.host}${slice} · (${place})`;
  }
}
