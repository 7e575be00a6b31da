// Scores against keys that are not quantized. `key_tokens` comes from keys_exact.wgsl or dense.wgsl.

fn load_key_tables(thread: u32) {}

alias FirstKeys = bool;

fn load_first_keys(page: Page, quad: u32, part: Part) -> FirstKeys {
    return false;
}

fn key_mean_share(page: Page, quad: u32, query: u32, unused: FirstKeys) -> vec4f {
    return vec4f();
}

fn begin_search_for_gains(thread: u32, span: vec4u, count: u32, head: u32) -> u32 {
    return 0u;
}

fn find_steps_with_gains(workgroup: Workgroup, thread: u32, query: u32, spans: u32, count: u32, head: u32, pages: u32,
                         own: u32) -> u32 {
    workgroupBarrier();
    return 0u;
}

fn find_queries_with_gains(thread: u32, page: Page, has_tokens: bool) -> u32 {
    return 0u;
}

fn scores_with_gains(workgroup: Workgroup, thread: u32, step: Step, page: Page, query: u32, part: Part,
                     mean_share: ptr<function, vec4f>) -> mat4x4f {
    return mat4x4f();
}

fn add_dimensions(scores: ptr<function, mat4x4f>, query: u32, j: u32, dimensions: mat4x4f) {
    add_outer_product(scores, query_item(query, j), dimensions[0]);
    add_outer_product(scores, query_item(query, j + 1u), dimensions[1]);
    add_outer_product(scores, query_item(query, j + 2u), dimensions[2]);
    add_outer_product(scores, query_item(query, j + 3u), dimensions[3]);
}

fn key_scores(page: Page, quad: u32, query: u32, part: Part, unused: FirstKeys) -> mat4x4f {
    let offset = select(vec4f(), bitcast<vec4f>(query_item(query, QUERY_OFFSET)), part.index == 0u);
    var scores = mat4x4(offset, offset, offset, offset);
    for (var j = KEY_STRETCH * part.index; j < KEY_DIM; j += KEY_STRETCH * part.count) {
        let dimensions = array(key_tokens(page, quad, j), key_tokens(page, quad, j + 4u));
        if KEY_STRETCH == 16u {
            let more = array(key_tokens(page, quad, j + 8u), key_tokens(page, quad, j + 12u));
            add_dimensions(&scores, query, j + 8u, more[0]);
            add_dimensions(&scores, query, j + 12u, more[1]);
        }
        add_dimensions(&scores, query, j, dimensions[0]);
        add_dimensions(&scores, query, j + 4u, dimensions[1]);
    }
    return scores;
}
