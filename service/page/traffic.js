// Rate and latency, from the server's running totals.

const KEPT_READINGS = 60;
const AVERAGED_READINGS = 5;

function trafficCard(readings, model) {
  const own = readings.flatMap((reading) => reading.models
    .filter((totals) => totals.name === model.name && totals.version === model.version)
    .map((totals) => ({ ...totals, seconds: reading.seconds })));
  // Totals start again from nothing when a model is loaded again.
  const restart = own.findLastIndex((totals, index) => totals.request_seconds_count < own[index - 1]?.request_seconds_count);
  const series = own.slice(Math.max(0, restart));
  if (!series.length) return card("traffic", "Traffic", "no readings yet");
  const [before, now] = [series.at(-1 - AVERAGED_READINGS) ?? series[0], series.at(-1)];
  const added = (name) => now[name] - before[name];
  const answers = added("request_seconds_count");
  const tile = (label, value) => html("div", {}, html("b", {}, value), quiet(label));
  const milliseconds = (seconds) => (answers ? `${+(1000 * seconds).toPrecision(3)} ms` : "–");
  const { ok, ...others } = now.requests_total;
  return card("traffic", "Traffic", `${ok.toLocaleString("en")} answered, ${sum(Object.values(others)).toLocaleString("en")} not`,
    html("div", { class: "tiles" },
      tile("requests/s", (+rate(before, now).toPrecision(3)).toLocaleString("en")),
      tile("mean latency", milliseconds(added("request_seconds_sum") / answers)),
      tile("99% within", milliseconds(bound(before, now, 0.99 * answers))),
      tile("rows a batch", added("batch_size_count") ? (added("batch_size_sum") / added("batch_size_count")).toFixed(1) : "–")),
    sparkline(series.slice(1).map((totals, index) => rate(series[index], totals))));
}

const rate = (before, now) => (now.request_seconds_count - before.request_seconds_count) / (now.seconds - before.seconds || 1);

// The upper end of the first histogram bucket that holds this many of the new answers.
function bound(before, now, count) {
  const [old, counts] = [before.request_seconds_bucket, now.request_seconds_bucket];
  return parseFloat(Object.keys(counts).find((end) => counts[end] - old[end] >= count)) || Infinity;
}

function sparkline(rates) {
  const [width, height, most] = [580, 52, Math.max(1, ...rates)];
  const x = (index) => (width * index) / Math.max(1, rates.length - 1);
  const points = rates.map((value, index) => `${x(index)},${height - 2 - ((height - 8) * value) / most}`);
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Requests a second for up to a minute" },
    svg("line", { class: "grid", x1: 0, x2: width, y1: height - 2, y2: height - 2 }),
    svg("polyline", { points: points.join(" "), style: { fill: "none", stroke: colour(0), strokeWidth: 1.5 } }));
}
