// Draws layers on the canvas. A frame's cost is bounded by the cells in view,
// and where those are thinner than a pixel, a lane is drawn as one image.

const AXIS = 22;
const FONT = "11px ui-monospace, Menlo, Consolas, monospace";
const CHARACTER = 6.7;
const PILL = 17;
const FADED = 0.25;
// A lane this tall has room for labels.
const TALL = 14;
// More arrows than this in view would hide the cells.
const MOST_ARROWS = 3000;

class Timeline {
  constructor(canvas, colors) {
    this.canvas = canvas;
    this.context = canvas.getContext("2d");
    this.colors = colors.flat();
    this.channels = this.colors.map((hex) => [1, 3, 5].map((i) => parseInt(hex.slice(i, i + 2), 16)));
    this.strips = document.createElement("canvas");
    // The time in view, and how far the lanes are scrolled.
    this.from = 0;
    this.to = 1;
    this.scroll = 0;
    // For a layer: the cells to stand out, and how to join them.
    this.emphasis = new Map();
    // Cells to outline, as [layer, cell], and an idle gap to mark.
    this.outlined = [];
    this.gap = null;
  }

  // Gives each of `ranks` a lane in each of `layers`, as tall as `room` allows.
  // Returns the height of them all.
  arrange(layers, ranks, room) {
    Object.assign(this, { layers, lanes: [] });
    const withMemory = this.showMemory ? layers.filter((layer) => layer.peak > 0).length : 0;
    const shares = layers.length + 0.55 * withMemory + (this.showMessages ? 0.6 : 0.25);
    // Pills go under their lane, but the last rank's above it, so that a cycle
    // of two neighbours crosses no lane.
    const lanes = ranks.flatMap((rank) =>
      layers.map((layer) => {
        const pills = layer.suspects.filter((suspect) => suspect.rank === rank);
        const above = pills.length && rank === layer.suspects.at(-1).rank && rank !== layer.suspects[0].rank;
        return { rank, layer, pills, above, pillRoom: above ? 2 * PILL + 8 : pills.length && PILL + 8 };
      }),
    );
    const fixed = lanes.reduce((sum, lane) => sum + lane.pillRoom, AXIS + lanes.length - ranks.length);
    const fitting = Math.floor((room - fixed) / ranks.length / shares);
    this.crowded = fitting < TALL;
    const height = Math.min(Math.max(fitting, this.tall ? TALL : 6), 34);
    const gap = Math.max(1, Math.floor(height * (this.showMessages ? 0.6 : 0.25)));
    let y = 0;
    for (const { rank, layer, pills, above, pillRoom } of lanes) {
      const memory = this.showMemory && layer.peak > 0 ? Math.floor(height * 0.55) : 0;
      const label = `rank ${rank}` + (layers.length > 1 ? ` ${layer.label}` : "");
      const pillOffset = above ? -PILL - 4 : height + memory + 4;
      this.lanes.push({ rank, layer, label, y: above ? y + pillRoom : y, height, memory, pills, pillOffset });
      y += height + memory + pillRoom + (layer === layers.at(-1) ? gap : 1);
    }
    this.lanesOf = new Map(layers.map((layer) => [layer, []]));
    for (const lane of this.lanes) this.lanesOf.get(lane.layer)[lane.rank] = lane;
    this.left = 10 + CHARACTER * this.lanes.reduce((most, lane) => Math.max(most, lane.label.length), 0);
    this.length = Math.max(...layers.map((layer) => layer.length)) || 1;
    this.height = AXIS + y;
    return this.height;
  }

  get width() {
    return Math.max(1, Math.floor(this.canvas.clientWidth - this.left));
  }
  x(time) {
    return this.left + (time - this.from) * this.scale;
  }
  top(lane) {
    return AXIS + lane.y - this.scroll;
  }
  timeAt(x) {
    return this.from + ((x - this.left) / this.width) * (this.to - this.from);
  }
  laneAt(y) {
    return this.lanes.find((lane) => y >= Math.max(AXIS, this.top(lane)) && y < this.top(lane) + lane.height + lane.memory);
  }

  show(from, to) {
    const span = Math.min(Math.max(to - from, this.length * 1e-7), this.length);
    this.from = Math.min(Math.max(from, 0), this.length - span);
    this.to = this.from + span;
  }

  // Arrows `join` the cells as a "path", in order, or along their "data".
  emphasize(layer, cells, join = null) {
    const lit = new Uint8Array(layer.size);
    for (const cell of cells) lit[cell] = 1;
    this.emphasis.set(layer, { cells, lit, join });
  }

