// The page's model, tokenizer and benchmark, for Python to check.
import { timeDecode } from "../../page/benchmark.js";
import { loadLlama } from "../../page/demo/llama.js";
import { readJson } from "../../page/demo/model-files.js";
import { Tokenizer } from "../../page/demo/tokenizer.js";
import { toBase64 } from "./support.js";

export async function tokenizes(_device, { source, texts }) {
  const tokenizer = new Tokenizer(await readJson(source, "tokenizer.json"));
  return texts.map((text) => {
    const ids = tokenizer.encode(text);
    return { ids, text: new TextDecoder().decode(Uint8Array.from(ids.flatMap((id) => [...tokenizer.bytes(id)]))) };
  });
}

/** The logits after each chunk, and the cache after the last. */
export async function givesLogits(device, { source, chunks, options }) {
  const model = await loadLlama(device, source, () => {});
  const sequence = model.makeCache(options).sequence();
  const logits = [];
  for (const tokens of chunks) logits.push([...(await model.read(sequence, tokens))]);
  return { logits, file: toBase64(await sequence.save()) };
}

export const timesDecode = timeDecode;
