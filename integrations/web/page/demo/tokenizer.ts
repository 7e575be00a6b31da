// SmolLM2's tokenizer: byte-level BPE, with each digit on its own.

export interface TokenizerFile {
  model: { vocab: Record<string, number>; merges: (string | [string, string])[] };
}

const WORDS =
  /'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?[^\p{White_Space}\p{L}\p{N}]+|\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+|\p{N}/gu;

/** The vocabulary spells each byte as a visible character: its own, or else the next from U+0100 on. */
const LETTERS: string[] = [];
for (let byte = 0, spare = 256; byte < 256; byte++) {
  const isVisible = (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
  LETTERS.push(String.fromCharCode(isVisible ? byte : spare++));
}

export class Tokenizer {
  readonly #ids: Map<string, number>;
  readonly #pieces: string[] = [];
  readonly #ranks: Map<string, number>;

  constructor({ model }: TokenizerFile) {
    this.#ids = new Map(Object.entries(model.vocab));
    for (const [piece, id] of this.#ids) this.#pieces[id] = piece;
    this.#ranks = new Map(model.merges.map((pair, rank) => [Array.isArray(pair) ? pair.join(" ") : pair, rank]));
  }

  /** The id of a control token such as <|im_end|>. `encode` never gives one, whatever the text spells. */
  special(name: string): number {
    const id = this.#ids.get(name);
    if (id === undefined) throw new Error(`tokenizer.json has no ${name}`);
    return id;
  }

  encode(text: string): number[] {
    const words = text.split(/(\p{N})/u).flatMap((part) => part.match(WORDS) ?? []);
    return words.flatMap((word) => this.#merge(word)).map((piece) => this.#ids.get(piece) as number);
  }

  /** A character may span several tokens, so these go through a streaming `TextDecoder`. */
  bytes(id: number): Uint8Array {
    return Uint8Array.from(this.#pieces[id] ?? "", (letter) => LETTERS.indexOf(letter));
  }

  #merge(word: string): string[] {
    // The vocabulary lacks a few control bytes.
    const pieces = [...new TextEncoder().encode(word)].map((byte) => LETTERS[byte]).filter((it) => this.#ids.has(it));
    const rank = (at: number) => this.#ranks.get(`${pieces[at]} ${pieces[at + 1]}`) ?? Infinity;
    const ranks = pieces.slice(1).map((_, at) => rank(at));
    for (;;) {
      const best = ranks.reduce((least, each, at) => (each < ranks[least] ? at : least), 0);
      if (!(ranks[best] < Infinity)) return pieces;
      pieces.splice(best, 2, pieces[best] + pieces[best + 1]);
      ranks.splice(best, 1);
      for (const at of [best - 1, best]) if (at in ranks) ranks[at] = rank(at);
    }
  }
}