  draw() {
    const { canvas, context } = this;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight];
    canvas.width = Math.round(width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = FONT;
    context.textBaseline = "middle";
    const style = getComputedStyle(canvas);
    this.ink = {};
    for (const name of ["page", "idle", "ink", "soft", "grid", "memory", "fault", "accent"]) {
      this.ink[name] = style.getPropertyValue(`--${name}`);
    }
    this.scale = this.width / (this.to - this.from);
    this.scroll = Math.max(0, Math.min(this.scroll, this.height - height));
    const visible = this.lanes.filter((lane) => this.top(lane) < height && this.top(lane) > -3 * lane.height - PILL);
    this.drawAxis(height);
    this.clip(0, width, height);
    this.drawLabels(visible);
    this.clip(this.left, width, height);
    this.drawLanes(visible);
    if (this.showMessages) this.drawMessages(visible);
    for (const layer of this.layers) this.drawEmphasis(layer);
    this.drawMarks();
    for (const layer of this.layers) this.drawSuspects(layer);
  }

  clip(left, width, height) {
    this.context.beginPath();
    this.context.rect(left, AXIS - 2, width, height);
    this.context.clip();
  }

  fill(color, x, y, width, height) {
    this.context.fillStyle = color;
    this.context.fillRect(x, y, width, height);
  }

  text(color, align, text, x, y) {
    this.context.fillStyle = color;
    this.context.textAlign = align;
    this.context.fillText(text, x, y);
  }

  drawAxis(height) {
    const least = 90 / this.scale;
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
    for (let tick = Math.ceil(this.from / step); tick * step <= this.to; tick++) {
      const x = Math.round(this.x(tick * step));
      const label = String(Number((tick * step).toPrecision(12)));
      this.fill(this.ink.grid, x, 4, 1, height);
      if (x + 4 + label.length * CHARACTER < this.left + this.width) this.text(this.ink.soft, "left", label, x + 4, 10);
    }
  }

  drawLabels(lanes) {
    let free = -Infinity;
    for (const lane of lanes) {
      const y = this.top(lane) + lane.height / 2;
      if (y < free) continue;
      this.text(this.ink.ink, "left", lane.label, 0, y);
      free = y + 11;
    }
  }

  // The cells of `lane` that are in view lie in [first, last).
  inView({ layer, rank }) {
    const [, end] = layer.row(rank);
    return [layer.after(rank, this.from), Math.min(layer.after(rank, this.to) + 1, end)];
  }

  // The left edge and the width of a stretch of time, cut to the view.
  extent(start, end) {
    const left = Math.max(this.x(start), this.left - 3);
    return [left, Math.min(this.x(end), this.x(this.to) + 3) - left];
  }

  colorOf(layer, cell) {
    return 2 * layer.kind[cell] + layer.pale[layer.stage[cell]];
  }

  drawLanes(lanes) {
    const width = this.width;
    const dense = [];
    for (const lane of lanes) {
      const [left, length] = this.extent(0, lane.layer.length);
      if (length > 0) this.fill(this.ink.idle, left, this.top(lane), length, lane.height);
      const [first, last] = this.inView(lane);
      if (last - first > width / 3) dense.push(lane);
      else for (let cell = first; cell < last; cell++) this.drawCell(lane, cell);
      if (lane.memory) this.drawMemory(lane, width);
    }
    this.context.globalAlpha = 1;
    if (dense.length) this.drawDense(dense, width);
    for (const lane of lanes) this.drawCopies(lane);
  }

  // Along the lane's top edge, unless they are too many to tell apart.
  drawCopies(lane) {
    const bars = lane.layer.copies[lane.rank] ?? [];
    const first = search(0, bars.length, (i) => bars[i][1] >= this.from);
    const last = search(first, bars.length, (i) => bars[i][0] > this.to);
    if (last - first > this.width) return;
    for (const [start, end, color] of bars.slice(first, last)) {
      const [x, width] = this.extent(start, end);
      this.fill(color, x, this.top(lane), Math.max(width - 1, 1), Math.ceil(lane.height / 6));
    }
  }

