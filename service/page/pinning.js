// Charts each pinning scheme's effect on one bucket's time, at each size of the set-aside.

const SCHEME_NAMES = {
  weights: "best weights", both: "weights and activations", activations: "activations",
  ratio: "a random part of all weights", one_model: "one model alone",
};
const schemeColour = (kind) => colour(Object.keys(SCHEME_NAMES).indexOf(kind));
const percent = (share) => `${share > 0 ? "+" : ""}${+(100 * share).toFixed(1)}%`;

function pinningCard(l2, batch) {
  const same = (a, b) => ["kind", "set_aside_bytes", "weight_bytes"].every((key) => a[key] === b[key]);
  // The best schemes were measured twice, and the second measurement counts.
  const findings = l2.search.filter((one) => one.final || !l2.search.some((other) => other.final && same(one, other)));
  const points = findings
    .flatMap((finding) => finding.trials.filter((trial) => trial.batch === batch).map((trial) =>
      ({ ...finding, ...trial, chosen: l2.active && same(finding, l2.scheme) })))
    .sort((a, b) => a.set_aside_bytes - b.set_aside_bytes);
  if (!points.length) return card("pinning", "Effect of pinning", "not measured", html("p", { class: "quiet" }, l2.detail));
  const kinds = Object.keys(SCHEME_NAMES).filter((kind) => points.some((point) => point.kind === kind));
  const panels = pinningPanels(points, kinds, l2.max_set_aside_bytes);
  const held = batch <= l2.largest_pinned_batch ? "pinned with the circled scheme" : "not pinned";
  return card("pinning", "Effect of pinning", `time saved by each set-aside scheme, against its MiB; batch ${batch} is ${held}`,
    panels, legend(kinds.map((kind) => ({ label: SCHEME_NAMES[kind], colour: schemeColour(kind) }))));
}

function pinningPanels(points, kinds, mostBytes) {
  const gains = points.map((point) => point.gain);
  const [from, to] = [1.15 * Math.min(-0.01, ...gains), 1.15 * Math.max(0.01, ...gains)];
  const up = { from, to, ticks: ticks(from, to), format: percent };
  const across = { from: 0, to: 1.03 * mostBytes, ticks: byteTicks(mostBytes), format: (bytes) => `${bytes / 2 ** 20}` };
  const panels = Object.entries({ swept: "after a sweep of the cache", warm: "with a warm cache" }).map(([cache, title]) => {
    const { node, x, y } = plot(`Time saved ${title}`, 290, 204, across, up);
    const within = (gain) => y(Math.min(to, Math.max(from, gain)));
    node.append(svg("line", { class: "mark", x1: x(0), x2: x(across.to), y1: y(0), y2: y(0) }));
    for (const kind of kinds) {
      const own = points.filter((point) => point.cache === cache && point.kind === kind);
      const stroke = schemeColour(kind);
      const path = kind === "one_model" ? [] : own.map((point) => `${x(point.set_aside_bytes)},${y(point.gain)}`);
      node.append(svg("polyline", { points: path.join(" "), style: { stroke, fill: "none", strokeWidth: 1.5 } }));
      for (const point of own) {
        const [cx, cy] = [x(point.set_aside_bytes), y(point.gain)];
        const story = `${SCHEME_NAMES[kind]}, ${size(point.set_aside_bytes)}: ${point.off_us} to ${point.on_us} µs, ` +
          `${percent(point.gain)} (${percent(point.low)} to ${percent(point.high)} in ${point.rounds} rounds)`;
        node.append(svg("g", {}, svg("title", {}, story),
          svg("line", { x1: cx, x2: cx, y1: within(point.low), y2: within(point.high), style: { stroke, opacity: 0.4 } }),
          svg("circle", { cx, cy, r: 3, style: { fill: stroke } }),
          point.chosen && svg("circle", { class: "chosen", cx, cy, r: 7, style: { fill: "none", stroke: "var(--ink)" } })));
      }
    }
    return html("div", { class: "panel" }, quiet(title), node);
  });
  return html("div", { style: { display: "flex" } }, panels);
}
