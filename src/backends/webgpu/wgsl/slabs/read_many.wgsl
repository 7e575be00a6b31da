// The pages that attention reads, through wgpu's binding arrays: one dispatch reaches all the slabs of a long cache.

struct Slab {
    pieces: array<vec4u>,
}

@group(1) @binding(0) var<storage, read> keys: binding_array<Slab, SLABS>;
@group(1) @binding(1) var<storage, read> values: binding_array<Slab, SLABS>;

fn key_piece(slab: u32, index: u32) -> vec4u {
    return keys[slab].pieces[index];
}

fn value_piece(slab: u32, index: u32) -> vec4u {
    return values[slab].pieces[index];
}
