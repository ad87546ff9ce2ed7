// Reads what payload.py writes. csrc/views/timeline.h defines owners, positions and moments.

async function unpack(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

/** Signed 64-bit numbers, stored as all their lowest bytes, then all the next, and so on. */
async function unpackColumn(text) {
  const bytes = await unpack(text);
  const count = bytes.length / 8;
  const word = (at) =>
    bytes[at] | (bytes[at + count] << 8) | (bytes[at + 2 * count] << 16) | (bytes[at + 3 * count] << 24);
  const numbers = new Float64Array(count);
  for (let at = 0; at < count; at++) numbers[at] = word(at + 4 * count) * 2 ** 32 + (word(at) >>> 0);
  return numbers;
}

async function mapValues(object, change) {
  const entries = Object.entries(object).map(async ([key, value]) => [key, await change(value)]);
  return Object.fromEntries(await Promise.all(entries));
}

/** Gives large changes more room, or an optimizer's many scalars would crowd out the passes. */
function weightedAxis(live) {
  const xs = new Float64Array(live.length);
  const weight = (at) => (at > 0 ? Math.sqrt(Math.abs(live[at] - live[at - 1])) : 0);
  for (let at = 1; at < xs.length; at++) xs[at] = xs[at - 1] + weight(at - 1) + weight(at) + 1;
  return xs;
}

/** One device of one result. A moment is known by its index. */
class View {
  static #opened = new Map();

  static open(index) {
    if (!View.#opened.has(index)) {
      const described = PAGE.views[index];
      const tables = mapValues(described.tables, (table) => mapValues(table, unpackColumn));
      const names = unpack(described.names).then((bytes) => JSON.parse(new TextDecoder().decode(bytes)));
      View.#opened.set(index, Promise.all([tables, names]).then((parts) => new View(described, ...parts)));
    }
    return View.#opened.get(index);
  }

  constructor(described, tables, names) {
    Object.assign(this, described, tables, { names });
    const { live_bytes: live, time_ns: times, change_count: counts } = this.moments;
    this.count = live.length;
    this.last = this.count - 1;
    this.peak = 0;
    this.changesEnd = new Uint32Array(this.count);
    this.seconds = new Float64Array(this.count);
    for (let at = 0; at < this.count; at++) {
      if (live[at] > live[this.peak]) this.peak = at;
      this.changesEnd[at] = counts[at] + (at && this.changesEnd[at - 1]);
      this.seconds[at] = Math.max(times[at] / 1e9, at && this.seconds[at - 1]);
    }
    this.axes = { weighted: weightedAxis(live), events: this.moments.position, time: this.seconds };
    this.hasTimes = this.seconds[this.last] > 0;
    this.hasReserved = this.moments.reserved_bytes.some(Boolean);
    // A partial history may have too little reserved for another reason.
    this.hasSpilled =
      this.source === "trace" && this.moments.reserved_bytes.some((bytes, at) => bytes > 0 && bytes < live[at]);
    this.failed = new Map(this.failures.map(([position, bytes]) => [this.at(position), bytes]));
    /** Each grouping's heading. Only traces know modules; elsewhere that column has functions. */
    this.groupings =
      this.source === "trace"
        ? { category: "Category", module: "Module", line: "Line", op: "Op" }
        : { line: "Line", module: "Innermost call" };
  }

  at(position) {
    return Math.max(countUpTo(this.moments.position, position) - 1, 0);
  }

  nameOf(grouping, owner) {
    const number = this.owners[grouping][owner];
    if (grouping === "category") return PAGE.categories[number];
    return this.names[number] || "(no op)";
  }

  /** The bytes and the blocks of each owner. */
  balances(moment) {
    const { owner, bytes, blocks } = this.changes;
    const count = this.owners.line.length;
    const sums = { bytes: new Float64Array(count), blocks: new Float64Array(count) };
    for (let at = 0; at < this.changesEnd[moment]; at++) {
      sums.bytes[owner[at]] += bytes[at];
      sums.blocks[owner[at]] += blocks[at];
    }
    return sums;
  }

  /** Calls `visit(moment, bytesByLayer)` for each of the sorted moments. */
  walk(layerOfOwner, layerCount, moments, visit) {
    const { owner, bytes } = this.changes;
    const levels = new Float64Array(layerCount);
    let at = 0;
    for (const moment of moments) {
      for (; at < this.changesEnd[moment]; at++) levels[layerOfOwner[owner[at]]] += bytes[at];
      visit(moment, levels);
    }
  }

  /** Such as "step 3, backward". Empty outside the steps that the page has. */
  phaseAt(moment) {
    const position = this.moments.position[moment];
    const span = countUpTo(this.spans.begin_position, position - 1) - 1;
    if (span < 0) return "";
    const isInside = position <= this.spans.end_position[span];
    if (!isInside && this.spans.number[span + 1] !== this.spans.number[span] + 1) return "";
    const phase = PAGE.phases[this.spans.phase[span]];
    const step = this.spans.step[span] ? `step ${formatCount(this.spans.step[span])}, ` : "";
    return step + (isInside ? phase : `after ${phase}`);
  }

  /** Where a moment lies, in a few words. */
  placeOf(moment) {
    const parts = [];
    if (this.source === "points") parts.push(this.names[this.moments.op[moment]]);
    else parts.push(this.phaseAt(moment), `event ${formatCount(this.moments.position[moment])}`);
    if (this.hasTimes) parts.push(`${this.seconds[moment].toFixed(3)} s`);
    return parts.filter(Boolean).join(", ");
  }

  /** The event that led to a moment. */
  causeOf(moment) {
    const owner = this.moments.owner[moment];
    const bytes = this.moments.bytes[moment];
    if (owner < 0) return "";
    const module = this.nameOf("module", owner);
    const isInModule = this.source === "trace" && module !== "(no module)";
    const place = `${isInModule ? ` in ${module}` : ""} at ${this.nameOf("line", owner)}`;
    if (bytes < 0) return `${formatSize(-bytes)} had just been freed, of those allocated${place}.`;
    const op = this.names[this.moments.op[moment]];
    return `${formatSize(bytes)} had just been allocated${op ? ` by ${op}` : ""}${place}.`;
  }
}

/** Cuts a module's path to `depth` parts. 0 keeps it whole. */
function atDepth(path, depth) {
  return depth ? path.split(".", depth).join(".") : path;
}
