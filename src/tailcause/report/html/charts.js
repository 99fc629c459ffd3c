// Charts that share one time axis. Names only ever reach the page as text.

const FONT = "12px system-ui, sans-serif";
const GUTTER_PX = 52, AXIS_PX = 24, LANE_PX = 38, LABELS_PX = 18, MIN_VIEW_S = 0.05, MAX_NUMBERS = 20;
const TICKS_S = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900,
  1800, 3600, 7200, 21600, 43200, 86400, 604800];

const DATA = JSON.parse(document.getElementById("data").textContent);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const brief = (value) =>
  value.toLocaleString("en", { maximumSignificantDigits: 3, notation: value >= 1e4 ? "compact" : "standard" });

function element(parent, tag, text = "") {
  const made = parent.appendChild(document.createElement(tag));
  made.textContent = text;
  return made;
}

function clockText(seconds, digits) {
  if (DATA.is_relative) return `${seconds.toFixed(digits)} s`;
  return new Date(Math.round(seconds * 1000)).toISOString().slice(11, digits ? 20 + digits : 19);
}

// The numbers of the bins that can be seen between two times.
function binsIn(edges, [from, to]) {
  const bins = [];
  for (let bin = 0; bin < edges.length - 1; bin++) {
    if (edges[bin + 1] > from && edges[bin] < to) bins.push(bin);
  }
  return bins;
}

class Stack {
  constructor(root, onPick) {
    Object.assign(this, { root, onPick, plots: [], box: root.querySelector(".charts") });
    for (const button of root.querySelectorAll("[data-zoom]")) {
      button.onclick = () => {
        if (button.dataset.zoom === "reset") return this.zoom(this.home);
        const [from, to] = this.view, half = ((to - from) * button.dataset.zoom) / 2;
        this.zoom([(from + to) / 2 - half, (from + to) / 2 + half]);
      };
    }
  }

  clear(edges, home) {
    for (const plot of this.plots.splice(0)) plot.destroy();
    this.box.replaceChildren();
    Object.assign(this, { edges, home });
    if (edges) this.zoom(home);
  }

  zoom([from, to]) {
    if (to - from < MIN_VIEW_S) [from, to] = [(from + to - MIN_VIEW_S) / 2, (from + to + MIN_VIEW_S) / 2];
    // A hang may last beyond the last span.
    const first = this.edges[0], last = Math.max(this.edges.at(-1), this.home[1]);
    this.view = [Math.max(from, first), Math.min(to, last)];
    this.bins = binsIn(this.edges, this.view);
    this.root.dataset.view = this.view.join(" ");
    for (const plot of this.plots) plot.setScale("x", { min: this.view[0], max: this.view[1] });
  }

  // Every bin gets a pixel or more, so a spike stays visible however far out the view is.
  columns(plot, visit) {
    for (const bin of this.bins) {
      const left = plot.valToPos(this.edges[bin], "x", true);
      visit(bin, left, Math.max(plot.valToPos(this.edges[bin + 1], "x", true), left + uPlot.pxRatio));
    }
  }

  envelope({ title, unit, low, high }, marks, { height, isLatency = false, mayBeLog = false }) {
    const seen = high.filter((value) => value > 0).sort((a, b) => a - b);
    const isLog = mayBeLog && seen.at(-1) > 40 * seen[seen.length >> 1];
    const least = isLog ? 10 ** Math.floor(Math.log10(seen[0])) : 0;
    const paths = (plot) => {
      const stroke = new Path2D(), fill = new Path2D();
      const y = (value) => plot.valToPos(Math.max(value, least), "y", true);
      let before;
      this.columns(plot, (bin, left, right) => {
        if (high[bin] === null) return;
        // Rises from the last value even across a gap, or a lone spike would be a mere dot.
        const top = y(high[bin]);
        stroke.moveTo(left, before ?? top);
        before = top;
        stroke.lineTo(left, top);
        stroke.lineTo(right, top);
        fill.rect(left, top, right - left, y(low[bin]) - top);
      });
      return { stroke, fill };
    };
    const range = () => {
      const most = this.bins.reduce((most, bin) => Math.max(most, high[bin] ?? 0), 0) || 1;
      return isLog ? [least, Math.max(most * 1.3, least * 10)] : [0, most * 1.08];
    };
    const read = (bin) => high[bin] == null ? (isLatency ? "no span" : "no sample")
      : `${low[bin] < high[bin] ? `${brief(low[bin])} to ` : ""}${brief(high[bin])} ${unit}`;
    const heading = `${isLatency ? "Latency of " : ""}${title} (${unit}${isLog ? ", log scale" : ""})`;
    this.add(heading, height, marks, read, {
      values: high, paths, isNumbered: isLatency, scale: { range, distr: isLog ? 3 : 1 },
    });
  }

