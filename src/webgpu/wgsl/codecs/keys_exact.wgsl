// Scores against f32, f16 or bf16 keys. A vec4 of the page holds one word of each of four tokens.

fn load_key_levels(thread: u32) {}

fn key_mean_share(page: u32, quad: u32, query: u32) -> vec4f {
    return vec4f();
}

fn add_dimension(scores: ptr<function, mat4x4f>, rows: vec4u, tokens: vec4f) {
    let q = bitcast<vec4f>(rows);
    *scores += mat4x4(q * tokens.x, q * tokens.y, q * tokens.z, q * tokens.w);
}

fn add_key_words(scores: ptr<function, mat4x4f>, query: u32, row: u32, words: vec4u) {
    if KEY_DTYPE == F32 {
        add_dimension(scores, queries[query + row], bitcast<vec4f>(words));
        return;
    }
    let pairs = transpose(mat4x2(unpack_pair(KEY_DTYPE, words.x), unpack_pair(KEY_DTYPE, words.y),
                                 unpack_pair(KEY_DTYPE, words.z), unpack_pair(KEY_DTYPE, words.w)));
    add_dimension(scores, queries[query + 2u * row], pairs[0]);
    add_dimension(scores, queries[query + 2u * row + 1u], pairs[1]);
}

fn key_scores(page: u32, quad: u32, query: u32) -> mat4x4f {
    var scores = mat4x4f();
    for (var row = 0u; row < KEY_DIM / elements_per_word(KEY_DTYPE); row += 4u) {
        let at = page + 16u * row + quad;
        let words = array(keys[at], keys[at + 16u], keys[at + 32u], keys[at + 48u]);
        add_key_words(&scores, query, row, words[0]);
        add_key_words(&scores, query, row + 1u, words[1]);
        add_key_words(&scores, query, row + 2u, words[2]);
        add_key_words(&scores, query, row + 3u, words[3]);
    }
    return scores;
}
