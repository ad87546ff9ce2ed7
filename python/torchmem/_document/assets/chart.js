// The timeline. It gives plot.js only the moments that the present zoom can show.

const PHASE_COLORS = ["#5fb4c9", "#c976b4", "#a9b23f"];
const LAYER_COLORS = ["#3f7fd4", "#f0a03c", "#2aa583", "#e5606b", "#9068d0", "#86b8ea", "#a5805f", "#d98cc4"];
const MOST_LABELS = 12;
const MOST_SPANS_DRAWN = 900;
const PIXELS_PER_LABEL = 90;

/** The bands of the stack, bottom first, and the band of each owner. */
function layersOf(view, grouping, depth) {
  const keys = Array.from(view.owners.line, (_, owner) => {
    const name = view.nameOf(grouping, owner);
    return grouping === "module" ? atDepth(name, depth) : name;
  });
  const numbers = new Map([...new Set(keys)].map((key, number) => [key, number]));
  let names = [...CATEGORY_COLORS.keys()].filter((name) => numbers.has(name));
  if (grouping !== "category") {
    const highest = highestLevels(view, keys.map((key) => numbers.get(key)), numbers.size);
    names = [...numbers.keys()].sort((a, b) => highest[numbers.get(b)] - highest[numbers.get(a)]);
    names = names.slice(0, LAYER_COLORS.length);
  }
  const layers = names.map((name, at) => ({
    name,
    color: grouping === "category" ? CATEGORY_COLORS.get(name) : LAYER_COLORS[at],
  }));
  if (numbers.size > names.length) {
    layers.push({ name: `${formatCount(numbers.size - names.length)} more`, color: CATEGORY_COLORS.get("other") });
  }
  const layerOfOwner = keys.map((key) => (names.includes(key) ? names.indexOf(key) : names.length));
  return { layers, layerOfOwner };
}

function highestLevels(view, keyOfOwner, keyCount) {
  const { owner, bytes } = view.changes;
  const levels = new Float64Array(keyCount);
  const highest = new Float64Array(keyCount);
  for (let at = 0; at < owner.length; at++) {
    const key = keyOfOwner[owner[at]];
    highest[key] = Math.max(highest[key], (levels[key] += bytes[at]));
  }
  return highest;
}

/** Of each column of pixels, the moments that are highest, lowest, most reserved and last. */
function visibleMoments(view, xs, [from, to], pixels) {
  const { live_bytes: live, reserved_bytes: reserved } = view.moments;
  const end = countUpTo(xs, to);
  const column = (at) => Math.floor(((xs[at] - from) / (to - from)) * pixels);
  const kept = [];
  let first = Math.max(countUpTo(xs, from) - 1, 0);
  while (first > 0 && xs[first - 1] >= from) first--;
  for (let at = first; first < end; first = at) {
    let [high, low, most] = [first, first, first];
    for (; at < end && column(at) === column(first); at++) {
      if (live[at] > live[high]) high = at;
      if (live[at] < live[low]) low = at;
      if (reserved[at] > reserved[most]) most = at;
    }
    kept.push(...[...new Set([high, low, most, at - 1])].sort((a, b) => a - b));
  }
  return kept;
}

function sizeTicks(top) {
  const power = unitPower(top);
  const unit = 1024 ** power;
  const label = (value) => (value ? `${value} ${UNITS[power]}` : "0");
  return roundTicks(0, top / unit, 6, power ? 0 : 1).map((value) => [value * unit, label(value)]);
}

function everyNth(items, most) {
  const stride = Math.ceil(items.length / most);
  return items.filter((_, at) => at % stride === 0);
}

class Chart {
  #node = byId("chart");
  #state;
  #range;
  #layers;
  #plot;

