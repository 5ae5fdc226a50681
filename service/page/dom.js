// Building the page. Strings only ever become text nodes, so a name from a model's file cannot be markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value);
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const byId = (id) => document.getElementById(id);
const quiet = (text) => html("span", { class: "quiet" }, text);
const colour = (index) => `var(--c${index % 5})`;
const sum = (values) => values.reduce((total, value) => total + value, 0);

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

function card(id, title, note, ...children) {
  return html("section", { id }, html("h2", {}, title, note && quiet(note)), children);
}

function choices(labels, chosen, choose) {
  return labels.map((label) =>
    html("button", { "aria-pressed": label === chosen, onclick: () => choose(label) }, label));
}

// Parts are {label, value, colour}.
function stack(parts, total) {
  const blocks = parts.filter((part) => part.value > 0).map((part) =>
    html("div", { title: part.label ?? "", style: { width: `${(100 * part.value) / total}%`, background: part.colour } }));
  return html("div", { class: "stack" }, blocks);
}

function legend(parts) {
  return html("div", { class: "legend" }, parts.map((part) =>
    html("span", {}, html("i", { style: { background: part.colour } }), part.label)));
}

// A plot's frame, with functions from data to pixels. An axis is {from, to, ticks, format}.
function plot(label, width, height, across, up) {
  const [left, right, top, bottom] = [58, 10, 8, 22];
  const share = (axis, value) => (value - axis.from) / (axis.to - axis.from || 1);
  const x = (value) => left + share(across, value) * (width - left - right);
  const y = (value) => height - bottom - share(up, value) * (height - top - bottom);
  const node = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label },
    up.ticks.map((tick) => [
      svg("line", { class: "grid", x1: left, x2: width - right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, up.format(tick)),
    ]),
    across.ticks.map((tick) => svg("text", { x: x(tick), y: height - 6, "text-anchor": "middle" }, across.format(tick))));
  return { node, x, y };
}

// About four round values between the two, as multiples of a unit.
function ticks(from, to, unit = 1) {
  const rough = (to - from || unit) / unit / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = unit * power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, index) => (first + index) * step);
}

const byteTicks = (to) => ticks(0, to, 1024 ** Math.floor(Math.log2(Math.max(1, to)) / 10));
