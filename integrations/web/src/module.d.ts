// What CMakeLists.txt builds from the folder `native`.
declare module "longfold-module" {
  export type Outcome = { value: unknown } | { failure: string; message: string; cause: string };

  export interface Module {
    call(index: number, args: object): Outcome;
    functionNames(): string[];
    stackSave(): number;
    stackRestore(pointer: number): void;
    FS: {
      readFile(path: string): Uint8Array<ArrayBuffer>;
      writeFile(path: string, bytes: Uint8Array, options: { canOwn: boolean }): void;
      unlink(path: string): void;
    };
  }

  export default function instantiate(): Promise<Module>;
}
