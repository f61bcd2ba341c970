"use strict";
// viewer_clients.py describes the messages.
const FEED_TIMEOUT_S = 1.5;  // Without a frame, or without data from the server.
const RECONNECT_TIMEOUT_S = 4.5;
const RETRY_DELAY_S = 1;
const CONTROL_HOLD_MS = 1000;  // A node applies a control after acknowledging it, so its status can lag.
const IDLE_TIMEOUT_MS = 3000;
const SNAPSHOT_NOTICE_MS = 6000;
const DRAG_THRESHOLD_PX = 10;
// The id of each control that mirrors a server setting, and the property that holds its value.
const CONTROLS = {
  enabled: "checked", look: "value", strength: "valueAsNumber", denoise: "valueAsNumber", remove_snow: "checked",
};

const getElement = id => document.getElementById(id);
const canvas = getElement("video");
const context = canvas.getContext("2d", {alpha: false});
const stage = getElement("stage");
const wipe = getElement("wipe");
const isEmbedded = document.body.classList.contains("embedded");
const lastInputTimes = {};
let socket;
let lastMessageTime;
let sentControlCount = 0;
let lastStatus = null;
let rejection = "";  // The server's reason for rejecting the connection.
let bitmaps = [];
let snapshotWarning = "";
let snapshotTimer;
let idleTimer;
let dragStartX = null;
let isDragging = false;

function sendMessage(name, value) {
  if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify([name, value]));
}

function sendControl(name, value) {
  sentControlCount += 1;
  sendMessage(name, value);
}

function setText(id, text) {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;
}

function showNotice(text, isLost, warnings = []) {
  setText("notice", text);
  if (getElement("warnings").textContent !== warnings.join("")) {
    const items = warnings.map(textContent => Object.assign(document.createElement("li"), {textContent}));
    getElement("warnings").replaceChildren(...items);
  }
  document.body.classList.toggle("lost", isLost);
  if (isLost) for (const id of ["rate", "delay", "clarity"]) setText(id, "–");
}

function drawFrame() {
  const [output, raw] = bitmaps;
  if (!output) return;
  const {width, height} = output;
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, {width, height});
  stage.style.setProperty("--aspect", width / height);
  context.drawImage(output, 0, 0);
  const splitX = raw ? Math.round(wipe.value * width) : 0;
  if (splitX) {
    context.drawImage(raw, 0, 0, splitX, height, 0, 0, splitX, height);
    context.fillStyle = "#fff";
    context.fillRect(splitX, 0, Math.ceil(width / 640), height);
  }
  updateWipeLabels();
}

function updateWipeLabels() {
  const isAllRaw = lastStatus && (!lastStatus.enabled || lastStatus.failure);
  const rawFraction = isAllRaw ? 1 : bitmaps[1] ? wipe.valueAsNumber : 0;
  stage.style.setProperty("--wipe", `${100 * rawFraction}%`);
  getElement("raw-side").hidden = getElement("restored-side").hidden = !rawFraction || !bitmaps.length;
}

async function showFrame(sourceSocket, {sizes, chunks}, transferS) {
  const data = new Blob(chunks);
  const jpegs = [data.slice(0, sizes[0]), data.slice(sizes[0])].filter(jpeg => jpeg.size);
  const decoded = await Promise.all(jpegs.map(jpeg => createImageBitmap(jpeg)));
  await new Promise(requestAnimationFrame);  // A hidden tab stops here, so the server sends it no more frames.
  bitmaps.forEach(bitmap => bitmap.close());
  bitmaps = decoded;
  drawFrame();
  if (sourceSocket === socket) sendMessage("drawn", transferS);
}

