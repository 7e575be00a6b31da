// The browser's end of page.h: makes the calls that the test program sends, on numbered objects.

const objects = new Map();
const ERROR_FILTERS = ["validation", "out-of-memory", "internal"];
const PATIENCE_SECONDS = 300;

async function requestAdapter() {
  const adapter = await navigator.gpu?.requestAdapter();
  if (!adapter) throw new Error("this browser has no WebGPU adapter");
  return adapter;
}

function catchErrors(device) {
  for (const filter of ERROR_FILTERS) device.pushErrorScope(filter);
}

// Accepts every call, and does nothing.
const inert = new Proxy({}, { get: (_target, name) => (name === "then" ? undefined : () => inert) });

// What a call without a target may name.
const functions = {
  async describeAdapter() {
    const { features, limits, info } = await requestAdapter();
    const numbers = {};
    for (const name in limits) numbers[name] = limits[name];
    return { features: [...features], limits: numbers, subgroupMinSize: info.subgroupMinSize };
  },

  async requestDevice(descriptor) {
    const device = await (await requestAdapter()).requestDevice(descriptor);
    catchErrors(device);
    return device;
  },

  // The first error of each kind since the last time, or "".
  async takeErrors(device) {
    const errors = await Promise.all(ERROR_FILTERS.map(() => device.popErrorScope()));
    catchErrors(device);
    return errors.map((error) => error?.message ?? "").join("");
  },

  // Why the pipeline could not be made, or "". Making it would take seconds, nearly all in SwiftShader. So the shader is
  // given too much workgroup memory: Chromium refuses that last, having checked the layout and the workgroup's size
  // and translated the shader, and says how much the shader uses.
  async checkPipeline(device, code, { layout, compute }) {
    const limit = device.limits.maxComputeWorkgroupStorageSize;
    const ballastBytes = limit + 16;
    const weighted =
      code.replace(new RegExp(`\\bfn ${compute.entryPoint}\\([^{]*\\{`), "$& ballast[0] = vec4u();") +
      `var<workgroup> ballast: array<vec4u, ${ballastBytes / 16}>;`;
    const module = device.createShaderModule({ code: weighted });
    const refusal = await device.createComputePipelineAsync({ layout, compute: { ...compute, module } }).then(
      () => "the pipeline was accepted with too much workgroup memory",
      (error) => error.message,
    );
    const total = refusal.match(/total use of workgroup storage \((\d+) bytes\)/);
    if (!total) return refusal;
    const used = total[1] - ballastBytes;
    return used > limit ? `the shader uses ${used} bytes of workgroup memory, and the limit is ${limit}` : "";
  },

  async readWords(buffer, offset, size) {
    await buffer.mapAsync(GPUMapMode.READ, offset, size);
    const words = [...new Uint32Array(buffer.getMappedRange(offset, size))];
    buffer.unmap();
    return words;
  },

  inertObject: () => inert,
  queueOf: (device) => device.queue,
  release: (id) => objects.delete(id),
};

function revive(_key, value) {
  if (value?.words) return new Uint32Array(value.words);
  return value?.object ? objects.get(value.object) : value;
}

async function makeCalls(lines) {
  let value;
  for (const line of lines) {
    const { target = functions, method, args, keepAs } = JSON.parse(line, revive);
    value = await target[method](...args);
    if (keepAs) objects.set(keepAs, value);
  }
  return JSON.stringify(value ?? null);
}

// Takes one call a line, and returns the last one's result. A shader that never ends fails the run.
function answer(lines) {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(reject, 1000 * PATIENCE_SECONDS, new Error(`no answer in ${PATIENCE_SECONDS} s`));
    makeCalls(lines).then(resolve, reject).finally(() => clearTimeout(timer));
  });
}
