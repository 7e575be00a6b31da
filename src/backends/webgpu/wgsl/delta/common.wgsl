// What every kernel of the gated delta rule shares.

struct Sizes {
    heads: u32,
    // The heads that share one head of q and k.
    group: u32,
    key_dim: u32,
    value_dim: u32,
}

fn total(parts: vec4f) -> f32 {
    return (parts.x + parts.y) + (parts.z + parts.w);
}
