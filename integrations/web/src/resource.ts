import { call } from "./native.js";

type Children = Set<WeakRef<Resource>>;

/** Frees what was never disposed of, when and if the garbage collector finds it. */
const forgotten = new FinalizationRegistry<{ id: number; self: WeakRef<Resource>; siblings?: Children }>(
  ({ id, self, siblings }) => {
    siblings?.delete(self);
    call("release", { id });
  },
);

declare global {
  interface SymbolConstructor {
    readonly dispose: unique symbol;
  }
}

/** Something that holds memory outside the reach of the garbage collector. */
export abstract class Resource {
  readonly #id: number;
  readonly #owner: Resource | undefined;
  readonly #self: WeakRef<Resource> = new WeakRef(this);
  readonly #children: Children = new Set();
  #isDisposed = false;

  /** @internal */
  constructor(id: number, owner?: Resource) {
    this.#id = id;
    this.#owner = owner;
    const siblings = owner ? owner.#children.add(this.#self) : undefined;
    forgotten.register(this, { id, self: this.#self, siblings }, this);
  }

  /** @internal Its number in the module. */
  get id(): number {
    return this.#id;
  }

  /** Frees its memory and that of all that was made from it. Submit the encoders that use it first. */
  dispose(): void {
    if (this.#isDisposed) return;
    this.#isDisposed = true;
    for (const child of this.#children) child.deref()?.dispose();
    if (this.#owner) this.#owner.#children.delete(this.#self);
    forgotten.unregister(this);
    this.freeing(() => call("release", { id: this.#id }));
  }

  /** For `using`. */
  [Symbol.dispose](): void {
    this.dispose();
  }

  /** @internal Lets the device destroy the buffers that `release` lets go of. */
  protected freeing(release: () => void): void {
    this.#owner?.freeing(release);
  }
}
