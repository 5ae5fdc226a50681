// Trying a model on a photo.

function photoCard(model) {
  if (!model.task) return card("photo", "Try a photo", "", html("p", { class: "bad" }, `Not with this model: ${model.no_task}.`));
  const output = html("output", {}, quiet("Drop a photo here, or click to choose one."));
  let latest, address;

  async function send(file) {
    if (!file) return;
    const attempt = (latest = {});
    URL.revokeObjectURL(address);
    const own = (address = URL.createObjectURL(file));
    output.replaceChildren(quiet("Running…"));
    const route = `v2/models/${encodeURIComponent(model.name)}/versions/${model.version}/predict`;
    const nodes = await fetchJson(route, { method: "POST", body: file })
      .then(({ results }) => RESULT_VIEWS[model.task]?.(results[0], own, model) ?? [JSON.stringify(results[0])])
      .catch((error) => [html("span", { class: "bad" }, error.message)]);
    if (latest === attempt) output.replaceChildren(...nodes);
  }

  const hover = (over) => (event) => {
    event.preventDefault();
    box.classList.toggle("over", over);
    if (event.type === "drop") send(event.dataTransfer.files[0]);
  };
  const choose = () => {
    send(input.files[0]);
    input.value = ""; // so that choosing the same file again is a change
  };
  const input = html("input", { type: "file", accept: "image/*,.heic", onchange: choose });
  const box = html("label", { class: "drop", ondragover: hover(true), ondragleave: hover(false), ondrop: hover(false) }, input, output);
  return card("photo", "Try a photo", model.task, box);
}
