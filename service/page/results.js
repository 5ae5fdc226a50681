// Drawing a result of the predict route. A task's view takes the result, the photo's address and the model.

const LISTED = 8;
const MASK_SIDE = 800;
const pngAddress = (text) => `data:image/png;base64,${text}`;
const className = (label, index) => label ?? `class ${index}`;

// Hues step by the golden angle, which keeps neighbouring classes apart.
function classLevels(index) {
  const sixths = ((108 + 137.5 * index) % 360) / 60;
  return [5, 3, 1].map((start) => {
    const turn = (start + sixths) % 6;
    return Math.round(255 * (1 - 0.7 * Math.max(0, Math.min(turn, 4 - turn, 1))));
  });
}
const classColour = (index) => `rgb(${classLevels(index)})`;

// A browser cannot show every format that the server reads, so the frame has the result's shape either way.
function figure({ width, height }, address, maxHeight, ...layers) {
  const photo = html("img", { alt: "", src: address, onerror: () => photo.remove() });
  const style = { aspectRatio: `${width} / ${height}`, width: `min(100%, ${(maxHeight * width) / height}px)` };
  return html("div", { class: "figure", style }, photo, layers);
}

function scoreRows(scored, fillOf) {
  const rows = scored.slice(0, LISTED).map(({ label, index, score }) =>
    html("div", { class: "guess" }, html("span", {}, className(label, index)),
      stack([{ value: score, colour: fillOf(index) }], 1), html("span", { class: "number" }, `${(100 * score).toFixed(1)}%`)));
  return html("div", { class: "beside" }, rows, scored.length > LISTED && quiet(`and ${scored.length - LISTED} more`));
}

function detectionShapes({ label, index, box: [left, top, right, bottom], mask, keypoints }, number, { width, height }) {
  const [fill, unit] = [classColour(index), Math.max(width, height) / 100];
  return svg("g", {},
    mask && svg("mask", { id: `mask${number}` }, svg("image", { href: pngAddress(mask), width, height })),
    mask && svg("rect", { class: "mask", width, height, mask: `url(#mask${number})`, style: { fill } }),
    svg("rect", { class: "box", x: left, y: top, width: Math.max(0, right - left), height: Math.max(0, bottom - top), style: { stroke: fill } }),
    keypoints?.filter(([, , score = 1]) => score >= 0.5).map(([cx, cy]) => svg("circle", { cx, cy, r: unit, style: { fill } })),
    svg("text", { x: left + unit, y: top + 4 * unit, style: { fill, fontSize: `${3.6 * unit}px`, strokeWidth: 0.7 * unit } }, className(label, index)));
}

// The mask in colour, and how many of its pixels each class has.
async function colouredMask({ mask, width, height }) {
  const source = html("img", { src: pngAddress(mask) });
  await source.decode();
  const scale = Math.min(1, MASK_SIDE / Math.max(width, height));
  const canvas = html("canvas", { width: Math.ceil(scale * width), height: Math.ceil(scale * height) });
  const context = Object.assign(canvas.getContext("2d"), { imageSmoothingEnabled: false });
  context.drawImage(source, 0, 0, canvas.width, canvas.height);
  const pixels = context.getImageData(0, 0, canvas.width, canvas.height);
  const [counts, palette] = [Array(256).fill(0), Array.from({ length: 256 }, (_, index) => classLevels(index))];
  for (let at = 0; at < pixels.data.length; at += 4) {
    counts[pixels.data[at]] += 1;
    pixels.data.set(palette[pixels.data[at]], at);
  }
  context.putImageData(pixels, 0, 0);
  return { canvas, counts };
}

const RESULT_VIEWS = {
  classify: (result, address) => [figure(result, address, 88), scoreRows(result.predictions, () => colour(0))],
  detect: (result, address) => [
    figure(result, address, 260, svg("svg", { viewBox: `0 0 ${result.width} ${result.height}`, role: "img", "aria-label": "Boxes" },
      result.detections.map((each, number) => detectionShapes(each, number, result)).reverse())),
    result.detections.length ? scoreRows(result.detections, classColour) : quiet("Nothing was found."),
  ],
  async segment(result, address, { labels }) {
    const { canvas, counts } = await colouredMask(result);
    const shares = counts.map((count, index) => ({ index, label: labels[index], score: count / (canvas.width * canvas.height) }));
    return [figure(result, address, 260, canvas), scoreRows(shares.filter((each) => each.score).sort((a, b) => b.score - a.score), classColour)];
  },
  async image(result, address) {
    const made = html("img", { class: "made", alt: "The model's output", src: pngAddress(result.image) });
    await made.decode();
    return [figure(result, address, 88), made, quiet(`${result.width}×${result.height} to ${made.naturalWidth}×${made.naturalHeight}`)];
  },
  embed: (result, address) => [figure(result, address, 88), html("div", { class: "beside" }, `${result.embedding.length} numbers `,
    quiet(`${result.embedding.slice(0, LISTED).map((value) => +value.toPrecision(3)).join(", ")}${result.embedding.length > LISTED ? ", …" : ""}`))],
  text: (result, address) => [figure(result, address, 88), html("div", { class: "beside" },
    html("q", {}, result.text), quiet(` ${(100 * result.score).toFixed(1)}%`))],
};
