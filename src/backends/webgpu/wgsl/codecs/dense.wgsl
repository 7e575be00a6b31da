// The keys and values of the caller's own tensors, by their strides. A page is 64 of their tokens, and its address
// counts elements. Where rows are contiguous and begin on 16 bytes, they are read 16 bytes at a time.

const VALUES_ARE_FINITE = VALUE_DTYPE == I8;
// The dimensions of keys, and the quads of values, whose loads are in flight together.
const KEY_STRETCH = 8u;
const VALUE_QUADS = 2u;

struct DenseSide {
    is_keys: bool,
    dtype: u32,
    is_aligned: bool,
    // Between tokens and between dimensions, and then the head size before it was padded.
    strides: vec3u,
}

fn dense_piece(side: DenseSide, slab: u32, index: u32) -> vec4u {
    if side.is_keys {
        return key_piece(slab, index);
    }
    return value_piece(slab, index);
}

fn dense_element(side: DenseSide, slab: u32, row: u32, j: u32) -> f32 {
    if j >= side.strides.z {
        return 0.0;
    }
    let index = row + j * side.strides.y;
    let word = index / elements_per_word(side.dtype);
    return unpack_element(side.dtype, pick(dense_piece(side, slab, word / 4u), word % 4u), index);
}

// Dimensions j to j + 3. A token past the page's last repeats that one, which the mask then hides.
fn dense_four(side: DenseSide, page: Page, token: u32, j: u32) -> vec4f {
    let row = page.at + min(token, page.tokens - 1u) * side.strides.x;
    if !side.is_aligned {
        return vec4(dense_element(side, page.slab, row, j), dense_element(side, page.slab, row, j + 1u),
                    dense_element(side, page.slab, row, j + 2u), dense_element(side, page.slab, row, j + 3u));
    }
    let per_piece = 4u * elements_per_word(side.dtype);
    let piece = dense_piece(side, page.slab, row / per_piece + j / per_piece);
    if side.dtype == F32 {
        return bitcast<vec4f>(piece);
    }
    if side.dtype == I8 {
        return vec4f(unpack4xI8(pick(piece, j / 4u % 4u)));
    }
    return unpack_four(side.dtype, select(piece.xy, piece.zw, j % 8u == 4u));
}

fn dense_tokens(side: DenseSide, page: Page, quad: u32, j: u32) -> mat4x4f {
    return mat4x4(dense_four(side, page, 4u * quad, j), dense_four(side, page, 4u * quad + 1u, j),
                  dense_four(side, page, 4u * quad + 2u, j), dense_four(side, page, 4u * quad + 3u, j));
}

fn key_tokens(page: Page, quad: u32, j: u32) -> mat4x4f {
    return transpose(dense_tokens(DenseSide(true, KEY_DTYPE, KEY_ALIGNED, params.keys.yzw), page, quad, j));
}

fn value_tokens(page: Page, quad: u32, column: u32) -> mat4x4f {
    return dense_tokens(DenseSide(false, VALUE_DTYPE, VALUE_ALIGNED, params.values.yzw), page, quad, 4u * column);
}