function showControls(status) {
  getElement("controls").disabled = false;
  getElement("snapshot").disabled = status.age === null;
  getElement("strength").max = status.max_strength;
  getElement("denoise").max = status.max_denoise;
  if ([...getElement("look").options].map(option => option.value).join() !== status.looks.join()) {
    getElement("look").replaceChildren(...status.looks.map(look => new Option(look, look)));
  }
  if (status.control_count < sentControlCount) return;  // This status predates the pilot's last change.
  for (const [id, property] of Object.entries(CONTROLS)) {
    const isHeld = performance.now() - lastInputTimes[id] < CONTROL_HOLD_MS;
    if (!isHeld && getElement(id)[property] !== status[id]) getElement(id)[property] = status[id];
  }
  showSliderValues();
}

function showSliderValues() {
  setText("strength-value", getElement("strength").valueAsNumber.toFixed(2));
  setText("denoise-value", getElement("denoise").valueAsNumber.toFixed(1));
}

function isRecording(status) {
  return ["recording", "failed"].includes(status.recording.state);
}

function showRecording(status) {
  const {state, duration_s, free_bytes} = status.recording;
  const duration = new Date(1000 * duration_s).toISOString().slice(11, 19);
  const hasFrames = status.age !== null && status.age <= FEED_TIMEOUT_S;
  const badges = {
    recording: hasFrames ? `● REC ${duration}` : "● REC: no video",
    failed: "Recording failed",
    stopped: "Not recording",
    unavailable: "",
  };
  setText("recording-badge", badges[state]);
  getElement("recording-badge").classList.toggle("failed", state === "failed");
  setText("record", isRecording(status) ? "Stop recording" : "Record");
  getElement("record").disabled = state === "unavailable";
  getElement("record").title = state === "unavailable" ? "To record, add a destination such as dive.mkv" : "";
  setText("disk", free_bytes === null ? "–" : `${(free_bytes / 1e9).toFixed(1)} GB`);
}

function showStatus(status) {
  lastStatus = status;
  rejection = "";
  showControls(status);
  showRecording(status);
  updateWipeLabels();
  setText("rate", `${status.rate.toFixed(0)} Hz`);
  setText("delay", status.delay === null ? "–" : `${(1000 * status.delay).toFixed(0)} ms`);
  setText("clarity", status.clarity === null ? "–" : `${(100 * status.clarity).toFixed(0)}%`);
  const linkWarning = status.downscale > 1 && `slow link: the video is shown at 1/${status.downscale} size`;
  const warnings = [...status.warnings, linkWarning, snapshotWarning].filter(Boolean);
  if (status.age === null) showNotice("Waiting for the camera", true, warnings);
  else if (status.age > FEED_TIMEOUT_S) showNotice(`Feed lost: no picture for ${status.age.toFixed(0)} s`, true, warnings);
  else if (status.failure) showNotice(`Showing the raw picture: ${status.failure}`, false, warnings);
  else showNotice("", false, warnings);
}

function connectSocket() {
  const ownSocket = new WebSocket(new URL(`feed${location.search}`, location).href.replace(/^http/, "ws"));
  let drawQueue = Promise.resolve();
  let frame;
  socket = ownSocket;
  lastMessageTime = performance.now();
  sentControlCount = 0;
  socket.binaryType = "arraybuffer";
  socket.onopen = updateWipe;
  socket.onmessage = ({data}) => {
    lastMessageTime = performance.now();
    if (typeof data === "string") {
      const message = JSON.parse(data);
      if (message.rejection) rejection = message.rejection;
      else if (!message.jpeg_sizes) showStatus(message);
      else {
        const sizes = message.jpeg_sizes;
        frame = {sizes, chunks: [], remainingBytes: sizes[0] + (sizes[1] ?? 0), startTime: lastMessageTime};
      }
      return;
    }
    frame.chunks.push(data);
    frame.remainingBytes -= data.byteLength;
    const transferS = (lastMessageTime - frame.startTime) / 1000;
    if (!frame.remainingBytes) {
      const completeFrame = frame;
      drawQueue = drawQueue.then(() => showFrame(ownSocket, completeFrame, transferS)).catch(() => ownSocket.close());
    } else if (transferS > FEED_TIMEOUT_S) {  // The statuses are queued behind this frame.
      showNotice(`Slow link: the picture is over ${Math.floor(transferS)} s old`, true);
    }
  };
}

