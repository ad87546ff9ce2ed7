// Draws the timeline's figure as SVG, and turns the pointer's gestures into calls.

const MARGIN = { left: 76, right: 14, top: 20, bottom: 40 };
const SNAP_PIXELS = 3;

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** Round numbers between two values, at least `least` apart. */
function roundTicks(from, to, most, least) {
  const rough = Math.max((to - from) / most, least);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * [1, 2, 5, 10].find((factor) => factor * decade >= rough);
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, at) => +((first + at) * step).toPrecision(14));
}

class Plot {
  #node;
  #uprights = shape("g", {});
  #selection = shape("rect", { class: "selection", y: MARGIN.top });

  /** `click(event)` and `drag(from, to)` report gestures, the second in the axis's units. */
  constructor(node, { click, drag }) {
    this.#node = node;
    let pressed = null;
    node.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      pressed = this.pixelOf(event);
      node.setPointerCapture(event.pointerId);
    });
    node.addEventListener("pointermove", (event) => pressed !== null && this.#select(pressed, this.pixelOf(event)));
    node.addEventListener("pointerup", (event) => {
      if (pressed === null) return;
      const [left, right] = [pressed, this.pixelOf(event)].sort((a, b) => a - b);
      if (right - left <= SNAP_PIXELS) click(event);
      else drag(this.valueAt(left), this.valueAt(right));
    });
    node.addEventListener("lostpointercapture", () => {
      pressed = null;
      this.#select(0, 0);
    });
  }

  get width() {
    return Math.max(this.#node.clientWidth - MARGIN.left - MARGIN.right, 1);
  }

  get #height() {
    return this.#node.clientHeight - MARGIN.top - MARGIN.bottom;
  }

  /** Counted from the left edge of the area inside the axes. */
  pixelOf(event) {
    return this.#inside(event.clientX - this.#node.getBoundingClientRect().left - MARGIN.left);
  }

  valueAt(pixel) {
    const [from, to] = this.#node.figure.range;
    return from + (this.#inside(pixel) / this.width) * (to - from);
  }

  #inside(pixel) {
    return Math.min(Math.max(pixel, 0), this.width);
  }

  #x(value) {
    const [from, to] = this.#node.figure.range;
    return +(MARGIN.left + this.#inside(((value - from) / (to - from)) * this.width)).toFixed(2);
  }

  #y(bytes) {
    return +(MARGIN.top + (1 - bytes / this.#node.figure.top) * this.#height).toFixed(2);
  }

  #select(first, second) {
    this.#selection.setAttribute("x", MARGIN.left + Math.min(first, second));
    this.#selection.setAttribute("width", Math.abs(first - second));
    this.#selection.setAttribute("height", this.#height);
  }

  #upright(value, kind) {
    return shape("path", { class: kind, d: `M${this.#x(value)} ${MARGIN.top}v${this.#height}` });
  }

  /** Each level holds until the next. A line with a `fill` is filled down to its `floor`, or the axis. */
  #line({ name, x, y, fill, floor }) {
    if (!x.length) return "";
    const through = (levels) => x.map((value, at) => `H${this.#x(value)}V${this.#y(levels[at])}`).join("");
    const area = (levels) => `M${this.#x(x[0])} ${this.#y(0)}${through(levels)}V${this.#y(0)}Z`;
    if (!fill) return shape("path", { d: `M${this.#x(x[0])} ${this.#y(y[0])}${through(y)}`, class: name });
    return shape("path", { d: area(y) + (floor ? area(floor) : ""), fill, "fill-rule": "evenodd" });
  }

  #strip({ color, spans }) {
    const d = spans.map(([from, to]) => `M${this.#x(from)} ${MARGIN.top + 4}H${this.#x(to)}`).join("");
    return shape("path", { class: "strip", d, stroke: color });
  }

  /** A label that points at a level from the side with more room. */
  #mark({ x, y, text, kind, lift }) {
    const side = this.#x(x) > MARGIN.left + this.width / 2 ? -1 : 1;
    const place = { x: this.#x(x) + 20 * side, y: this.#y(y) - lift + 4, "text-anchor": side < 0 ? "end" : "start" };
    const pointer = shape("path", { d: `M${this.#x(x)} ${this.#y(y)}l${18 * side} ${-lift}` });
    return shape("g", { class: `mark ${kind}` }, pointer, shape("text", { class: "label", ...place }, text));
  }

  #axes({ xTicks, xTitle, yTicks }) {
    const bottom = this.#y(0);
    return [
      ...yTicks.flatMap(([bytes, text]) => [
        shape("path", { class: "rule", d: `M${MARGIN.left} ${this.#y(bytes)}h${this.width}` }),
        shape("text", { x: MARGIN.left - 6, y: this.#y(bytes) + 4, "text-anchor": "end" }, text),
      ]),
      ...xTicks.flatMap(([value, text]) => [
        shape("path", { class: "tick", d: `M${this.#x(value)} ${bottom}v5` }),
        shape("text", { class: "x-label", x: this.#x(value), y: bottom + 18 }, text),
      ]),
      shape("text", { x: MARGIN.left + this.width / 2, y: bottom + 35, "text-anchor": "middle" }, xTitle),
    ];
  }

  /** `figure.bands` holds the running totals of a stack, so the highest is painted first. */
  draw(figure) {
    this.#node.figure = figure;
    const stepLabel = ([x, text]) => shape("text", { class: "label", x: this.#x(x) + 2, y: MARGIN.top - 5 }, text);
    const picture = shape(
      "svg",
      {},
      ...this.#axes(figure),
      ...figure.steps.flatMap((step) => [this.#upright(step[0], "rule"), stepLabel(step)]),
      ...[...figure.bands].reverse().concat(figure.lines).map((line) => this.#line(line)),
      ...figure.strips.map((strip) => this.#strip(strip)),
      this.#uprights,
      ...figure.marks.map((mark) => this.#mark(mark)),
      this.#selection,
    );
    this.#node.replaceChildren(picture);
  }

  /** Replaces the upright lines that mark moments. Each is a value and a class of page.css. */
  showUprights(uprights) {
    const [from, to] = this.#node.figure.range;
    const visible = uprights.filter(([value]) => value >= from && value <= to);
    this.#uprights.replaceChildren(...visible.map(([value, kind]) => this.#upright(value, kind)));
  }
}