  drawCell(lane, cell) {
    const { layer, height } = lane;
    const [x, width] = this.extent(layer.start[cell], layer.end[cell]);
    if (width <= 0) return;
    const y = this.top(lane);
    const lit = this.emphasis.get(layer)?.lit[cell] ?? 1;
    const inset = width > 4 && layer.half[cell] !== 1 ? 1 : 0;
    this.context.globalAlpha = lit ? 1 : FADED;
    this.fill(this.colors[this.colorOf(layer, cell)], x, y, width - inset, height);
    if (layer.half[cell] && height > 12) this.fill("#111", x, y + height - 4, width - inset, 2);
    this.context.globalAlpha = 1;
    if (height < 11 || width < CHARACTER + 2) return;
    const label = [layer.name(cell), String(layer.microbatch[cell])].find((text) => text.length * CHARACTER + 2 < width);
    if (label) this.text(lit ? "#111" : this.ink.soft, "center", label, x + width / 2, y + height / 2 + 0.5);
  }

  // Each pixel takes the mean colour of its cells, and is as opaque as they
  // cover it, so idle time shows however far the view is zoomed out.
  drawDense(lanes, width) {
    const image = new ImageData(width, lanes.length);
    const sums = new Float32Array(4 * width);
    lanes.forEach((lane, line) => {
      const { layer } = lane;
      const [first, last] = this.inView(lane);
      const lit = this.emphasis.get(layer)?.lit;
      sums.fill(0);
      for (let cell = first; cell < last; cell++) {
        const left = Math.max((layer.start[cell] - this.from) * this.scale, 0);
        const right = Math.min((layer.end[cell] - this.from) * this.scale, width);
        const color = this.channels[this.colorOf(layer, cell)];
        const opacity = !lit || lit[cell] ? 1 : FADED;
        for (let x = Math.floor(left); x < right; x++) {
          const share = (Math.min(right, x + 1) - Math.max(left, x)) * opacity;
          for (let i = 0; i < 3; i++) sums[4 * x + i] += share * color[i];
          sums[4 * x + 3] += share;
        }
      }
      for (let x = 0, at = 4 * width * line; x < 4 * width; x += 4) {
        for (let i = 0; i < 3; i++) image.data[at + x + i] = sums[x + i] / sums[x + 3];
        image.data[at + x + 3] = 255 * sums[x + 3];
      }
    });
    Object.assign(this.strips, { width, height: lanes.length });
    this.strips.getContext("2d").putImageData(image, 0, 0);
    this.context.imageSmoothingEnabled = false;
    lanes.forEach((lane, line) => {
      this.context.drawImage(this.strips, 0, line, width, 1, this.left, this.top(lane), width, lane.height);
    });
  }

  // Each column of pixels shows the highest level within it.
  drawMemory(lane, width) {
    const samples = lane.layer.memory[lane.rank] ?? [];
    const peak = Math.max(...this.layers.map((layer) => layer.peak));
    const bottom = this.top(lane) + lane.height + lane.memory;
    let next = 2 * search(0, samples.length / 2, (i) => samples[2 * i] > this.from);
    let level = next > 0 ? samples[next - 1] : 0;
    let [runStart, runHeight] = [0, 0];
    for (let x = 0; x <= width; x++) {
      let most = level;
      for (const end = this.from + (x + 1) / this.scale; samples[next] < end; next += 2) {
        level = samples[next + 1];
        most = Math.max(most, level);
      }
      const height = x < width ? Math.ceil(((lane.memory - 1) * Math.max(most, 0)) / peak) : -1;
      if (height === runHeight) continue;
      this.fill(this.ink.memory, this.left + runStart, bottom - runHeight, x - runStart, runHeight);
      [runStart, runHeight] = [x, height];
    }
  }

  // Strokes arrows, each [x, y] of its tail and then of its head.
  strokeArrows(arrows, color, width) {
    const { context } = this;
    context.beginPath();
    for (const [x0, y0, x1, y1] of arrows) {
      const angle = Math.atan2(y1 - y0, x1 - x0);
      context.moveTo(x0, y0);
      context.lineTo(x1, y1);
      if (Math.hypot(x1 - x0, y1 - y0) < 12) continue;
      for (const side of [-0.45, 0.45]) {
        context.moveTo(x1, y1);
        context.lineTo(x1 - 6 * Math.cos(angle + side), y1 - 6 * Math.sin(angle + side));
      }
    }
    context.strokeStyle = color;
    context.lineWidth = width;
    context.stroke();
  }

  // Adds to `arrows` one from the end of `source` to the start of `cell`, if
  // they are on different ranks and some of it is in view.
  addArrow(arrows, layer, source, cell) {
    const lanes = this.lanesOf.get(layer);
    const [from, to] = [lanes[layer.rank[source]], lanes[layer.rank[cell]]];
    const [sent, used] = [layer.end[layer.tail(source)], layer.start[layer.head(cell)]];
    if (!from || !to || from === to || used < this.from || sent > this.to) return;
    const down = from.y < to.y;
    arrows.push([this.x(sent), this.top(from) + (down ? from.height : 0), this.x(used), this.top(to) + (down ? 0 : to.height)]);
  }

