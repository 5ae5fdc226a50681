// Trying a model on a photo.

function photoCard(model) {
  const preview = html("img", { alt: "", hidden: "", onerror: () => (preview.hidden = true) });
  const output = html("output", {}, quiet("Drop a photo here, or click to choose one."));
  let latest;

  async function send(file) {
    if (!file) return;
    latest = file;
    URL.revokeObjectURL(preview.src);
    Object.assign(preview, { src: URL.createObjectURL(file), hidden: false });
    output.replaceChildren(quiet("Running…"));
    const lines = await runPhoto(model, file).catch((error) => [html("span", { class: "bad" }, error.message)]);
    if (latest === file) output.replaceChildren(...lines);
  }

  const hover = (over) => (event) => {
    event.preventDefault();
    box.classList.toggle("over", over);
    if (event.type === "drop") send(event.dataTransfer.files[0]);
  };
  const input = html("input", { type: "file", accept: "image/*,.heic", onchange: () => send(input.files[0]) });
  const box = html("label", { class: "drop", ondragover: hover(true), ondragleave: hover(false), ondrop: hover(false) }, input, preview, output);
  return card("photo", "Try a photo", "", box);
}

async function runPhoto(model, file) {
  const route = `v2/models/${encodeURIComponent(model.name)}/versions/${model.version}/image`;
  const answer = await (await fetch(route, { method: "POST", body: file })).json();
  if (answer.error) throw new Error(answer.error);
  if (!answer.predictions) {
    return answer.outputs.map((tensor) => html("div", {}, tensor.name, quiet(` ${tensor.datatype} ${tensor.shape.join("×")}`)));
  }
  return answer.predictions.map(({ label, index, score }) =>
    html("div", { class: "guess" }, html("span", {}, label ?? `class ${index}`),
      stack([{ value: score, colour: colour(0) }], 1), html("span", { class: "number" }, `${(100 * score).toFixed(1)}%`)));
}
