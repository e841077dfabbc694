// What the page knows about a timeline. Nothing here touches the document.
//
// The data has one or more layers: a prediction and measured steps, or the two
// sides of a diff. A layer's `cells` has a list for each rank, with seven
// numbers a cell: kind, stage, microbatch, half (1 and 2 for the halves of an
// overlapped pair, else 0), place in the row, start and end. `issued` names the
// rest of each row, and `memory` has pairs of time and level. `copies` has the
// start, end and colour of each OFFLOAD and RELOAD.
//
// `waits` and `last` hold the causes that ir/analysis.h has found. A wait has
// seven numbers: an action's rank and place, the kind of its cause, and the rank
// and place of the cause's `after` and `input`.

const KINDS = ["F", "I", "W", "B"];
const MEANINGS = ["forward", "input gradient", "weight gradient", "backward"];
const [F, I, W, B] = KINDS.keys();
const [INPUT, HELD_TO_END, HELD_TO_START, COPY] = [1, 2, 3, 4];

const number = (value) => String(Number(value.toPrecision(6)));

// The first index in [low, high) for which `reached` holds, or else `high`.
function search(low, high, reached) {
  while (low < high) {
    const middle = (low + high) >> 1;
    if (reached(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

// Cells are numbered rank by rank, in order of time; -1 stands for none.
class Layer {
  constructor(data) {
    Object.assign(this, { bytes: false, issued: [], copies: [], memory: [], suspects: [], changed: [] }, data);
    this.first = [0];
    for (const row of data.cells) this.first.push(this.first.at(-1) + row.length / 7);
    this.size = this.first.at(-1);
    const columns = ["kind", "stage", "microbatch", "half", "place", "start", "end"];
    for (const column of columns) this[column] = new Float64Array(this.size);
    const arrays = columns.map((column) => this[column]);
    this.rank = new Int32Array(this.size);
    this.numbers = new Map();
    this.length = 0;
    let cell = 0;
    data.cells.forEach((row, rank) => {
      for (let i = 0; i < row.length; i += 7, cell++) {
        for (let j = 0; j < 7; j++) arrays[j][cell] = row[i + j];
        this.rank[cell] = rank;
        this.numbers.set(this.key(row[i], row[i + 1], row[i + 2]), cell);
        this.length = Math.max(this.length, this.end[cell]);
      }
    });
    this.causes = new Map();
    for (let i = 0; i < data.waits.length; i += 7) {
      const [rank, place, kind, ...others] = data.waits.slice(i, i + 7);
      const [after, input] = [this.at(others[0], others[1]), this.at(others[2], others[3])];
      this.causes.set(this.at(rank, place), { kind, after, input });
    }
    this.peak = 0;
    for (const row of this.memory) {
      for (let i = 1; i < row.length; i += 2) this.peak = Math.max(this.peak, row[i]);
    }
  }

  key(kind, stage, microbatch) {
    return (microbatch * this.pale.length + stage) * 3 + (kind === B ? I : kind);
  }

  // A B is found as an I, and an I as a B.
  find(kind, stage, microbatch) {
    if (stage < 0 || stage >= this.pale.length) return -1;
    return this.numbers.get(this.key(kind, stage, microbatch)) ?? -1;
  }

  // The same work as `cell` of the layer `other`.
  counterpart(other, cell) {
    const [kind, stage, microbatch] = [other.kind[cell], other.stage[cell], other.microbatch[cell]];
    const found = this.find(kind, stage, microbatch);
    return found < 0 && kind === W ? this.find(B, stage, microbatch) : found;
  }

  // The cells of `rank` lie in [first, last).
  row(rank) {
    return rank + 1 < this.first.length ? [this.first[rank], this.first[rank + 1]] : [0, 0];
  }

  // The first cell of `rank` that ends after `time`, or the end of its row.
  after(rank, time) {
    return search(...this.row(rank), (cell) => this.end[cell] > time);
  }

  // The cell at a place in a row, or for a message the one that follows it.
  at(rank, place) {
    const [first, last] = this.row(rank);
    return Math.min(search(first, last, (cell) => this.place[cell] >= place), last - 1);
  }

  // An overlapped pair runs as one action, from its head to its tail.
  head(cell) {
    return this.half[cell] === 2 ? cell - 1 : cell;
  }
  tail(cell) {
    return this.half[cell] === 1 ? cell + 1 : cell;
  }

  name(cell) {
    return `${this.stage[cell]}${KINDS[this.kind[cell]]}${this.microbatch[cell]}`;
  }

  time(value) {
    return this.unit ? `${number(value * this.unit)} ms` : number(value);
  }

  // The cells of other stages that hand `cell` a tensor.
  inputs(cell) {
    const kind = this.kind[cell];
    if (kind === W) return [];
    const stage = this.stage[cell];
    const stages = [kind === F ? stage - 1 : stage + 1];
    for (const [source, destination] of this.skips) {
      if (kind === F && destination === stage) stages.push(source);
      if (kind !== F && source === stage) stages.push(destination);
    }
    return stages.map((other) => this.find(kind, other, this.microbatch[cell])).filter((i) => i >= 0);
  }

  // The chain of causes that ends at `cell`, from the first.
  chain(cell) {
    const cells = new Set();
    for (let counts = true; cell >= 0 && !cells.has(cell); ) {
      const head = this.head(cell);
      if (counts) cells.add(this.tail(cell)).add(head);
      const cause = this.causes.get(head);
      cell = cause?.after ?? (head > this.first[this.rank[cell]] ? head - 1 : -1);
      counts = cause?.kind !== HELD_TO_START;
    }
    return [...cells].reverse();
  }

  criticalPath() {
    return this.last ? this.chain(this.at(...this.last)) : [];
  }

  // The messages, copies and sharding actions between `cell` and the next compute.
  issuedAfter(cell) {
    const rank = this.rank[cell];
    if (!this.issued[rank]) return [];
    const [first, last] = this.row(rank);
    const tail = this.tail(cell);
    let actions = 0;
    for (let i = first; i <= tail; i++) if (this.half[i] !== 2) actions++;
    const skipped = this.place[tail] + 1 - actions;
    const count = tail + 1 < last ? this.place[tail + 1] - this.place[tail] - 1 : Infinity;
    return this.issued[rank].split(" ").slice(skipped, skipped + count);
  }

  memoryAt(rank, time) {
    const samples = this.memory[rank] ?? [];
    const next = search(0, samples.length / 2, (i) => samples[2 * i] > time);
    return next > 0 ? samples[2 * next - 1] : 0;
  }

  // The idle time of `rank` around `time`: its ends, and the cell that ends it.
  gap(rank, time) {
    const [first, last] = this.row(rank);
    const next = this.after(rank, time);
    return {
      start: next > first ? this.end[next - 1] : 0,
      end: next < last ? this.start[next] : this.length,
      next: next < last ? next : -1,
    };
  }

  explainGap(rank, { start, end, next }) {
    const idle = `Rank ${rank} is idle for ${this.time(end - start)}, from ${this.time(start)} to ${this.time(end)}`;
    if (next < 0) return `${idle}: it has finished, and the step goes on elsewhere.`;
    const cause = this.causes.get(next);
    if (!cause) {
      return `${idle}, though ${this.name(next)} waits for no other rank's compute. The time went to a transfer or to the host.`;
    }
    if (cause.kind === COPY) return `${idle}: ${this.name(next)} waits for its RELOAD.`;
    // Of a pair, the half that hands the tensor over.
    const halves = [next, this.tail(next)].flatMap((half) => this.inputs(half));
    const input = halves.find((half) => this.head(half) === cause.input) ?? cause.input;
    const ready = this.end[this.tail(input)];
    const tensor = this.kind[input] === F ? "activation" : "gradient";
    const waits = `${idle}: ${this.name(next)} waits for the ${tensor} from ${this.name(input)} on rank ${this.rank[input]}, which ends at ${this.time(ready)}`;
    if (cause.kind !== INPUT) {
      const moment = cause.kind === HELD_TO_END ? "ends" : "starts";
      return `${waits}. The order of messages holds it until ${this.name(cause.after)} on rank ${this.rank[cause.after]} ${moment}.`;
    }
    return end - ready > this.length * 1e-9 ? `${waits}, and the ${tensor} takes ${this.time(end - ready)} to arrive.` : `${waits}.`;
  }
}
