// The page's controls. Whatever a user, a model or a driver wrote goes in through `textContent` alone.
import { QUESTION, TEXT } from "./demo/sample.js";
import type { Reply, Request, Target } from "./worker.js";

const HUB = "https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main";

const element = <Kind extends HTMLElement = HTMLInputElement>(id: string) => document.getElementById(id) as Kind;
const starters = ["ask", "self-test", "benchmark"].map((id) => element(id));
let worker: Worker | undefined;

/** Runs a job, and shows its replies in the section "demo" or "device". */
function start(section: "demo" | "device", request: Request): void {
  const [status, output] = [element(`${section}-status`), element(`${section}-output`)];
  const bar = element<HTMLProgressElement>(`${section}-progress`);
  const setBusy = (isBusy: boolean) => {
    for (const button of starters) button.disabled = isBusy;
    element(`${section}-stop`).disabled = !isBusy;
    bar.hidden = !isBusy;
  };
  const show = (reply: Reply) => {
    if (reply.status) status.textContent = reply.status;
    if (reply.progress !== undefined) bar.value = reply.progress;
    if (reply.answer !== undefined) output.textContent = reply.answer;
    if (reply.line !== undefined) output.append(`${reply.line}\n`);
    for (const [name, figure] of Object.entries(reply.figures ?? {})) element(name).textContent = figure;
    if (reply.error !== undefined) {
      status.textContent = `Failed: ${reply.error}`;
      if (section === "device") output.append(`\n${status.textContent}\n`);
    }
    status.classList.toggle("failed", reply.error !== undefined);
    if (reply.isLast) setBusy(false);
  };
  const end = (reply: Reply) => {
    worker?.terminate();
    worker = undefined;
    show({ ...reply, isLast: true });
  };

  output.textContent = "";
  bar.removeAttribute("value");
  setBusy(true);
  show({ status: "Starting" });
  worker ??= new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  worker.onmessage = (event) => show(event.data);
  worker.onerror = (event) => end({ error: event.message ?? "the page's worker could not be started" });
  element(`${section}-stop`).onclick = () => end({ status: "Stopped" });
  worker.postMessage(request);
}

const target = () => element("target").value as Target;

element("hub").value = HUB;
element("text").value = TEXT;
element("question").value = QUESTION;
element("folder").onchange = () => {
  element("from-folder").checked = true;
};
element("file").onchange = async () => {
  const [file] = element("file").files ?? [];
  if (file) element("text").value = await file.text();
};
element<HTMLFormElement>("demo").onsubmit = (event) => {
  event.preventDefault();
  const source = element("from-folder").checked ? [...(element("folder").files ?? [])] : element("hub").value;
  start("demo", { job: "demo", source, text: element("text").value, question: element("question").value });
};
element("self-test").onclick = () => start("device", { job: "self-test", target: target() });
element("benchmark").onclick = () =>
  start("device", { job: "benchmark", target: target(), tokens: Number(element("context").value) });
element("copy").onclick = async () => {
  const output = element("device-output");
  try {
    await navigator.clipboard.writeText(output.textContent ?? "");
    element("device-status").textContent = "Copied";
  } catch {
    getSelection()?.selectAllChildren(output);
    element("device-status").textContent = "The browser did not let the page copy. The result is selected.";
  }
};
