// Answers questions about a text. The cache is kept, so a second question reads only itself.
import { openDevice, type Sequence } from "longfold";
import { CHUNK, type Llama, loadLlama } from "./llama.js";
import { readJson, type Source } from "./model-files.js";
import { Tokenizer } from "./tokenizer.js";

const MOST_ANSWER_TOKENS = 120;

export interface Update {
  status?: string;
  /** From 0 to 1. */
  progress?: number;
  answer?: string;
  figures?: Partial<Record<"tokens" | "reading" | "writing" | "bytes" | "f16Bytes", string>>;
}

const megabytes = (bytes: number) => `${(bytes / 1e6).toFixed(1)} MB`;
const rate = (tokens: number, since: number) =>
  `${((1000 * tokens) / (performance.now() - since)).toFixed(1)} tokens/s`;

export class Reader {
  readonly #sequence: Sequence;
  /** The tokens in the cache. */
  #held: number[] = [];

  private constructor(
    readonly model: Llama,
    readonly tokenizer: Tokenizer,
  ) {
    this.#sequence = model.makeCache().sequence();
  }

  static async open(source: Source, report: (update: Update) => void): Promise<Reader> {
    const device = await openDevice("webgpu");
    try {
      report({ status: "Loading the model" });
      const tokenizer = new Tokenizer(await readJson(source, "tokenizer.json"));
      const model = await loadLlama(device, source, (done, total) =>
        report({ status: `Downloading the model: ${megabytes(done)} of ${megabytes(total)}`, progress: done / total }),
      );
      return new Reader(model, tokenizer);
    } catch (error) {
      device.dispose();
      throw error;
    }
  }

  close(): void {
    this.#sequence.cache.device.dispose();
  }

  async answer(text: string, question: string, report: (update: Update) => void): Promise<void> {
    const { tokenizer, model } = this;
    const [start, end] = [tokenizer.special("<|im_start|>"), tokenizer.special("<|im_end|>")];
    const turn = (words: string) => [start, ...tokenizer.encode(words), end, ...tokenizer.encode("\n")];
    const prompt = [...turn(`user\n${text}\n\n${question}`), start, ...tokenizer.encode("assistant\n")];
    const room = model.contextTokens - MOST_ANSWER_TOKENS;
    if (prompt.length > room) {
      throw new RangeError(`the text and the question have ${prompt.length} tokens, and this model takes ${room}`);
    }

    // The last token is read again in any case, for its logits.
    const kept = prompt.findIndex((token, at) => token !== this.#held[at] || at === prompt.length - 1);
    this.#sequence.truncate(kept);
    this.#held.length = kept;
    let logits: Float32Array = new Float32Array();
    let since = performance.now();
    for (let at = kept; at < prompt.length; at += CHUNK) {
      report({ status: `Reading the text: ${at} of ${prompt.length} tokens`, progress: at / prompt.length });
      logits = await this.#read(prompt.slice(at, at + CHUNK), report);
      report({ figures: { reading: rate(this.#held.length - kept, since) } });
    }

    const decoder = new TextDecoder();
    let answer = "";
    since = performance.now();
    for (let count = 1; count <= MOST_ANSWER_TOKENS; count++) {
      const next = logits.reduce((best, logit, token) => (logit > logits[best] ? token : best), 0);
      if (!Number.isFinite(logits[next])) throw new Error("the model's logits are not finite");
      if (next === end) return report({ status: "Done", progress: 1 });
      answer += decoder.decode(tokenizer.bytes(next), { stream: true });
      report({ status: "Answering", progress: 1, answer });
      logits = await this.#read([next], report);
      report({ figures: { writing: rate(count, since) } });
    }
    report({ status: `Stopped after ${MOST_ANSWER_TOKENS} tokens` });
  }

  async #read(tokens: number[], report: (update: Update) => void): Promise<Float32Array> {
    const logits = await this.model.read(this.#sequence, tokens);
    const count = this.#held.push(...tokens);
    const f16Bytes = megabytes(count * this.model.f16BytesPerToken);
    report({ figures: { tokens: `${count}`, bytes: megabytes(this.#sequence.cache.nbytes), f16Bytes } });
    return logits;
  }
}
