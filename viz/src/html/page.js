// Joins the controls, the mouse and the keyboard to the timeline. Text from the
// data only ever goes into textContent.

const element = (id) => document.getElementById(id);
const data = JSON.parse(element("data").textContent);
const allLayers = data.layers.map((layer) => new Layer(layer));
const measured = allLayers.filter((layer) => layer.unit);
const canvas = element("timeline");
const timeline = new Timeline(canvas, data.colors);
const HINT =
  "Scroll to zoom and drag to pan. Click an action to follow its microbatch, " +
  "or an idle gap to see what it waits for. Esc clears.";

let frame = 0;
function redraw() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    timeline.draw();
  });
}

function layOut() {
  const layers = allLayers.filter((layer) => !layer.unit || layer === measured[element("step").selectedIndex]);
  element("figures").textContent = layers
    .map((layer) => (layers.length > 1 ? `${layer.label}: ` : "") + layer.figures)
    .join("\n");
  timeline.showMemory = element("memory").checked;
  timeline.showMessages = element("messages").checked;
  timeline.tall = element("tall").checked;
  const main = canvas.parentElement;
  main.style.height = "100vh";
  main.style.height = `${timeline.arrange(layers, data.ranks, main.clientHeight)}px`;
  element("tall").parentElement.hidden = !timeline.crowded && !timeline.tall;
  timeline.show(timeline.from, timeline.to);
  redraw();
}

function cellsWhere(layer, test) {
  const cells = [];
  for (let cell = 0; cell < layer.size; cell++) if (test(cell)) cells.push(cell);
  return cells;
}

// Picks what stands out: the first of a clicked gap's causes, the critical path,
// the followed microbatch, a diff's changes and the selected microbatches.
function emphasize() {
  const followed = element("follow").valueAsNumber;
  let answer = HINT;
  timeline.emphasis.clear();
  for (const layer of timeline.layers) {
    if (timeline.gap) {
      const { rank, next } = timeline.gap;
      if (layer !== timeline.gap.layer) continue;
      timeline.emphasize(layer, next < 0 ? layer.criticalPath() : layer.chain(next), "path");
      answer = layer.explainGap(rank, timeline.gap);
    } else if (element("critical").checked) {
      const path = layer.criticalPath();
      timeline.emphasize(layer, path, "path");
      if (layer !== timeline.layers.at(-1) || !path.length) continue;
      answer =
        `The critical path has ${path.length} actions, from ${layer.name(path[0])} to ${layer.name(path.at(-1))}. ` +
        "A delay to any of them delays the step.";
    } else if (followed >= 0) {
      const cells = cellsWhere(layer, (cell) => layer.microbatch[cell] === followed);
      timeline.emphasize(layer, cells, "data");
      const start = cells.reduce((least, cell) => Math.min(least, layer.start[cell]), Infinity);
      const end = cells.reduce((most, cell) => Math.max(most, layer.end[cell]), 0);
      answer = cells.length
        ? `Microbatch ${followed} is in flight from ${layer.time(start)} to ${layer.time(end)}.`
        : `There is no microbatch ${followed}.`;
    } else if (allLayers.some(({ changed }) => changed.length)) {
      const cells = layer.changed.map(([rank, place]) => layer.at(rank, place)).filter((cell) => cell >= 0);
      timeline.emphasize(layer, cells.flatMap((cell) => (layer.half[cell] ? [layer.head(cell), layer.tail(cell)] : [cell])));
      answer = `What changed is in full colour. ${HINT}`;
    } else if (data.selection?.length) {
      const selected = (microbatch) => data.selection.some(([first, last]) => first <= microbatch && microbatch <= last);
      timeline.emphasize(layer, cellsWhere(layer, (cell) => selected(layer.microbatch[cell])), "data");
    }
  }
  element("answer").textContent = answer;
  redraw();
}

// Makes one of a gap, the critical path and a microbatch the thing to show.
function choose({ gap = null, critical = false, follow = "" }) {
  timeline.gap = gap;
  element("critical").checked = critical;
  if (element("follow").value !== String(follow)) element("follow").value = follow;
  emphasize();
}

