/** The base of every error that Longfold raises. */
export class LongfoldError extends Error {
  override name = "LongfoldError";
}

/** A wrong shape, name, option or value. The message names the operation and the argument. */
export class InvalidArgument extends LongfoldError {
  override name = "InvalidArgument";
}

/** The WebAssembly heap, the device or a cache's capacity has no room. */
export class OutOfMemory extends LongfoldError {
  override name = "OutOfMemory";
}

/** A device is missing, was lost, or rejected the work. */
export class DeviceError extends LongfoldError {
  override name = "DeviceError";
}

export type FileCause = "foreign" | "cut" | "damaged" | "newer" | "mismatched" | "system";

/** A file cannot be loaded. */
export class FileError extends LongfoldError {
  override name = "FileError";

  constructor(
    message: string,
    override readonly cause: FileCause,
  ) {
    super(message);
  }
}
