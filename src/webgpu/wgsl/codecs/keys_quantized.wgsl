// Scores against quantized keys: q . mean + the sum over stages of scale * (q . levels - centre * sum of q).

fn load_key_levels(thread: u32) {
    if !KEY_UNIFORM[0] && thread < 16u {
        var levels = KEY_LEVELS;
        level_table[thread] = levels[thread] ^ 0x80u;
    }
}

fn add_mean_pair(sum: vec4f, query: u32, j: u32, word: u32) -> vec4f {
    let mean = unpack_pair(BF16, word);
    return sum + mean.x * bitcast<vec4f>(query_item(query, rotated_query_at(j)))
        + mean.y * bitcast<vec4f>(query_item(query, rotated_query_at(j + 1u)));
}

// This thread's part of q . mean; the page's 16 threads add theirs up.
fn key_mean_share(page: Page, quad: u32, query: u32) -> vec4f {
    var sum = vec4f();
    for (var piece = quad; piece < KEY_DIM / 8u; piece += 16u) {
        let words = key_piece(page.slab, page.at + KEY_TAIL + piece);
        sum = add_mean_pair(sum, query, 8u * piece, words.x);
        sum = add_mean_pair(sum, query, 8u * piece + 2u, words.y);
        sum = add_mean_pair(sum, query, 8u * piece + 4u, words.z);
        sum = add_mean_pair(sum, query, 8u * piece + 6u, words.w);
    }
    return sum;
}

// Row i of a group. Where the last group is short it repeats a row, which then meets zeros in the query.
fn key_row(column: Page, stage: u32, group: u32, i: u32) -> vec4u {
    let bits = KEY_BITS[stage];
    if i >= bits {
        return vec4u();
    }
    if bits == 3u && i == 2u {
        return key_piece(column.slab, column.at + KEY_HIGH[stage] + 16u * group);
    }
    let width = select(bits, 2u, bits == 3u);
    let row = select(min(group * width + i, (KEY_DIM * width - 1u) / 32u), group * width + i, KEY_DIM % 32u == 0u);
    return key_piece(column.slab, column.at + KEY_LOW[stage] + 16u * row);
}

fn key_group(column: Page, stage: u32, g: u32) -> Group {
    return Group(key_row(column, stage, g, 0u), key_row(column, stage, g, 1u), key_row(column, stage, g, 2u),
                 key_row(column, stage, g, 3u), key_row(column, stage, g, 4u), key_row(column, stage, g, 5u),
                 key_row(column, stage, g, 6u), key_row(column, stage, g, 7u));
}

fn query_digits(query: u32, stage: u32, slice: u32) -> Digits {
    let at = query_digits_at(stage, slice);
    return Digits(query_item(query, at), query_item(query, at + 1u));
}

fn key_stage_scores(page: Page, quad: u32, query: u32, stage: u32) -> mat4x4f {
    let grid = Grid(KEY_BITS[stage], KEY_UNIFORM[stage], 0u);
    let column = Page(page.slab, page.at + quad, page.tokens);
    let scale_words = key_piece(page.slab, page.at + KEY_SCALES[stage] + quad / 2u);
    var products = Products();
    for (var g = 0u; g < QUERY_SLICES / 8u; g++) {
        var group = key_group(column, stage, g);
        add_products(&products, query_digits(query, stage, 8u * g), slice_levels(grid, &group, 0u));
        add_products(&products, query_digits(query, stage, 8u * g + 1u), slice_levels(grid, &group, 1u));
        add_products(&products, query_digits(query, stage, 8u * g + 2u), slice_levels(grid, &group, 2u));
        add_products(&products, query_digits(query, stage, 8u * g + 3u), slice_levels(grid, &group, 3u));
        add_products(&products, query_digits(query, stage, 8u * g + 4u), slice_levels(grid, &group, 4u));
        add_products(&products, query_digits(query, stage, 8u * g + 5u), slice_levels(grid, &group, 5u));
        add_products(&products, query_digits(query, stage, 8u * g + 6u), slice_levels(grid, &group, 6u));
        add_products(&products, query_digits(query, stage, 8u * g + 7u), slice_levels(grid, &group, 7u));
    }
    let raw = to_floats(products, KEY_DIM);
    let step = bitcast<vec4f>(query_item(query, query_step_at(stage)));
    let offset = signed_centre(grid) * bitcast<vec4f>(query_item(query, query_step_at(stage) + 1u));
    let scales = unpack_scales(scale_words, quad);
    return mat4x4((raw[0] - offset) * step * scales.x, (raw[1] - offset) * step * scales.y,
                  (raw[2] - offset) * step * scales.z, (raw[3] - offset) * step * scales.w);
}

fn key_scores(page: Page, quad: u32, query: u32) -> mat4x4f {
    if KEY_STAGES == 2u {
        return key_stage_scores(page, quad, query, 0u) + key_stage_scores(page, quad, query, 1u);
    }
    return key_stage_scores(page, quad, query, 0u);
}
