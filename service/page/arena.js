// The activation arena: each buffer is as tall as its bytes, and as wide as its lifetime.

function arenaCard(program) {
  const steps = program.steps.length;
  const top = Math.max(1, program.activation_bytes);
  const across = { from: 0, to: steps, ticks: ticks(0, steps - 1).filter(Number.isInteger), format: (step) => `step ${step}` };
  const { node, x, y } = plot("Buffers over time", 580, 222, across, { from: 0, to: top, ticks: byteTicks(top), format: size });
  program.layout.forEach((buffer, index) => {
    const [first, last] = [buffer.first_step, Math.min(buffer.last_step, steps - 1)];
    const story = `${size(buffer.bytes)}, from ${program.steps[first]?.name} to ${program.steps[last]?.name}`;
    node.append(svg("rect", {
      class: "buffer", x: x(first), width: x(last + 1) - x(first), y: y(buffer.offset + buffer.bytes),
      height: Math.max(1.5, y(0) - y(buffer.bytes)), rx: 1.5, style: { fill: colour(index) },
    }, svg("title", {}, story)));
  });
  node.append(svg("line", { class: "mark", x1: x(0), x2: x(steps), y1: y(program.peak_live_bytes), y2: y(program.peak_live_bytes) }));
  const apart = size(sum(program.layout.map((buffer) => buffer.bytes)));
  return card("arena", "Activation arena", `${program.layout.length} buffers, ${apart} in all, share ${size(program.activation_bytes)}`,
    node, html("p", { class: "quiet" }, `At most ${size(program.peak_live_bytes)} are needed at once (dashed).`));
}