// The lane and time under the mouse, and the cell there or -1.
function pointedAt(event) {
  const lane = timeline.laneAt(event.offsetY);
  const time = timeline.timeAt(event.offsetX);
  if (!lane || event.offsetX < timeline.left || time >= lane.layer.length) return null;
  const cell = lane.layer.after(lane.rank, time);
  const busy = cell < lane.layer.row(lane.rank)[1] && lane.layer.start[cell] <= time;
  return { layer: lane.layer, rank: lane.rank, time, cell: busy ? cell : -1 };
}

// `cell` of `layer`, and the same work in the other layer.
function withCounterparts(layer, cell) {
  return timeline.layers
    .map((other) => [other, other === layer ? cell : other.counterpart(layer, cell)])
    .filter(([, found]) => found >= 0);
}

function describe({ layer, rank, time, cell }) {
  const lines = [];
  if (cell < 0) {
    const { start, end } = layer.gap(rank, time);
    lines.push(`idle for ${layer.time(end - start)}; click to see why`);
  } else {
    lines.push(
      `${layer.name(cell)}: ${MEANINGS[layer.kind[cell]]} of stage ${layer.stage[cell]}, microbatch ${layer.microbatch[cell]}`,
    );
    if (layer.half[cell]) lines.push(`overlapped with ${layer.name(layer.half[cell] === 1 ? cell + 1 : cell - 1)}`);
    for (const [other, found] of withCounterparts(layer, cell)) {
      const [start, end] = [other.start[other.head(found)], other.end[other.tail(found)]];
      const which = timeline.layers.length > 1 ? `${other.label}: ${other.name(found)} on ` : "";
      // A prediction is given in the measurement's unit, to compare them.
      const clock = timeline.layers.find(({ unit }) => unit) ?? other;
      lines.push(`${which}rank ${other.rank[found]}, ${clock.time(start)} to ${clock.time(end)}, takes ${clock.time(end - start)}`);
    }
    const inputs = layer.inputs(cell).map((input) => `${layer.name(input)} on rank ${layer.rank[input]}`);
    if (inputs.length) lines.push(`needs ${inputs.join(", ")}`);
    const issued = layer.issuedAfter(cell);
    if (issued.length) lines.push(`then issues ${issued.slice(0, 12).join(" ")}${issued.length > 12 ? " ..." : ""}`);
  }
  const held = layer.memoryAt(rank, time);
  if (layer.peak > 0) lines.push(`memory ${layer.bytes ? `${number(held / 1e9)} GB` : number(held)}`);
  return lines.join("\n");
}

