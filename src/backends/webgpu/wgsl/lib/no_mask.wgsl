// In the place of mask.wgsl, where there is no mask.

fn apply_mask(scores: mat4x4f, rows: vec4u, positions: vec4u) -> mat4x4f {
    return scores;
}
