// Scores against quantized keys: q . mean + the sum over stages of scale * (q . levels - centre * sum of q).

fn key_grid(stage: u32) -> Grid {
    return Grid(KEY_BITS[stage], KEY_UNIFORM[stage], 0u);
}

fn load_key_tables(thread: u32) {
    load_flips(thread);
    load_level_pairs(thread, key_grid(0u), KEY_LEVELS);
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
    let last = (KEY_DIM * select(bits, 2u, bits == 3u) - 1u) / 32u;
    let row = group * group_rows(bits) + i;
    return key_piece(column.slab, column.at + KEY_LOW[stage] + 16u * select(min(row, last), row, KEY_DIM % 32u == 0u));
}

fn key_group(column: Page, stage: u32, g: u32) -> Group {
    return Group(key_row(column, stage, g, 0u), key_row(column, stage, g, 1u), key_row(column, stage, g, 2u),
                 key_row(column, stage, g, 3u));
}

fn query_digits(query: u32, stage: u32, slice: u32) -> Digits {
    let at = query_digits_at(stage, slice);
    return Digits(query_item(query, at), query_item(query, at + 1u));
}

// Of the query's digits.
fn query_step_and_sum(query: u32, stage: u32) -> mat2x4f {
    let at = query_step_at(stage);
    return mat2x4(bitcast<vec4f>(query_item(query, at)), bitcast<vec4f>(query_item(query, at + 1u)));
}

fn unscaled_scores(products: Products, grid: Grid, part: Part, step_and_sum: mat2x4f) -> mat4x4f {
    let centre = select(0.0, signed_centre(grid), part.index == 0u);
    let step = step_and_sum[0];
    return add_to_columns(scale_rows(to_floats(products, KEY_DIM), step), -centre * step * step_and_sum[1]);
}

fn key_stage_scores(page: Page, quad: u32, query: u32, part: Part, stage: u32) -> mat4x4f {
    let grid = key_grid(stage);
    let column = Page(page.slab, page.at + quad, page.tokens);
    var scale_words = vec4u();
    if after_loads(quad) {
        scale_words = key_piece(page.slab, page.at + KEY_SCALES[stage] + quad / 2u);
    }
    let slices = group_slices(grid.bits);
    let groups = QUERY_SLICES / slices;
    var next = key_group(column, stage, min(part.index, groups - 1u));
    var products = Products();
    for (var g = part.index; g < groups; g += part.count) {
        var group = next;
        if g + part.count < groups {
            next = key_group(column, stage, g + part.count);
        }
        if after_loads(g) {
            add_products(&products, query_digits(query, stage, slices * g), slice_levels(grid, &group, 0u));
            add_products(&products, query_digits(query, stage, slices * g + 1u), slice_levels(grid, &group, 1u));
            add_products(&products, query_digits(query, stage, slices * g + 2u), slice_levels(grid, &group, 2u));
            add_products(&products, query_digits(query, stage, slices * g + 3u), slice_levels(grid, &group, 3u));
            if slices == 8u {
                add_products(&products, query_digits(query, stage, slices * g + 4u), slice_levels(grid, &group, 4u));
                add_products(&products, query_digits(query, stage, slices * g + 5u), slice_levels(grid, &group, 5u));
                add_products(&products, query_digits(query, stage, slices * g + 6u), slice_levels(grid, &group, 6u));
                add_products(&products, query_digits(query, stage, slices * g + 7u), slice_levels(grid, &group, 7u));
            }
        }
    }
    return scale_columns(unscaled_scores(products, grid, part, query_step_and_sum(query, stage)), unpack_scales(scale_words, quad));
}

fn key_scores(page: Page, quad: u32, query: u32, part: Part) -> mat4x4f {
    if KEY_STAGES == 2u {
        return key_stage_scores(page, quad, query, part, 0u) + key_stage_scores(page, quad, query, part, 1u);
    }
    return key_stage_scores(page, quad, query, part, 0u);
}
