// Text from users and from the model enters the page only through textContent.
const $ = (id) => document.getElementById(id);
const state = { key: "", model: null, video: null, duration: 0, messages: [], busy: false, work: new AbortController() };

function make(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

const clock = (seconds) => `${Math.floor(seconds / 60)}:${(Math.floor((seconds % 60) * 10) / 10).toFixed(1).padStart(4, "0")}`;
const percent = (seconds) => `${(100 * seconds) / state.duration}%`;

function seek(seconds) {
  $("player").currentTime = seconds;
  $("now").style.left = percent(seconds);
}

function seeker(className, label, seconds, text = "") {
  const button = make("button", className, text);
  Object.assign(button, { type: "button", title: label, ariaLabel: label });
  button.addEventListener("click", (event) => {
    event.stopPropagation();
    seek(seconds);
  });
  return button;
}

// The server

async function call(path, body) {
  const headers = { Authorization: `Bearer ${state.key}`, "Content-Type": "application/json" };
  const sent = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, { headers, signal: state.work.signal, ...sent });
  if (response.status === 401) $("unlock").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (held + piece.value).split("\n\n");
    held = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection to the server was lost.");
}

// Unlike fetch, this tells how far an upload has come.
function upload(file) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest(), form = new FormData();
    form.append("file", file);
    request.open("POST", "v1/files");
    request.setRequestHeader("Authorization", `Bearer ${state.key}`);
    request.responseType = "json";
    request.upload.onprogress = (event) => showProgress("Uploading", event.loaded / event.total);
    request.onload = () => (request.response?.id ? resolve(request.response.id) : reject(new Error(request.response?.error.message)));
    request.onerror = () => reject(new Error("The upload has failed. The file may be over the server's limit."));
    request.onabort = () => reject(state.work.signal.reason);
    state.work.signal.addEventListener("abort", () => request.abort());
    request.send(form);
  });
}

async function connect() {
  try {
    state.model = $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    $("unlock").hidden = true;
    showStatus("");
  } catch (error) {
    showStatus(error.message, true);
  }
}

// The video

function showStatus(text, failed = false) {
  Object.assign($("status"), { textContent: text, className: failed ? "error" : "soft" });
  $("progress").hidden = true;
}

function showProgress(step, share) {
  if ($("status").textContent !== `${step}…`) showStatus(`${step}…`);
  $("progress").hidden = false;
  if (share === null) $("progress").removeAttribute("value");
  else $("progress").value = share;
}

async function open(file) {
  state.work.abort();
  const work = new AbortController();
  Object.assign(state, { video: null, messages: [], work });
  for (const control of $("ask").elements) control.disabled = true;
  for (const id of ["timeline", "legend", "transcript"]) $(id).hidden = true;
  for (const id of ["log", "scores", "marks"]) $(id).replaceChildren();
  URL.revokeObjectURL($("player").src);
  Object.assign($("player"), { src: URL.createObjectURL(file), hidden: false });
  document.body.classList.add("opened");
  try {
    const video = { url: await upload(file) };
    showProgress("Opening", null);
    for await (const event of events(await call("v1/encode", { video_url: video }))) {
      if (event.object === "progress") showProgress(event.step, event.share);
      else showVideo(file.name, video, event);
    }
  } catch (error) {
    if (!work.signal.aborted) showStatus(error.message, true);
  }
}

function showVideo(name, video, { duration, transcript, warnings }) {
  Object.assign(state, { video, duration });
  const unplayable = $("player").error ? ["This browser cannot play it, but you can ask about it."] : [];
  showStatus([`${name}, ${clock(duration)} long, is ready.`, ...unplayable, ...warnings].join(" "));
  const lines = transcript.map(([start, , words]) => {
    const line = make("li", "");
    line.append(seeker("time", `Go to ${clock(start)}`, start, clock(start)), words);
    return line;
  });
  $("transcript").querySelector("ol").replaceChildren(...lines);
  $("transcript").hidden = !lines.length;
  $("timeline").hidden = $("legend").hidden = false;
  for (const control of $("ask").elements) control.disabled = false;
  $("question").focus();
}