  /** `choose(moment)` is called when the reader picks one. */
  constructor(state, choose) {
    this.#state = state;
    this.#plot = new Plot(this.#node, {
      click: (event) => choose(this.#momentUnder(event)),
      drag: (from, to) => this.zoomTo(from, to),
    });
    this.#node.addEventListener("dblclick", () => this.zoomOut());
    this.#node.addEventListener("pointermove", (event) => this.#describe(event));
    this.#node.addEventListener("pointerleave", hideTooltip);
  }

  #xs(view = this.#state.view) {
    return view.axes[this.#state.axis];
  }

  /** The last level is given a little width too, or it could not be seen. */
  #end(view) {
    const last = this.#xs(view)[view.last];
    return last + (last / Math.min(Math.max(view.last, 1), 100) || 1);
  }

  #whole() {
    const { view, rival } = this.#state;
    return [0, Math.max(this.#end(view), rival ? this.#end(rival) : 0)];
  }

  /** Where many moments share the pixels under the pointer, the highest is the one that shows. */
  #momentUnder(event) {
    const live = this.#state.view.moments.live_bytes;
    const pixel = this.#plot.pixelOf(event);
    const at = (offset) => Math.max(countUpTo(this.#xs(), this.#plot.valueAt(pixel + offset)) - 1, 0);
    let best = at(0);
    for (let moment = at(-SNAP_PIXELS), last = at(SNAP_PIXELS); moment <= last; moment++) {
      if (live[moment] > live[best]) best = moment;
    }
    return best;
  }

  #describe(event) {
    const { view } = this.#state;
    const moment = this.#momentUnder(event);
    const reserved = view.moments.reserved_bytes[moment];
    const alive = `${formatSize(view.moments.live_bytes[moment])} alive`;
    const sizes = reserved ? `${alive}, ${formatSize(reserved)} reserved` : alive;
    showTooltip(event, [sizes, view.placeOf(moment), view.causeOf(moment)]);
  }

  /** For a new view, or a new axis. */
  reset() {
    this.#range = this.#whole();
    this.recolour();
  }

  recolour() {
    const { view, rival, colourBy, depth } = this.#state;
    this.#layers = layersOf(view, colourBy, depth);
    const phases = [...new Set(view.spans.phase)].sort();
    byId("legend").replaceChildren(
      ...this.#layers.layers.map(({ name, color }) => legendEntry(name, color)),
      ...(view.hasReserved ? [legendEntry("reserved", "var(--faint)", "dashed")] : []),
      ...(view.hasSpilled ? [legendEntry("spilled to the host", "var(--alarm)")] : []),
      ...(rival ? [legendEntry(rival.label, "var(--alarm)", "dotted")] : []),
      element("span", { className: "gap" }),
      ...phases.map((phase) => legendEntry(PAGE.phases[phase], PHASE_COLORS[phase], "strip")),
    );
    this.draw();
  }

  zoomTo(from, to) {
    const [start, end] = this.#whole();
    const narrowest = this.#state.axis === "time" ? 1e-6 : 4;
    const width = Math.min(Math.max(to - from, narrowest), end - start);
    const left = Math.min(Math.max((from + to - width) / 2, start), end - width);
    this.#range = [left, left + width];
    this.draw();
  }

  zoomOut() {
    this.zoomTo(...this.#whole());
  }

  /** Centres on the chosen moment, with the span multiplied by `factor`. */
  centre(factor) {
    const x = this.#xs()[this.#state.moment];
    const half = ((this.#range[1] - this.#range[0]) * factor) / 2;
    this.zoomTo(x - half, x + half);
  }

  showMoment() {
    const x = this.#xs()[this.#state.moment];
    if (x < this.#range[0] || x > this.#range[1]) this.centre(1);
    else this.#showUprights();
  }

  /** A line through some moments of a view. Each level holds until the next. */
  #line(view, moments, valueAt, style) {
    const xs = this.#xs(view);
    const x = moments.map((moment) => xs[moment]);
    const y = moments.map(valueAt);
    if (moments.length && this.#range[0] < this.#end(view)) {
      x.push(Math.min(this.#range[1], this.#end(view)));
      y.push(y.at(-1));
    }
    return { x, y, ...style };
  }

  #bands(moments) {
    const { view } = this.#state;
    const { layers, layerOfOwner } = this.#layers;
    const tops = layers.map(() => []);
    view.walk(layerOfOwner, layers.length, moments, (_, levels) => {
      let top = 0;
      levels.forEach((bytes, layer) => tops[layer].push((top += bytes)));
    });
    return layers.map(({ color }, layer) => this.#line(view, moments, (_, at) => tops[layer][at], { fill: color }));
  }

  #levelLines(moments) {
    const { view, rival } = this.#state;
    // The outline is what shows a spike that is narrower than a pixel.
    const lines = [this.#line(view, moments, (moment) => view.moments.live_bytes[moment], { name: "alive" })];
    if (view.hasReserved) {
      lines.push(this.#line(view, moments, (moment) => view.moments.reserved_bytes[moment], { name: "reserved" }));
    }
    if (view.hasSpilled) {
      const { live_bytes: live, reserved_bytes: reserved } = view.moments;
      const floor = this.#line(view, moments, (moment) => Math.min(reserved[moment] || Infinity, live[moment])).y;
      lines.unshift({ ...lines[0], floor, fill: "var(--alarm)" });
    }
    if (rival) {
      const shown = visibleMoments(rival, this.#xs(rival), this.#range, this.#plot.width);
      lines.push(this.#line(rival, shown, (moment) => rival.moments.live_bytes[moment], { name: "rival" }));
    }
    return lines;
  }

  /** The strip of phases, and the lines and labels of steps, as far as there is room for them. */
  #steps() {
    const { view, axis } = this.#state;
    const { spans } = view;
    const place = (position, ns) =>
      axis === "weighted" ? this.#xs()[view.at(position)] : axis === "time" ? ns / 1e9 : position;
    const begin = (span) => place(spans.begin_position[span], spans.begin_ns[span]);
    const end = (span) => place(spans.end_position[span], spans.end_ns[span]);
    const [from, to] = this.#range;
    const visible = [...spans.phase.keys()].filter((span) => end(span) >= from && begin(span) <= to);
    const strips = PHASE_COLORS.map((color, phase) => {
      const own = visible.length > MOST_SPANS_DRAWN ? [] : visible.filter((span) => spans.phase[span] === phase);
      return { name: PAGE.phases[phase], color, spans: own.map((span) => [begin(span), end(span)]) };
    });
    const opensStep = (span) => spans.opens[span] && begin(span) >= from;
    const starts = [];
    for (const span of visible.filter(opensStep)) {
      const hasRoom = !starts.length || ((begin(span) - begin(starts.at(-1))) / (to - from)) * this.#plot.width > 76;
      if (hasRoom) starts.push(span);
    }
    return { strips, steps: starts.map((span) => [begin(span), `step ${formatCount(spans.step[span])}`]) };
  }

  #xAxis(moments) {
    const { view, axis } = this.#state;
    const [from, to] = this.#range;
    const most = Math.min(Math.ceil(this.#plot.width / PIXELS_PER_LABEL), MOST_LABELS);
    if (axis === "time") return { xTitle: "", xTicks: roundTicks(from, to, most, 0).map((x) => [x, `${x} s`]) };
    if (axis === "weighted") {
      const under = (_, tick) => countUpTo(this.#xs(), from + ((tick + 0.5) * (to - from)) / most) - 1;
      const ticks = [...new Set(Array.from({ length: most }, under))].filter((at) => this.#xs()[at] >= from);
      return {
        xTitle: "memory events, with the larger ones drawn wider",
        xTicks: ticks.map((at) => [this.#xs()[at], formatCount(view.moments.position[at])]),
      };
    }
    if (view.source !== "points") {
      return { xTitle: "memory events", xTicks: roundTicks(from, to, most, 1).map((x) => [x, formatCount(x)]) };
    }
    const isPoint = (at) => view.moments.position[at] % 2 === 0 && view.moments.position[at] >= from;
    const name = (at) => [...view.names[view.moments.op[at]]];
    const short = (letters) => (letters.length > 16 ? [...letters.slice(0, 15), "…"] : letters).join("");
    const points = everyNth(moments.filter(isPoint), most);
    return { xTitle: "", xTicks: points.map((at) => [view.moments.position[at], short(name(at))]) };
  }

  /** The peak and the failures, each with its label. */
  #marks(top) {
    const { view } = this.#state;
    const [from, to] = this.#range;
    const mark = (moment, text, kind, lift) => {
      const x = this.#xs()[moment];
      return x < from || x > to ? [] : [{ x, y: Math.min(view.moments.live_bytes[moment], top), text, kind, lift }];
    };
    const peak = `peak ${formatSize(view.moments.live_bytes[view.peak])}`;
    const failures = [...view.failed].slice(-3).flatMap(([moment, bytes]) =>
      mark(moment, `${formatSize(bytes)} refused`, "failure", -16));
    return [...mark(view.peak, peak, "peak", 12), ...failures];
  }

  draw() {
    const moments = visibleMoments(this.#state.view, this.#xs(), this.#range, this.#plot.width);
    const lines = this.#levelLines(moments);
    const top = 1.12 * lines.reduce((most, line) => line.y.reduce((a, b) => Math.max(a, b), most), 1);
    this.#plot.draw({
      range: this.#range,
      top,
      yTicks: sizeTicks(top),
      ...this.#xAxis(moments),
      bands: this.#bands(moments),
      lines,
      ...this.#steps(),
      marks: this.#marks(top),
    });
    this.#showUprights();
  }

  #showUprights() {
    const { view, moment, baseline } = this.#state;
    const xs = this.#xs();
    this.#plot.showUprights([
      ...[...view.failed.keys()].map((at) => [xs[at], "failure"]),
      ...(baseline === null ? [] : [[xs[baseline], "baseline"]]),
      [xs[moment], "chosen"],
    ]);
  }
}
