// One program's steps, and where its time goes.

const PROVIDER_COLOURS = { triton: colour(0), cudnn: colour(2), host: "var(--grey)" };

function layersCard(plan, program) {
  const times = plan.profiles[program.shape] ?? program.steps.map((step) => step.time_us);
  const [total, longest] = [sum(times), Math.max(...times)];
  const cell = (kind, ...children) => html("td", { class: kind }, children);
  const rows = program.steps.map((step, index) => {
    const time = times[index];
    const fused = step.nodes.length > 1 && html("span", { class: "quiet", title: step.nodes.join("\n") }, ` +${step.nodes.length - 1}`);
    return html("tr", {},
      cell("number quiet", index), cell("name", step.name, fused), cell("", step.op), cell("quiet", step.output?.join("×")),
      cell("", html("code", { title: step.reason ?? step.math }, quiet(`${step.provider} `), step.algorithm)),
      cell("number", time ? time.toFixed(1) : ""), cell("number", time ? `${((100 * time) / total).toFixed(1)}%` : ""),
      cell("", time ? stack([{ value: time, colour: PROVIDER_COLOURS[step.provider] }], longest) : ""));
  });
  const headings = ["", "layer", "op", "output", "kernel", "µs", "share", ""].map((heading, index) =>
    html("th", { class: index === 5 || index === 6 ? "number" : "" }, heading));
  const note = total ? `${total.toFixed(1)} µs in all, each timed alone` : "not timed";
  return card("layers", "Layers", `${rows.length} steps, ${note}`,
    html("div", { class: "scroll" }, html("table", {}, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, rows))));
}
