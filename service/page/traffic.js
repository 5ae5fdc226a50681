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
  const failures = Object.entries(now.requests_total).filter(([outcome, count]) => outcome !== "ok" && count);
  const note = `${whole(now.requests_total.ok)} answered, ${whole(failed(now))} not` +
    (failures.length ? ` (${failures.map(([outcome, count]) => `${whole(count)} ${outcome}`).join(", ")})` : "") +
    (model.plan.memory.paged_bytes && "resident" in now ? `; ${now.resident ? "resident" : "evicted"}, after ${whole(now.page_ins)} page-ins` : "");
  const perSecond = (count) => (+rate(count, before, now).toPrecision(3)).toLocaleString("en");
  return card("traffic", "Traffic", note,
    html("div", { class: "tiles" },
      tile("answers/s", perSecond(answered)),
      tile("mean latency", answers ? duration(added("request_seconds_sum") / answers) : "–"),
      tile("99% within", answers ? bound(before, now, 0.99) : "–"),
      tile("rows a batch", added("batch_size_count") ? (added("batch_size_sum") / added("batch_size_count")).toFixed(1) : "–"),
      fill(tile("errors/s", perSecond(failed)), { id: "errors", class: failed(now) > failed(before) ? "bad" : "" }, [])),
    sparklines([answered, failed].map((count) => series.slice(1).map((totals, index) => rate(count, series[index], totals)))));
}

const whole = (count) => count.toLocaleString("en");
const answered = (totals) => totals.requests_total.ok;
const failed = (totals) => sum(Object.values(totals.requests_total)) - answered(totals);
const rate = (count, before, now) => (count(now) - count(before)) / (now.seconds - before.seconds || 1);
const duration = (seconds) => (seconds < 1 ? `${+(1000 * seconds).toPrecision(3)} ms` : `${+seconds.toPrecision(3)} s`);

// The upper end of the first histogram bucket that holds this share of the new answers. The last has no end.
function bound(before, now, share) {
  const added = (end) => now.request_seconds_bucket[end] - before.request_seconds_bucket[end];
  const ends = Object.keys(now.request_seconds_bucket).filter((end) => end !== "+Inf");
  const found = ends.find((end) => added(end) >= share * added("+Inf"));
  return found ? duration(+found) : `over ${duration(+ends.at(-1))}`;
}

function sparklines([answers, errors]) {
  const [width, height, most] = [580, 52, Math.max(1, ...answers, ...errors)];
  const x = (index) => (width * index) / Math.max(1, answers.length - 1);
  const line = (rates, stroke) => svg("polyline", {
    points: rates.map((value, index) => `${x(index)},${height - 2 - ((height - 8) * value) / most}`).join(" "),
    style: { fill: "none", stroke, strokeWidth: 1.5 },
  });
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Answers and errors a second for up to a minute" },
    svg("line", { class: "grid", x1: 0, x2: width, y1: height - 2, y2: height - 2 }),
    line(answers, colour(0)), errors.some(Boolean) && line(errors, "var(--bad)"));
}