  // One labelled lane for each state, which needs no colours to be told apart.
  states({ comm, tid, lanes }, marks) {
    const near = binsIn(this.edges, this.home);
    const shown = lanes.filter(([, shares]) => near.some((bin) => shares[bin] >= 10));
    const draw = (plot) => {
      const { ctx, bbox } = plot, px = uPlot.pxRatio, step = bbox.height / shown.length;
      shown.forEach(([text, shares], lane) => {
        const floor = bbox.top + (lane + 1) * step, full = step - 18 * px, area = new Path2D();
        ctx.fillStyle = colour("rule");
        ctx.fillRect(bbox.left, floor - px, bbox.width, px);
        this.columns(plot, (bin, left, right) => {
          [left, right] = [Math.max(left, bbox.left), Math.min(right, bbox.left + bbox.width)];
          area.rect(left, floor, right - left, (-full * shares[bin]) / 100);
        });
        ctx.fillStyle = colour("line");
        ctx.fill(area);
        ctx.fillStyle = colour("ink");
        ctx.fillText(text, bbox.left + 4 * px, floor - step + 13 * px);
      });
    };
    const read = (bin) => {
      const [text, shares] = lanes.reduce((a, b) => (b[1][bin] > a[1][bin] ? b : a));
      return shares[bin] == null ? "not recorded" : `${shares[bin]}% ${text}`;
    };
    if (!shown.length) return;
    this.add(`Thread ${comm} (${tid}): share of time in each state`, shown.length * LANE_PX, marks, read, {
      values: shown[0][1], paths: () => null, scale: { range: [0, 1] }, draw,
    });
  }

  add(title, height, marks, read, { values, paths, scale, draw, isNumbered }) {
    const figure = element(this.box, "figure"), caption = element(figure, "figcaption");
    element(caption, "b", title);
    const readout = element(caption, "span"), top = isNumbered ? LABELS_PX : 6;
    const axis = { font: FONT, stroke: colour("soft"), ticks: { show: false }, grid: { stroke: colour("rule"), width: 1 } };
    const painter = (paint) => (plot) => {
      plot.ctx.save();
      Object.assign(plot.ctx, { font: FONT.replace("12", 12 * uPlot.pxRatio), textAlign: "left", textBaseline: "alphabetic" });
      paint(plot);
      plot.ctx.restore();
    };
    const markAt = (plot, left) => marks.find(({ at, number }) =>
      number && left >= plot.valToPos(at[0], "x") - 4 && left <= plot.valToPos(at[1], "x") + 4);
    const plot = new uPlot({
      width: this.box.clientWidth, height: height + top + AXIS_PX, padding: [top, 28, 0, 0],
      legend: { show: false },
      cursor: {
        y: false, points: { show: false }, drag: { setScale: false, dist: 4 },
        sync: { key: this.root.id, filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
        bind: { dblclick: () => () => this.zoom(this.home) },
      },
      scales: { x: { time: false, min: this.view[0], max: this.view[1] }, y: scale },
      series: [{}, { paths, stroke: colour("line"), fill: colour("band"), width: 1, points: { show: false } }],
      axes: [
        { ...axis, size: AXIS_PX, space: 90, incrs: TICKS_S,
          values: (_, ticks, _axis, _space, step) => ticks.map((t) => clockText(t, step < 0.1 ? 2 : +(step < 1))) },
        { ...axis, size: GUTTER_PX, space: 20, grid: { ...axis.grid, show: !draw && scale.distr !== 3 },
          values: (_, ticks) => ticks.map((value) => (draw || value === null ? "" : brief(value))) },
      ],
      hooks: {
        drawClear: [painter((plot) => this.shade(plot, marks, isNumbered))],
        draw: draw ? [painter(draw)] : [],
        setSelect: [(plot) => {
          const { left, width } = plot.select;
          if (width > 0) this.zoom([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
          plot.setSelect({ left: 0, width: 0 }, false);
        }],
        setCursor: [(plot) => {
          const { left } = plot.cursor, t = plot.posToVal(left, "x"), mark = markAt(plot, left);
          const bin = this.edges.findLastIndex((edge) => edge <= t);
          const about = mark && this.onPick ? ` · incident ${mark.number}: ${mark.text}` : "";
          readout.textContent = left >= 0 ? `${clockText(t, 2)} · ${read(bin)}${about}` : "";
          plot.over.style.cursor = about ? "pointer" : "";
        }],
      },
    }, [this.edges, [...values, null]], figure);
    plot.over.onclick = ({ offsetX }) => {
      const mark = markAt(plot, offsetX);
      if (mark) this.onPick?.(mark.number);
    };
    this.plots.push(plot);
  }

  // Marks come worst first, so the worst get their numbers where there is no room for all.
  shade(plot, marks, isNumbered) {
    const { ctx, bbox } = plot, px = uPlot.pxRatio, taken = [];
    const inView = marks.filter(({ at }) => at[1] >= this.view[0] && at[0] <= this.view[1]);
    for (const [place, { at, number }] of inView.entries()) {
      const left = Math.max(plot.valToPos(at[0], "x", true), bbox.left);
      const right = Math.min(plot.valToPos(at[1], "x", true), bbox.left + bbox.width);
      const width = Math.max(right - left, 2 * px), middle = left + width / 2;
      ctx.fillStyle = colour("shade");
      ctx.fillRect(left, bbox.top, width, bbox.height);
      ctx.fillStyle = colour("mark");
      ctx.fillRect(left, bbox.top - 3 * px, width, 3 * px);
      const hasRoom = taken.every((other) => Math.abs(other - middle) > 26 * px);
      if (isNumbered && number && place < MAX_NUMBERS && hasRoom) {
        taken.push(middle);
        ctx.textAlign = "center";
        ctx.fillText(number, middle, bbox.top - 6 * px);
      }
    }
  }
}
