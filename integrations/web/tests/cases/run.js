// Runs a case for web_support.py, which asks by a message to this worker, or by Node's standard input.
import * as lf from "longfold";
import * as anyDevice from "./any-device.js";
import * as demo from "./demo.js";
import * as shaders from "./shaders.js";
import * as webgpu from "./webgpu.js";

const CASES = { ...anyDevice, ...demo, ...shaders, ...webgpu };
/** One of each, so that a shader is compiled once. */
const devices = {};

export async function run({ name, target, given }) {
  try {
    devices[target] ??= await lf.openDevice(target);
    return { value: (await CASES[name](devices[target], given)) ?? null };
  } catch (error) {
    return { error: `${error}\n${error.stack}` };
  }
}

globalThis.onmessage = async ({ data }) => postMessage(await run(data));
