// The page's state, and keeping it current. A report has its plans inside, and asks for nothing.

const POLL_MILLISECONDS = 1000;
const SILENCE_MILLISECONDS = 2500;
const NO_ANSWER = "the server does not answer";
const report = JSON.parse(byId("report").textContent);
const view = { plans: report, revision: null, readings: [], title: null, shape: null };

const currentModel = () => view.plans.models.find((model) => model.title === view.title) ?? view.plans.models[0];

const deviceState = (reading) => `${reading?.set_aside_bytes} ${reading?.models.map((model) => [model.resident, model.page_ins])}`;

function drawDevice() {
  byId("device").replaceChildren(...deviceCards(view.plans.models, view.readings.at(-1)));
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
  const identity = `${model.title} ${model.task ?? model.no_task}`;
  const kept = byId("photo")?.dataset.model === identity && byId("photo");
  const photo = !report && model.takes_images && (kept || fill(photoCard(model), { "data-model": identity }, []));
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
      ` Its relative error against ONNX Runtime is ${check.error?.toPrecision(2) ?? "infinite"}, where ${check.tolerance} is allowed.`),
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
    html("div", { class: "choices", role: "group", "aria-label": "Input shape" }, quiet("program for the input"), shapes),
    html("div", { class: "row" }, arenaCard(program), pinningCard(plan.l2, program.batch)),
    layersCard(plan, program), termsCard());
}

function showState(text, kind) {
  if (byId("state").textContent !== text) Object.assign(byId("state"), { textContent: text, className: kind });
}

// An error's message is fit to show. A page that was opened as user:key@host cannot fetch relative to that.
async function fetchJson(route, options) {
  const response = await fetch(new URL(route, location.origin + location.pathname), options).catch(() => {
    throw new Error(NO_ANSWER);
  });
  if (response.status === 401) throw new Error("the key is no longer accepted; reload the page, and enter a valid one as the password");
  if (response.ok) return response.json();
  throw new Error(await response.json().then(({ error }) => error, () => `${NO_ANSWER} (${response.status} from a proxy)`));
}

// Says why nothing is current. Rates go, and the rest is dimmed.
function showStale(reason) {
  showState(view.answeredAt ? `${reason}; what is shown is from ${view.answeredAt.toLocaleTimeString()}` : reason, "bad");
  document.body.classList.add("stale");
  view.readings = [];
  byId("traffic")?.replaceWith(card("traffic", "Traffic", "unknown"));
}

async function poll() {
  setTimeout(poll, POLL_MILLISECONDS);
  if (view.polling || document.hidden) return;
  view.polling = true;
  const silence = setTimeout(() => showStale(NO_ANSWER), SILENCE_MILLISECONDS);
  const options = { signal: AbortSignal.timeout(30 * POLL_MILLISECONDS) };
  try {
    const reading = { ...(await fetchJson("status/traffic", options)), seconds: performance.now() / 1000 };
    const switched = deviceState(reading) !== deviceState(view.readings.at(-1));
    Object.assign(view, { readings: [...view.readings, reading].slice(-KEPT_READINGS), answeredAt: new Date() });
    showState(reading.ready ? "ready" : "loading", reading.ready ? "good" : "bad");
    document.body.classList.remove("stale");
    if (reading.revision !== view.revision) {
      Object.assign(view, { plans: await fetchJson("status/plans", options), revision: reading.revision });
      draw();
    } else if (switched) drawDevice();
    byId("traffic")?.replaceWith(trafficCard(view.readings, currentModel()));
  } catch (error) {
    view.revision = null;
    showStale(error.message);
  } finally {
    clearTimeout(silence);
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
