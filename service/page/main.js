// The page's state, and keeping it current. A report has its plans inside, and asks for nothing.

const POLL_MILLISECONDS = 1000;
const report = JSON.parse(byId("report").textContent);
const view = { plans: report, revision: null, readings: [], title: null, shape: null };

const currentModel = () => view.plans.models.find((model) => model.title === view.title) ?? view.plans.models[0];

function drawDevice() {
  byId("device").replaceChildren(...deviceCards(view.plans.models, view.readings.at(-1)?.set_aside_bytes));
}

function draw() {
  const { version, gpu, models } = view.plans;
  const model = currentModel();
  byId("machine").textContent = `${version} on ${gpu || "the CPU"}`;
  drawDevice();
  byId("tabs").replaceChildren(...choices(models.map((each) => each.title), model?.title, (title) => {
    view.title = title;
    draw();
  }));
  if (!model) return byId("model").replaceChildren(html("p", { class: "quiet" }, "No model is loaded."));
  // A photo's answer stays when only the plans have changed.
  const kept = byId("photo")?.dataset.title === model.title && byId("photo");
  const photo = !report && model.takes_images && (kept || fill(photoCard(model), { "data-title": model.title }, []));
  const live = html("div", { class: "row" }, !report && trafficCard(view.readings, model), photo);
  byId("model").replaceChildren(facts(model), live, html("div", { id: "program" }));
  drawProgram();
}

function facts({ plan, detail, given_up, ignored_fields }) {
  const check = plan.precision_checks.at(-1);
  const where = plan.programs.length
    ? `${plan.device} in ${plan.precision}, with the ${plan.planner} planner.`
    : `On ONNX Runtime's CPU provider in ${plan.precision}, so it has no kernels to show: ${detail}.`;
  return html("p", { id: "facts", class: "facts quiet" }, where,
    check && html("span", { class: check.passed ? "" : "bad" },
      ` Off ONNX Runtime by ${check.error?.toPrecision(2) ?? "any amount"}, where ${check.tolerance} is allowed.`),
    given_up && html("span", { class: "bad" }, ` To fit the memory limit, it gave up ${given_up}.`),
    ignored_fields.length > 0 && ` Ignored in config.pbtxt: ${ignored_fields.join(", ")}.`);
}

function drawProgram() {
  const { plan } = currentModel();
  const program = plan.programs.find((each) => each.shape === view.shape) ?? plan.programs[0];
  if (!program) return;
  const shapes = choices(plan.programs.map((each) => each.shape), program.shape, (shape) => {
    view.shape = shape;
    drawProgram();
  });
  byId("program").replaceChildren(
    html("div", { class: "choices", role: "group", "aria-label": "Input shape" }, quiet("input"), shapes),
    html("div", { class: "row" }, arenaCard(program), pinningCard(plan.l2, program.batch)),
    layersCard(plan, program));
}

function showState(text, kind) {
  if (byId("state").textContent !== text) Object.assign(byId("state"), { textContent: text, className: kind });
}

async function fetchJson(route) {
  const response = await fetch(route, { signal: AbortSignal.timeout(30 * POLL_MILLISECONDS) });
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}

async function poll() {
  setTimeout(poll, POLL_MILLISECONDS);
  if (view.polling || document.hidden) return;
  view.polling = true;
  try {
    const reading = { ...(await fetchJson("status/traffic")), seconds: performance.now() / 1000 };
    const switched = reading.set_aside_bytes !== view.readings.at(-1)?.set_aside_bytes;
    view.readings = [...view.readings, reading].slice(-KEPT_READINGS);
    showState(reading.ready ? "ready" : "loading", reading.ready ? "good" : "bad");
    if (reading.revision !== view.revision) {
      Object.assign(view, { plans: await fetchJson("status/plans"), revision: reading.revision });
      draw();
    } else if (switched) drawDevice();
    byId("traffic")?.replaceWith(trafficCard(view.readings, currentModel()));
  } catch (error) {
    view.revision = null;
    showState(`the server does not answer (${error.message})`, "bad");
  } finally {
    view.polling = false;
  }
}

if (report) {
  showState("a report from convserve plan", "quiet");
  draw();
} else {
  byId("links").hidden = false;
  poll();
}
