// The pages that attention reads, where a dispatch can bind only one buffer a side.

@group(1) @binding(0) var<storage, read> keys: array<vec4u>;
@group(1) @binding(1) var<storage, read> values: array<vec4u>;

fn key_piece(slab: u32, index: u32) -> vec4u {
    return keys[index];
}

fn value_piece(slab: u32, index: u32) -> vec4u {
    return values[index];
}