  drawMessages(lanes) {
    const ranges = lanes.filter((lane) => !this.emphasis.has(lane.layer)).map((lane) => [lane.layer, ...this.inView(lane)]);
    if (ranges.reduce((sum, [, first, last]) => sum + last - first, 0) > MOST_ARROWS) return;
    const arrows = [];
    for (const [layer, first, last] of ranges) {
      for (let cell = first; cell < last; cell++) {
        for (const input of layer.inputs(cell)) this.addArrow(arrows, layer, input, cell);
      }
    }
    this.strokeArrows(arrows, this.ink.soft, 1);
  }

  // Keeps emphasized cells in sight however thin they are, and joins them.
  drawEmphasis(layer) {
    if (!this.emphasis.has(layer)) return;
    const { cells, lit, join } = this.emphasis.get(layer);
    if (cells.length > 10 * MOST_ARROWS) return;
    const arrows = [];
    cells.forEach((cell, i) => {
      const lane = this.lanesOf.get(layer)[layer.rank[cell]];
      const [x, width] = this.extent(layer.start[cell], layer.end[cell]);
      if (lane && width > 0 && width < 2) this.fill(this.colors[this.colorOf(layer, cell) & ~1], x, this.top(lane), 2, lane.height);
      if (join === "path" && i > 0) this.addArrow(arrows, layer, cells[i - 1], cell);
      if (join !== "data") return;
      for (const input of layer.inputs(cell)) if (lit[input]) this.addArrow(arrows, layer, input, cell);
    });
    if (arrows.length <= MOST_ARROWS) this.strokeArrows(arrows, this.ink.accent, 1.5);
  }

  outline(lane, start, end, color) {
    const [x, width] = this.extent(start, end);
    if (!lane || width < 0) return;
    this.context.strokeStyle = color;
    this.context.lineWidth = 2;
    this.context.strokeRect(x, this.top(lane), width, lane.height);
  }

  drawMarks() {
    for (const [layer, cell] of this.outlined) {
      const lane = this.lanesOf.get(layer)?.[layer.rank[cell]];
      this.outline(lane, layer.start[cell], layer.end[cell], this.ink.ink);
    }
    if (!this.gap) return;
    const { layer, rank, start, end } = this.gap;
    this.context.setLineDash([4, 3]);
    this.outline(this.lanesOf.get(layer)?.[rank], start, end, this.ink.accent);
    this.context.setLineDash([]);
  }

  // Names each action at fault under its lane, and joins those of a wait cycle.
  drawSuspects(layer) {
    const pills = [];
    for (const lane of this.lanes) {
      if (lane.layer !== layer) continue;
      const y = this.top(lane) + lane.pillOffset;
      const row = [];
      for (const { label, wait, time } of lane.pills) {
        const text = wait ? `${wait}. ${label}` : label;
        const free = row.length ? row.at(-1).x + row.at(-1).width + 28 : -Infinity;
        row.push({ text, wait, x: Math.max(this.x(time), free), y, width: text.length * CHARACTER + 12 });
      }
      // None may hang over the end of the step.
      let limit = this.x(this.length);
      for (const pill of [...row].reverse()) limit = (pill.x = Math.min(pill.x, limit - pill.width)) - 28;
      pills.push(...row);
    }
    const waits = layer.suspects.filter((suspect) => suspect.wait).length;
    const byWait = new Map(pills.map((pill) => [pill.wait, pill]));
    const arrows = [];
    for (const from of pills) {
      const to = from.wait && byWait.get((from.wait % waits) + 1);
      if (!to) continue;
      if (from.y === to.y) {
        const rightward = from.x < to.x;
        const y = from.y + (rightward ? 5 : 11);
        arrows.push(rightward ? [from.x + from.width, y, to.x, y] : [from.x, y, to.x + to.width, y]);
      } else {
        const down = from.y < to.y;
        const middle = (pill) => pill.x + pill.width / 2 + (down ? -8 : 8);
        arrows.push([middle(from), from.y + (down ? PILL : 0), middle(to), to.y + (down ? -4 : PILL + 4)]);
      }
    }
    this.strokeArrows(arrows, this.ink.fault, 2);
    for (const { text, x, y, width } of pills) {
      this.fill(this.ink.fault, x, y, width, PILL);
      this.text(this.ink.page, "left", text, x + 6, y + PILL / 2 + 0.5);
    }
  }
}
