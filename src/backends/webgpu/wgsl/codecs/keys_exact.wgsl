// The keys of an f32, f16 or bf16 page. A vec4 of the page holds one word of each of four tokens.

// The dimensions whose loads are in flight together. With fewer, blocks that share a page cannot fill the memory bus.
const KEY_STRETCH = select(8u, 16u, KEY_DIM % 16u == 0u);

fn unpack_key_words(words: vec4u) -> mat2x4f {
    return transpose(mat4x2(unpack_pair(KEY_DTYPE, words.x), unpack_pair(KEY_DTYPE, words.y),
                            unpack_pair(KEY_DTYPE, words.z), unpack_pair(KEY_DTYPE, words.w)));
}

// Column i is dimension j + i of the quad's four tokens.
fn key_tokens(page: Page, quad: u32, j: u32) -> mat4x4f {
    let at = page.at + 16u * (j / elements_per_word(KEY_DTYPE)) + quad;
    if KEY_DTYPE == F32 {
        return mat4x4(bitcast<vec4f>(key_piece(page.slab, at)), bitcast<vec4f>(key_piece(page.slab, at + 16u)),
                      bitcast<vec4f>(key_piece(page.slab, at + 32u)), bitcast<vec4f>(key_piece(page.slab, at + 48u)));
    }
    let first = unpack_key_words(key_piece(page.slab, at));
    let second = unpack_key_words(key_piece(page.slab, at + 16u));
    return mat4x4(first[0], first[1], second[0], second[1]);
}