function showEvidence({ times, scores, source, spans, heard, keyframes }) {
  const most = Math.max(...scores), edges = [0, ...times.slice(1).map((time, at) => (time + times[at]) / 2), state.duration];
  const bars = scores.map((score, at) => {
    const bar = make("div", "score"), height = source === "scores" ? 1 / (1 + Math.exp(-score)) : score / most;
    Object.assign(bar.style, { left: percent(edges[at]), width: percent(edges[at + 1] - edges[at]), height: `${100 * height}%` });
    return bar;
  });
  const boxes = spans.map(([start, end], at) => {
    const box = seeker(at < heard.length ? "span heard" : "span", `${clock(start)} to ${clock(end)}`, start);
    Object.assign(box.style, { left: percent(start), width: percent(end - start) });
    return box;
  });
  const dots = [...new Set(keyframes.flat())].sort((a, b) => a - b).map((time) => {
    const dot = seeker("keyframe", `Keyframe at ${clock(time)}`, time);
    dot.style.left = percent(time);
    return dot;
  });
  $("scores").replaceChildren(...bars);
  $("marks").replaceChildren(...boxes, ...dots);
}

// The chat

async function answer(question, reply) {
  const text = { type: "text", text: question };
  const content = state.messages.length ? [text] : [{ type: "video_url", video_url: state.video }, text];
  const messages = [...state.messages, { role: "user", content }];
  let last;
  for await (last of events(await call("v1/chat/completions", { model: state.model, messages, stream: true }))) {
    reply.textContent += last.choices[0].delta.content ?? "";
    $("log").scrollTop = $("log").scrollHeight;
  }
  state.messages = [...messages, { role: "assistant", content: reply.textContent }];
  if (last.choices[0].finish_reason === "length") reply.append(make("span", "soft", " (cut short)"));
  // Behind a load balancer another server may get this call, and the answer stands without it.
  await call(`v1/chat/completions/${last.id}/evidence`).then((response) => response.json()).then(showEvidence, () => {});
}

async function find(query, reply) {
  const found = await (await call("v1/ground", { video_url: state.video, query })).json();
  showEvidence(found);
  found.spans.forEach(([start, end], at) => {
    const label = `${clock(start)} to ${clock(end)}`;
    reply.append(seeker("time", label, start, label), at < found.heard.length ? `heard: “${found.heard[at][2]}”\n` : "seen\n");
  });
  if (found.spans.length) seek(found.spans[0][0]);
  else reply.textContent = "Not found.";
}

async function submit(event) {
  event.preventDefault();
  const text = $("question").value.trim(), work = state.work;
  if (!text || state.busy) return;
  const asksWhen = /^when (does|do|did|is|are|was|were|can) /i.test(text);
  const query = event.submitter?.value === "when" || asksWhen ? text : null;
  const reply = make("div", "");
  $("log").append(make("div", "mine", query && !asksWhen ? `When: ${text}` : text), reply);
  $("question").value = "";
  state.busy = $("log").ariaBusy = true;
  try {
    await (query ? find(query, reply) : answer(text, reply));
  } catch (error) {
    if (!work.signal.aborted) reply.append(make("span", "error", error.message));
  }
  state.busy = $("log").ariaBusy = false;
  $("log").scrollTop = $("log").scrollHeight;
}

$("ask").addEventListener("submit", submit);
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  state.key = $("key").value;
  connect();
});
$("file").addEventListener("change", ({ target }) => target.files.length && open(target.files[0]));
$("player").addEventListener("timeupdate", () => ($("now").style.left = percent($("player").currentTime)));
$("timeline").addEventListener("click", (event) => {
  const { left, width } = $("timeline").getBoundingClientRect();
  seek(((event.clientX - left) / width) * state.duration);
});
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    if (kind === "drop" && event.dataTransfer.files.length) open(event.dataTransfer.files[0]);
  });
}
connect();
