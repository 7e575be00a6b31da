// Sums of f32, f16 or bf16 values. A vec4 of the page holds four dimensions of one token, or of two. Unused slots of
// a page hold zeros or old values, never NaN, so a weight of zero hides them.

fn load_value_levels(thread: u32) {}

fn value_scales(page: u32, quad: u32) -> mat2x4f {
    return mat2x4(vec4(1.0), vec4(1.0));
}

fn publish_weights(thread: u32, stage: u32, weights: mat4x4f) -> vec4f {
    exchange[thread] = bitcast<vec4u>(weights[0]);
    exchange[thread + THREADS] = bitcast<vec4u>(weights[1]);
    exchange[thread + 2u * THREADS] = bitcast<vec4u>(weights[2]);
    exchange[thread + 3u * THREADS] = bitcast<vec4u>(weights[3]);
    return vec4f();
}

// Column i is token i of the quad.
fn value_quad(column: u32, quad: u32) -> mat4x4f {
    if VALUE_DTYPE == F32 {
        let at = column + 4u * quad * VALUE_COLUMNS;
        return mat4x4(bitcast<vec4f>(values[at]), bitcast<vec4f>(values[at + VALUE_COLUMNS]),
                      bitcast<vec4f>(values[at + 2u * VALUE_COLUMNS]), bitcast<vec4f>(values[at + 3u * VALUE_COLUMNS]));
    }
    let a = values[column + 2u * quad * VALUE_COLUMNS];
    let b = values[column + (2u * quad + 1u) * VALUE_COLUMNS];
    return mat4x4(vec4(unpack_pair(VALUE_DTYPE, a.x), unpack_pair(VALUE_DTYPE, a.y)),
                  vec4(unpack_pair(VALUE_DTYPE, a.z), unpack_pair(VALUE_DTYPE, a.w)),
                  vec4(unpack_pair(VALUE_DTYPE, b.x), unpack_pair(VALUE_DTYPE, b.y)),
                  vec4(unpack_pair(VALUE_DTYPE, b.z), unpack_pair(VALUE_DTYPE, b.w)));
}

fn add_token(sums: ptr<function, mat4x4f>, rows: vec4u, dimensions: vec4f) {
    let weights = bitcast<vec4f>(rows);
    *sums += mat4x4(weights * dimensions.x, weights * dimensions.y, weights * dimensions.z, weights * dimensions.w);
}

fn add_value_quad(sums: ptr<function, mat4x4f>, owner: u32, tokens: mat4x4f) {
    add_token(sums, exchange[owner], tokens[0]);
    add_token(sums, exchange[owner + THREADS], tokens[1]);
    add_token(sums, exchange[owner + 2u * THREADS], tokens[2]);
    add_token(sums, exchange[owner + 3u * THREADS], tokens[3]);
}

fn sum_values(share: ValueShare, column: u32, stage: u32) -> mat4x4f {
    var sums = mat4x4f();
    for (var half_page = share.first_half_page; half_page < share.end_half_page; half_page++) {
        let span = tables[share.spans + half_page / 2u];
        let at = span.y + share.head_offset + column;
        let first = half_page % 2u * 8u;
        let owner = share.first_owner + half_page / 2u * 16u;
        for (var quad = first; quad < min(first + 8u, (span.w + 3u) / 4u); quad += 2u) {
            let tokens = array(value_quad(at, quad), value_quad(at, quad + 1u));
            add_value_quad(&sums, owner + quad, tokens[0]);
            add_value_quad(&sums, owner + quad + 1u, tokens[1]);
        }
    }
    return sums;
}
