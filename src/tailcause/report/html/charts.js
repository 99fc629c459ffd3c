// Charts that share one time axis. Names only ever reach the page as text.

const FONT = "12px system-ui, sans-serif";
const GUTTER_PX = 52, AXIS_PX = 24, LANE_PX = 38, RIGHT_PX = 28, MIN_VIEW_S = 0.05;
const NUMBER_PX = 24, ROW_PX = 19, MAX_ROWS = 3, MAX_NUMBERS = 20;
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
    const acts = {
      earlier: () => this.pan(-0.5), later: () => this.pan(0.5),
      in: () => this.scale(0.5), out: () => this.scale(2), reset: () => this.zoom(this.home),
    };
    for (const button of root.querySelectorAll("[data-view]")) button.onclick = acts[button.dataset.view];
  }

  clear(edges, home) {
    for (const plot of this.plots.splice(0)) plot.destroy();
    this.box.replaceChildren();
    Object.assign(this, { edges, home, pointed: null });
    if (!edges) return;
    // A hang may last beyond the last span.
    this.limits = [Math.min(edges[0], home[0]), Math.max(edges.at(-1), home[1])];
    this.zoom(home);
  }

  // A view that would pass an end is moved back, and keeps its length.
  zoom([from, to]) {
    const [first, last] = this.limits, length = Math.min(Math.max(to - from, MIN_VIEW_S), last - first);
    const start = Math.max(Math.min((from + to - length) / 2, last - length), first);
    this.view = [start, start + length];
    this.bins = binsIn(this.edges, this.view);
    for (const plot of this.plots) plot.batch(() => plot.setScale("x", { min: this.view[0], max: this.view[1] }));
    this.point(this.pointed);
  }

  scale(times, around) {
    const middle = around ?? (this.view[0] + this.view[1]) / 2;
    this.zoom(this.view.map((t) => middle + (t - middle) * times));
  }

  pan(share, [from, to] = this.view) {
    this.zoom([from + share * (to - from), to + share * (to - from)]);
  }

  // Every chart gives its value at that time, or none for null.
  point(t) {
    this.pointed = t !== null && t >= this.view[0] && t <= this.view[1] ? t : null;
    for (const plot of this.plots) plot.setCursor({ left: this.pointed === null ? -10 : plot.valToPos(t, "x"), top: 1 });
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
    const isLog = mayBeLog && seen.at(-1) > 40 * seen[seen.length >> 4];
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
      values: high, paths, isNumbered: isLatency && this.onPick, scale: { range, distr: isLog ? 3 : 1 },
    });
  }

  // One labelled lane for each state, which needs no colours to be told apart.
  states({ comm, tid, lanes }, marks) {
    const near = binsIn(this.edges, this.home);
    const inMark = binsIn(this.edges, marks[0].at);
    const mean = (shares, bins) => bins.reduce((sum, bin) => sum + shares[bin], 0) / bins.length;
    const shown = lanes.filter(([, shares]) => [near, inMark].some((bins) => mean(shares, bins) >= 2));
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
      values: shown.at(-1)[1], paths: () => null, scale: { range: [0, 1] }, draw,
    });
  }

  add(title, height, marks, read, { values, paths, scale, draw, isNumbered }) {
    const figure = element(this.box, "figure"), caption = element(figure, "figcaption");
    const heading = element(caption, "b");
    for (const piece of title.split(/(?<=\/)/)) heading.append(piece, document.createElement("wbr"));
    figure.ariaLabel = title;
    figure.className = "timeline";
    const readout = element(caption, "output"), strip = element(figure, "div"), top = 6;
    strip.className = "numbers";
    const axis = { font: FONT, stroke: colour("soft"), ticks: { show: false }, grid: { stroke: colour("rule"), width: 1 } };
    const painter = (paint) => (plot) => {
      plot.ctx.save();
      Object.assign(plot.ctx, { font: FONT.replace("12", 12 * uPlot.pxRatio), textAlign: "left", textBaseline: "alphabetic" });
      paint(plot);
      plot.ctx.restore();
    };
    const plot = new uPlot({
      width: this.box.clientWidth, height: height + top + AXIS_PX, padding: [top, RIGHT_PX, 0, 0],
      legend: { show: false },
      // The library follows only a mouse, so the gestures are our own.
      cursor: { y: false, points: { show: false }, drag: { click: () => {} }, bind: Object.fromEntries(
        ["mousedown", "mouseup", "mousemove", "mouseenter", "mouseleave", "dblclick"].map((name) => [name, () => null])) },
      scales: { x: { time: false, min: this.view[0], max: this.view[1] }, y: scale },
      series: [{}, { paths, stroke: colour("line"), fill: colour("band"), width: 1, points: { show: false } }],
      axes: [
        { ...axis, size: AXIS_PX, space: 90, incrs: TICKS_S,
          values: (_, ticks, _axis, _space, step) => ticks.map((t) => clockText(t, step < 0.1 ? 2 : +(step < 1))) },
        { ...axis, size: GUTTER_PX, space: 20, grid: { ...axis.grid, show: !draw && scale.distr !== 3 },
          values: (_, ticks) => ticks.map((value) => (draw || value === null ? "" : brief(value))) },
      ],
      hooks: {
        drawClear: [painter((plot) => this.shade(plot, marks))],
        draw: [...(draw ? [painter(draw)] : []), (plot) => isNumbered && this.number(plot, marks, strip)],
        setScale: [({ scales: { x } }) => { figure.dataset.shown = `${x.min} ${x.max}`; }],
        setCursor: [(plot) => {
          const t = this.pointed, mark = t !== null && this.onPick && markAt(plot, marks, plot.cursor.left);
          const bin = this.edges.findLastIndex((edge) => edge <= t);
          const about = mark ? ` · incident ${mark.number}: ${mark.text}` : "";
          readout.textContent = t === null ? "" : `${clockText(t, 2)} · ${read(bin)}${about}`;
          plot.over.style.cursor = about ? "pointer" : "";
        }],
      },
    }, [this.edges, [...values, null]], figure);
    followPointer(this, plot, figure, marks);
    followKeys(this, plot, figure, marks, values);
    this.plots.push(plot);
  }

  inView(marks) {
    return marks.filter(({ at }) => at[1] >= this.view[0] && at[0] <= this.view[1]);
  }

  // All are filled at once, or the incidents of many ranks would add up to a wall of colour.
  shade(plot, marks) {
    const { ctx, bbox } = plot, px = uPlot.pxRatio, area = new Path2D();
    ctx.fillStyle = colour("mark");
    for (const { at } of this.inView(marks)) {
      const left = Math.max(plot.valToPos(at[0], "x", true), bbox.left);
      const right = Math.min(plot.valToPos(at[1], "x", true), bbox.left + bbox.width);
      area.rect(left, bbox.top, Math.max(right - left, 2 * px), bbox.height);
      ctx.fillRect(left, bbox.top - 3 * px, Math.max(right - left, 2 * px), 3 * px);
    }
    ctx.fillStyle = colour("shade");
    ctx.fill(area);
  }

  // A link as long as each incident, in rows where they overlap. The worst get the room.
  number(plot, marks, strip) {
    const rows = [], whole = plot.bbox.width / uPlot.pxRatio;
    strip.replaceChildren();
    for (const { at, number, text } of this.inView(marks).filter((mark) => mark.number).slice(0, MAX_NUMBERS)) {
      const [from, to] = at.map((t) => Math.min(Math.max(plot.valToPos(t, "x"), 0), whole));
      const width = Math.max(to - from, NUMBER_PX), left = GUTTER_PX + (from + to - width) / 2;
      let row = rows.findIndex((taken) => taken.every(([a, b]) => b <= left || a >= left + width));
      if (row < 0 && rows.length === MAX_ROWS) continue;
      if (row < 0) row = rows.push([]) - 1;
      rows[row].push([left, left + width]);
      const link = Object.assign(element(strip, "a", number), {
        href: `#incident-${number}`, title: `Incident ${number}: ${text}`, tabIndex: -1, draggable: false,
      });
      Object.assign(link.style, { left: `${left}px`, width: `${width}px`, bottom: `${row * ROW_PX}px` });
    }
    // It never shrinks, so that the chart stays under the pointer.
    strip.style.height = `${Math.max(rows.length * ROW_PX, strip.clientHeight)}px`;
  }
}