function hover(event) {
  const target = event && pointedAt(event);
  const tip = element("tip");
  tip.hidden = !target;
  const outlined = target && target.cell >= 0 ? withCounterparts(target.layer, target.cell) : [];
  if (outlined[0]?.[1] !== timeline.outlined[0]?.[1]) redraw();
  timeline.outlined = outlined;
  if (!target) return;
  tip.textContent = describe(target);
  tip.style.left = "0";
  const above = event.clientY + 18 + tip.offsetHeight > innerHeight;
  tip.style.top = `${above ? event.clientY - 10 - tip.offsetHeight : event.clientY + 18}px`;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 8))}px`;
}

function zoom(factor, around = (timeline.from + timeline.to) / 2) {
  timeline.show(around - (around - timeline.from) * factor, around + (timeline.to - around) * factor);
  redraw();
}

function pan(right, down) {
  const shift = (right / timeline.width) * (timeline.to - timeline.from);
  timeline.show(timeline.from + shift, timeline.to + shift);
  timeline.scroll += down;
  redraw();
}

function fit() {
  timeline.show(0, Infinity);
  redraw();
}

function showChange({ before, after }) {
  timeline.outlined = [before, after]
    .map((place, side) => [allLayers[side], place ? allLayers[side].at(...place) : -1])
    .filter(([, cell]) => cell >= 0);
  if (!timeline.outlined.length) return;
  const start = Math.min(...timeline.outlined.map(([layer, cell]) => layer.start[cell]));
  const end = Math.max(...timeline.outlined.map(([layer, cell]) => layer.end[cell]));
  const [layer, cell] = timeline.outlined[0];
  const margin = 12 * (layer.end[cell] - layer.start[cell]);
  timeline.show(start - margin, end + margin);
  timeline.scroll = timeline.lanesOf.get(layer)[layer.rank[cell]].y - canvas.clientHeight / 2;
  redraw();
}

let drag = null;
canvas.onpointerdown = (event) => {
  drag = { x: event.clientX, y: event.clientY, moved: false };
  canvas.setPointerCapture(event.pointerId);
};
canvas.onpointermove = (event) => {
  if (!drag) return hover(event);
  const [right, down] = [drag.x - event.clientX, drag.y - event.clientY];
  if (!drag.moved && Math.hypot(right, down) < 4) return;
  drag = { x: event.clientX, y: event.clientY, moved: true };
  hover(null);
  pan(right, down);
};
canvas.onpointerup = (event) => {
  const clicked = drag && !drag.moved;
  drag = null;
  if (!clicked) return;
  const target = pointedAt(event);
  if (!target) return choose({});
  const { layer, rank, time, cell } = target;
  if (cell < 0) return choose({ gap: { layer, rank, ...layer.gap(rank, time) } });
  choose(element("follow").valueAsNumber === layer.microbatch[cell] ? {} : { follow: layer.microbatch[cell] });
};
canvas.onpointercancel = () => (drag = null);
canvas.onpointerleave = () => hover(null);
canvas.addEventListener(
  "wheel",
  (event) => {
    event.preventDefault();
    hover(null);
    const pixels = event.deltaMode ? 30 : 1;
    if (event.offsetX < timeline.left) pan(0, event.deltaY * pixels);
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX * pixels, 0);
    else zoom(Math.exp(event.deltaY * pixels * 0.002), timeline.timeAt(event.offsetX));
  },
  { passive: false },
);

const KEYS = {
  "+": () => zoom(0.5),
  "=": () => zoom(0.5),
  "-": () => zoom(2),
  0: fit,
  ArrowLeft: () => pan(-100, 0),
  ArrowRight: () => pan(100, 0),
  ArrowUp: () => pan(0, -60),
  ArrowDown: () => pan(0, 60),
  Escape: () => choose({}),
};
document.onkeydown = (event) => {
  const typing = event.target.matches("input[type=number], select") && event.key !== "Escape";
  if (!typing && !event.ctrlKey && !event.metaKey && !event.altKey) KEYS[event.key]?.();
};
element("zoom-in").onclick = KEYS["+"];
element("zoom-out").onclick = KEYS["-"];
element("fit").onclick = fit;
element("follow").oninput = () => choose({ follow: element("follow").value });
element("critical").onchange = () => choose({ critical: element("critical").checked });
for (const name of ["messages", "memory", "tall"]) element(name).onchange = layOut;
window.onresize = layOut;
element("step").onchange = () => {
  timeline.gap = null;
  layOut();
  fit();
  emphasize();
};
matchMedia("(prefers-color-scheme: dark)").onchange = redraw;

element("title").textContent = data.title;
element("faults").textContent = (data.faults ?? []).join("\n");
element("summary").textContent = (data.summary ?? []).join("\n");
element("answer").parentElement.classList.toggle("long", Boolean(data.faults?.length || data.summary));
for (const change of data.changes ?? []) {
  const button = Object.assign(document.createElement("button"), { textContent: change.text });
  button.onclick = () => showChange(change);
  element("changes").append(button);
}
if (data.unlisted) element("changes").append(`and ${data.unlisted} more`);
function addToLegend(text, background) {
  const [entry, swatch] = [document.createElement("span"), document.createElement("i")];
  swatch.style.background = background;
  entry.append(swatch, text);
  element("legend").append(entry);
}
KINDS.forEach((letter, kind) => {
  if (allLayers.some((layer) => layer.kind.includes(kind))) addToLegend(`${letter} ${MEANINGS[kind]}`, data.colors[kind][0]);
});
if (allLayers.some((layer) => layer.half.includes(1))) addToLegend("overlapped", "linear-gradient(#ddd 8px, #111 0 10px, #ddd 0)");
for (const layer of measured) element("step").add(new Option(layer.step, layer.step, false, true));
element("step").parentElement.hidden = !measured.length;
element("follow").max = Math.max(...allLayers.map((layer) => layer.microbatches)) - 1;
const single = allLayers.length === 1 && !allLayers[0].suspects.length;
element("messages").checked = single && allLayers[0].messages;
element("memory").checked = single && !allLayers[0].messages && data.ranks.length <= 16;
layOut();
timeline.show(...(data.selection?.length ? data.window : [0, Infinity]));
emphasize();
