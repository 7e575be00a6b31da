// The WebAssembly module, which all devices of a thread share.
import instantiate, { type Module } from "longfold-module";
import { DeviceError, type FileCause, FileError, InvalidArgument, LongfoldError, OutOfMemory } from "./errors.js";

const ERRORS: Record<string, typeof LongfoldError> = { InvalidArgument, OutOfMemory, DeviceError };
/** It reads well in the library's messages, as in "load: the file is damaged". */
const PATH = "the file";

let loading: Promise<void> | undefined;
let module: Module | undefined;
let indices: Map<string, number>;

export function loadModule(): Promise<void> {
  loading ??= instantiate().then((instance) => {
    module = instance;
    indices = new Map(instance.functionNames().map((name, index) => [name, index]));
  });
  return loading;
}

function loaded(): Module {
  if (!module) throw new InvalidArgument("no device is open; begin with `await openDevice()`");
  return module;
}

/** Calls a function of native/module.cc, which checks the arguments. */
export function call<Result = void>(name: string, args: object): Result {
  const wasm = loaded();
  const stack = wasm.stackSave();
  try {
    const outcome = wasm.call(indices.get(name) ?? -1, args);
    if ("value" in outcome) return outcome.value as Result;
    if (outcome.failure === "FileError") throw new FileError(outcome.message, outcome.cause as FileCause);
    throw new (ERRORS[outcome.failure] ?? LongfoldError)(outcome.message);
  } finally {
    wasm.stackRestore(stack); // An exception of JavaScript's passes through the module's frames without that.
  }
}

/** The bytes that are in use in the WebAssembly heap, which holds at most 2 GiB. */
export function heapBytes(): number {
  return module ? call("heapBytes", {}) : 0;
}

/** Returns the bytes that `write` puts at a path. */
export function fileFrom(write: (path: string) => void): Uint8Array<ArrayBuffer> {
  const { FS } = loaded();
  write(PATH);
  try {
    return FS.readFile(PATH);
  } finally {
    FS.unlink(PATH);
  }
}

export function withFile<Result>(bytes: Uint8Array | ArrayBuffer, read: (path: string) => Result): Result {
  const { FS } = loaded();
  const view = bytes instanceof ArrayBuffer ? new Uint8Array(bytes) : bytes;
  if (!(view instanceof Uint8Array)) throw new InvalidArgument("load: the file must be a Uint8Array or an ArrayBuffer");
  FS.writeFile(PATH, view, { canOwn: true });
  try {
    return read(PATH);
  } finally {
    FS.unlink(PATH);
  }
}
