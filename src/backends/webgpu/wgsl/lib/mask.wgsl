// The caller's mask. Only the caller's own tensors come with one, so quantized keys have its binding for themselves.

@group(0) @binding(3) var<storage, read> mask: array<u32>;

fn masked_score(score: f32, index: u32) -> f32 {
    let entry = unpack_element(MASK_DTYPE, mask[index / elements_per_word(MASK_DTYPE)], index);
    if MASK_DTYPE == BOOL {
        return select(score, HIDDEN, entry == 0.0);
    }
    // Negative floats order as their bits do, and that needs no comparison with -inf.
    let bits = bitcast<u32>(entry);
    return select(score + entry * LOG2_E, HIDDEN, bits >= bitcast<u32>(MASK_HIDES_FROM) && bits <= NEGATIVE_INFINITY);
}

fn masked_token(scores: vec4f, rows: vec4u, position: u32) -> vec4f {
    let at = rows + position * params.mask_strides.z;
    return vec4(masked_score(scores.x, at.x), masked_score(scores.y, at.y), masked_score(scores.z, at.z),
                masked_score(scores.w, at.w));
}

// `rows` are the rows' offsets in the mask.
fn apply_mask(scores: mat4x4f, rows: vec4u, positions: vec4u) -> mat4x4f {
    return mat4x4(masked_token(scores[0], rows, positions.x), masked_token(scores[1], rows, positions.y),
                  masked_token(scores[2], rows, positions.z), masked_token(scores[3], rows, positions.w));
}
