// What the models on the GPU share: its memory and its L2.

const sized = (label, value, fill) => ({ label: `${label} ${size(value)}`, value, colour: fill });

function deviceCards(models, reading) {
  const onGpu = models.filter((model) => model.plan.programs.length);
  if (onGpu.length) return [memoryCard(onGpu, reading?.models ?? []), cacheCard(onGpu, reading?.set_aside_bytes)];
  return models.slice(0, 1).map(({ plan: { l2 }, detail }) => card("cache", "L2 cache", `nothing is pinned (${l2.mode})`,
    html("p", { class: "quiet" }, `L2 pinning keeps weights in the cache of a Hopper GPU, and no model runs on a GPU: ${detail}.`)));
}

function memoryCard(models, totals) {
  const memory = models[0].plan.memory;
  const totalsOf = (model) => totals.find(({ name, version }) => name === model.name && version === model.version);
  const weights = models.map((model, index) => sized(model.title, model.plan.weight_bytes, colour(index)));
  const resident = weights.filter((_, index) => !memory.paged_bytes || totalsOf(models[index])?.resident);
  const spare = memory.resident_bytes - sum(resident.map((part) => part.value));
  const parts = [
    ...resident,
    ...(memory.paged_bytes ? [sized("room for weights", Math.max(0, spare), "transparent")] : []),
    sized("activations", memory.activation_bytes, "var(--grey)"),
    sized("workspace", memory.workspace_bytes, "var(--quiet)"),
    sized("staging", memory.inbound_bytes + memory.outbound_bytes, "var(--ink)"),
    ...(memory.streams > 1 ? [sized(`the rest of ${memory.streams} streams`, memory.other_streams_bytes, "var(--grey)")] : []),
  ];
  parts.push(sized("graphs and rounding", memory.total_bytes - sum(parts.map((part) => part.value)), "var(--line)"));
  const limit = memory.limit_bytes === null ? "" : ` of ${size(memory.limit_bytes)} allowed`;
  return card("memory", "GPU memory", `${size(memory.total_bytes)}${limit}, beyond the context and libraries`,
    stack(parts, memory.limit_bytes ?? memory.total_bytes), legend(parts),
    memory.paged_bytes > 0 && html("p", { id: "paging", class: "quiet" }, `${size(memory.paged_bytes)} of weights are paged from the host.`,
      totals.length > 0 && ` ${resident.length} of ${models.length} models are resident, after ${whole(sum(totals.map((each) => each.page_ins ?? 0)))} page-ins.`));
}

function cacheCard(models, liveSetAside) {
  const l2 = models[0].plan.l2;
  const verdict = html("p", {}, html("code", { class: l2.active ? "good" : "quiet" }, l2.reason), " ", quiet(l2.detail));
  if (!l2.active) return card("cache", "L2 cache", `nothing is pinned (${l2.mode})`, verdict);
  const parts = models.map((model, index) => sized(model.title, model.plan.l2.pinned_weight_bytes, colour(index)));
  parts.push(sized("activations", Math.max(...models.map((m) => m.plan.l2.pinned_activation_bytes)), "var(--grey)"));
  const setAside = Math.max(l2.set_aside_bytes, l2.requested_bytes);
  parts.push(sized("set aside, unused", Math.max(0, setAside - sum(parts.map((part) => part.value))), "var(--line)"));
  const released = l2.mode === "auto" && (liveSetAside ?? l2.set_aside_bytes) !== l2.requested_bytes;
  const note = `${size(l2.requested_bytes)} of ${size(l2.cache_bytes)} set aside (${l2.mode})`;
  return card("cache", "L2 cache", released ? `${note}, released while larger batches run, which pinning would slow` : note,
    stack(parts, l2.cache_bytes), legend(parts.filter((part) => part.value)), verdict);
}