// A cut tether or a frozen server does not close the socket, so only a timeout reveals it.
function checkConnection() {
  const silenceS = (performance.now() - lastMessageTime) / 1000;
  const isClosed = socket.readyState === WebSocket.CLOSED;
  if (!isClosed && silenceS < FEED_TIMEOUT_S) return;
  showNotice(rejection || "Feed lost: no connection", true);
  setText("recording-badge", "");  // Its state is unknown.
  if (!isClosed && silenceS < RECONNECT_TIMEOUT_S) return;  // The controls may still reach the server.
  for (const id of ["controls", "record", "snapshot"]) getElement(id).disabled = true;
  if (silenceS < RETRY_DELAY_S) return;
  socket.onmessage = null;
  socket.close();
  connectSocket();
  fetch(location, {method: "HEAD"}).then(
    response => {
      if (response.status === 403) rejection = "Feed lost: the token has changed, so open the new URL";
    },
    () => rejection = "",
  );
}

function updateWipe() {
  sendMessage("raw", wipe.value > 0);
  drawFrame();
}

function dragWipe(event) {
  if (dragStartX === null) return;
  isDragging ||= Math.abs(event.clientX - dragStartX) > DRAG_THRESHOLD_PX;
  if (!isDragging) return;
  const box = stage.getBoundingClientRect();
  wipe.value = (event.clientX - box.left) / box.width;
  updateWipe();
}

function downloadSnapshot() {
  Object.assign(document.createElement("a"), {href: `snapshot${location.search}`, download: ""}).click();
  const ageS = lastStatus.age;
  snapshotWarning = ageS > FEED_TIMEOUT_S ? `the snapshot is ${ageS.toFixed(0)} s old, because the feed is lost` : "";
  clearTimeout(snapshotTimer);
  snapshotTimer = setTimeout(() => snapshotWarning = "", SNAPSHOT_NOTICE_MS);
}

function restartIdleTimer() {
  document.body.classList.remove("idle");
  clearTimeout(idleTimer);
  idleTimer = setTimeout(() => document.body.classList.add("idle"), IDLE_TIMEOUT_MS);
}

function setFullScreenLayout(isFullScreen) {
  document.body.classList.toggle("full-screen", isFullScreen);
  setText("full-screen", isFullScreen ? "Exit full screen" : "Full screen");
}

// Without the Fullscreen API, as on an iPhone, the video still fills the window.
function toggleFullScreen() {
  const isFullScreen = !document.body.classList.contains("full-screen");
  setFullScreenLayout(isFullScreen);
  if (isFullScreen && document.fullscreenEnabled) document.documentElement.requestFullscreen();
  else if (document.fullscreenElement) document.exitFullscreen();
}

function addControlListeners() {
  for (const [id, property] of Object.entries(CONTROLS)) {
    getElement(id).oninput = () => {
      lastInputTimes[id] = performance.now();
      sendControl(id, getElement(id)[property]);
      showSliderValues();
    };
  }
  wipe.oninput = updateWipe;
  stage.onpointerdown = event => {
    dragStartX = event.clientX;
    isDragging = false;
    stage.setPointerCapture(event.pointerId);
  };
  stage.onpointermove = dragWipe;
  stage.onpointerup = stage.onpointercancel = () => dragStartX = null;
  getElement("record").onclick = () => sendControl("record", !isRecording(lastStatus));
  getElement("snapshot").onclick = downloadSnapshot;
  getElement("full-screen").onclick = toggleFullScreen;
  document.onfullscreenchange = () => setFullScreenLayout(Boolean(document.fullscreenElement));
  // A tap reveals the controls at "click", not earlier, so that the same tap cannot press one of them.
  for (const type of ["click", "keydown", "input"]) document.addEventListener(type, restartIdleTimer);
  document.onpointermove = event => {
    if (event.pointerType === "mouse") restartIdleTimer();
  };
}

if (!isEmbedded) addControlListeners();
connectSocket();
setInterval(checkConnection, 250);
