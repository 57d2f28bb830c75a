// The worklist page. Everything from the box goes into the page as text, never as markup.
"use strict";

const REFRESH_MS = 5000;
const PAGE_SIZE = 50;
const DELIVERY = { none: "not sent", waiting: "waiting to be sent", delivered: "delivered", refused: "refused" };
const SEQUENCES = { t1: "T1", t1c: "contrast T1", t2: "T2", flair: "FLAIR" };
const LABELS = { tumor: "tumour", notumor: "no tumour" };
const byId = (id) => document.getElementById(id);
const shown = new Map(); // by key: the exam as JSON, and its card
let offset = 0;
let latestRequest = 0;

async function call(path, method = "GET") {
  const token = sessionStorage.getItem("token");
  const response = await fetch(path, { method, headers: token ? { Authorization: `Bearer ${token}` } : {} });
  if (response.status === 401) {
    byId("sign-in").hidden = false;
    throw new Error(token ? "That token is wrong." : "");
  }
  if (!response.ok && path !== "healthz") throw new Error((await response.json()).error);
  return response;
}

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text ?? "", className });
}

function button(text, path, method) {
  const made = element("button", text);
  made.addEventListener("click", () => call(path, method).then(refresh, complain));
  return made;
}

function answer(result) {
  if (!result.label) return result.status;
  const words = [LABELS[result.label] ?? result.label];
  if (result.tumour_probability != null) {
    words.push(`(probability of a tumour: ${Math.round(100 * result.tumour_probability)} %)`);
  }
  return words.join(" ") + (result.status === "ok" ? "" : ", uncertain");
}

function size(exam) {
  if (exam.volume_ml == null) return null;
  const others = exam.lesions > 1 ? `, the likeliest of ${exam.lesions} lesions` : "";
  const where = exam.sequence ? ` on ${SEQUENCES[exam.sequence] ?? exam.sequence}` : "";
  return `${exam.volume_ml.toFixed(1)} ml, ${Math.round(exam.diameter_mm)} mm${where}${others}`;
}

function seriesLine(series) {
  const words = [LABELS[series.label] ?? series.label ?? series.status];
  if (series.volume_ml != null) words.push(`${series.volume_ml.toFixed(1)} ml`);
  if (series.status === "uncertain") words.push("uncertain");
  return `${SEQUENCES[series.sequence] ?? series.sequence ?? "series"}: ${words.join(", ")}`;
}

function figure(exam, { file, caption }) {
  const image = Object.assign(document.createElement("img"), { alt: caption, width: 160, height: 160 });
  image.addEventListener("click", () => image.classList.toggle("large"));
  image.addEventListener("load", () => URL.revokeObjectURL(image.src));
  call(`exams/${exam.key}/images/${file}`)
    .then((response) => response.blob())
    .then((blob) => (image.src = URL.createObjectURL(blob)), () => {});
  const made = element("figure");
  made.append(image, element("figcaption", caption));
  return made;
}

function card(exam) {
  const made = element("article", "", "wide");
  made.dataset.rank = exam.rank;
  made.classList.toggle("seen", exam.is_seen);
  const heading = element("h3", `${exam.accession_number ?? exam.origin ?? `exam ${exam.key.slice(0, 8)}`} `);
  heading.append(element("span", exam.rank, "status"));
  const facts = [
    new Date(exam.received).toLocaleString(),
    exam.description,
    exam.revision > 1 && `revision ${exam.revision}`,
    exam.is_arriving ? "images are arriving" : DELIVERY[exam.delivery],
  ];
  const remarks = [exam.set_aside && `Set aside: ${exam.set_aside}`, exam.reason, ...(exam.notes ?? [])];
  const series = (exam.series ?? []).map(seriesLine);
  const images = element("div", "", "slices");
  images.append(...(exam.key_images ?? []).map((one) => figure(exam, one)));
  const actions = element("div", "", "controls");
  const seen = `exams/${exam.key}/seen`;
  actions.append(
    exam.is_seen ? button("Mark as not seen", seen, "DELETE") : button("Seen", `${seen}?revision=${exam.revision ?? 0}`, "PUT"),
  );
  if (exam.can_retry) actions.append(button("Retry", `exams/${exam.key}/retry`, "POST"));
  made.append(
    heading,
    element("p", [answer(exam), size(exam)].filter(Boolean).join(" · "), "answer"),
    ...[facts.filter(Boolean).join(" · "), ...remarks, series.join(" · ")].filter(Boolean).map((text) => element("p", text)),
    images,
    actions,
  );
  return made;
}

function show(page) {
  const cards = new Map(
    page.exams.map((exam) => {
      const json = JSON.stringify(exam);
      const earlier = shown.get(exam.key);
      return [exam.key, earlier?.json === json ? earlier : { json, card: card(exam) }];
    }),
  );
  const wanted = [...cards.values()].map((one) => one.card);
  const present = [...byId("exams").children];
  if (wanted.length !== present.length || wanted.some((one, index) => one !== present[index])) {
    byId("exams").replaceChildren(...wanted);
  }
  shown.clear();
  cards.forEach((one, key) => shown.set(key, one));
  byId("count").textContent = page.total ? `${offset + 1} to ${offset + wanted.length} of ${page.total}` : "No exams";
  byId("previous").hidden = offset === 0;
  byId("next").hidden = offset + PAGE_SIZE >= page.total;
}

function showHealth(health) {
  const troubles = [...health.faults, ...health.warnings];
  const sentences = [
    troubles.length ? troubles.join("; ") : "The box is running normally",
    `Model: ${health.model}`,
    health.unsent && `Results waiting to be sent: ${health.unsent}`,
    health.set_aside && `Exams set aside: ${health.set_aside}`,
  ];
  byId("health").textContent = `${sentences.filter(Boolean).join(". ")}.`;
  byId("health").className = troubles.length ? "trouble" : "";
}

function complain(error) {
  const isOffline = error instanceof TypeError;
  byId("health").textContent = isOffline ? "The box doesn't answer, so this list may be out of date." : error.message;
  byId("health").className = "trouble";
}

async function refresh() {
  const request = ++latestRequest;
  const query = new URLSearchParams({ search: byId("search").value, seen: byId("with-seen").checked, offset });
  try {
    const page = await (await call(`exams?${query}`)).json();
    const health = await (await call("healthz")).json();
    if (request !== latestRequest) return;
    if (offset && !page.exams.length) return turn(-1);
    byId("sign-in").hidden = true;
    byId("filters").hidden = false;
    show(page);
    showHealth(health);
  } catch (error) {
    complain(error);
  }
}

function turn(pages) {
  offset = Math.max(0, offset + pages * PAGE_SIZE);
  refresh();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  refresh();
});
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("filters").addEventListener("input", () => turn(-Infinity));
byId("previous").addEventListener("click", () => turn(-1));
byId("next").addEventListener("click", () => turn(1));
setInterval(refresh, REFRESH_MS);
refresh();
