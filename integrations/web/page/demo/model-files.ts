// A model's files, from a hub or from a folder that the user picked.

/** A URL that file names are appended to, or the files of a folder. */
export type Source = string | File[];
export type Progress = (done: number, total: number) => void;

export interface Weight {
  shape: number[];
  /** bf16 */
  bytes: Blob;
}

export async function readFile(source: Source, name: string, progress: Progress = () => {}): Promise<Blob> {
  if (typeof source !== "string") {
    const file = source.find((each) => each.name === name);
    if (!file) throw new Error(`the folder has no ${name}`);
    return file;
  }
  const url = `${source.replace(/\/$/, "")}/${name}`;
  const response = await fetch(url).catch((error) => {
    throw new Error(`${url} cannot be reached: ${error.message}`);
  });
  if (!response.ok || !response.body) throw new Error(`${url} answered with the status ${response.status}`);
  const total = Number(response.headers.get("content-length"));
  let done = 0;
  const counter = new TransformStream<Uint8Array, Uint8Array>({
    transform(chunk, output) {
      done += chunk.length;
      progress(done, Math.max(done, total));
      output.enqueue(chunk);
    },
  });
  return new Response(response.body.pipeThrough(counter)).blob();
}

export async function readJson<Contents>(source: Source, name: string): Promise<Contents> {
  const text = await (await readFile(source, name)).text();
  try {
    return JSON.parse(text);
  } catch {
    throw new Error(`${name} is not valid JSON`);
  }
}

/** A function from a name in model.safetensors to that weight, whose bytes are not read yet. */
export async function readWeights(source: Source, progress: Progress): Promise<(name: string) => Weight> {
  const file = await readFile(source, "model.safetensors", progress);
  let start: number;
  let header: Record<string, { dtype: string; shape: number[]; data_offsets: [number, number] }>;
  try {
    start = 8 + new DataView(await file.slice(0, 8).arrayBuffer()).getUint32(0, true);
    header = JSON.parse(await file.slice(8, start).text());
  } catch {
    throw new Error("model.safetensors is damaged: its header cannot be read");
  }
  return (name) => {
    if (header[name]?.dtype !== "BF16") throw new Error(`model.safetensors has no ${name} in bf16`);
    const [begin, end] = header[name].data_offsets;
    if (start + end > file.size) throw new Error("model.safetensors is cut short");
    return { shape: header[name].shape, bytes: file.slice(start + begin, start + end) };
  };
}
