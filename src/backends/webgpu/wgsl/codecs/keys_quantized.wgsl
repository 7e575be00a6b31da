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

fn add_mean_piece(sum: vec4f, query: u32, piece: u32, words: vec4u) -> vec4f {
    let j = 8u * piece;
    let four = add_mean_pair(add_mean_pair(sum, query, j, words.x), query, j + 2u, words.y);
    return add_mean_pair(add_mean_pair(four, query, j + 4u, words.z), query, j + 6u, words.w);
}

// This thread's part of q . mean; the page's 16 threads add theirs up.
fn key_mean_share(page: Page, quad: u32, query: u32, first: FirstKeys) -> vec4f {
    var sum = vec4f();
    if quad < KEY_DIM / 8u {
        sum = add_mean_piece(sum, query, quad, first.mean);
    }
    for (var piece = quad + 16u; piece < KEY_DIM / 8u; piece += 16u) {
        sum = add_mean_piece(sum, query, piece, key_piece(page.slab, page.at + KEY_TAIL + piece));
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

fn reload_key_row(next: ptr<function, Group>, column: Page, stage: u32, g: u32, i: u32) {
    if reloads_by_rows(KEY_BITS[stage]) {
        (*next)[i] = key_row(column, stage, g, i);
    }
}

// What a thread needs first of a page, so that it waits for memory once.
struct FirstKeys {
    codes: Group,
    scale_words: vec4u,
    mean: vec4u,
}

fn first_of_stage(page: Page, quad: u32, part: Part, stage: u32) -> FirstKeys {
    let groups = QUERY_SLICES / group_slices(KEY_BITS[stage]);
    let scale_words = key_piece(page.slab, page.at + KEY_SCALES[stage] + quad / 2u);
    var mean = vec4u();
    if KEY_CENTRED && stage == 0u {
        mean = key_piece(page.slab, page.at + KEY_TAIL + min(quad, KEY_DIM / 8u - 1u));
    }
    let column = Page(page.slab, page.at + quad, page.tokens);
    return FirstKeys(key_group(column, stage, min(part.index, groups - 1u)), scale_words, mean);
}

fn load_first_keys(page: Page, quad: u32, part: Part) -> FirstKeys {
    return first_of_stage(page, quad, part, 0u);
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

fn add_key_quarter(products: ptr<function, Products>, group: ptr<function, Group>, query: u32, stage: u32, g: u32,
                   quarter: u32) {
    let grid = key_grid(stage);
    let slices = group_slices(grid.bits);
    let slice = quarter * slices / 4u;
    let at = slices * g + slice;
    add_products(products, query_digits(query, stage, at), slice_levels(grid, group, slice));
    if slices == 8u {
        add_products(products, query_digits(query, stage, at + 1u), slice_levels(grid, group, slice + 1u));
    }
}

fn key_stage_scores(page: Page, quad: u32, query: u32, part: Part, stage: u32, first: FirstKeys) -> mat4x4f {
    let grid = key_grid(stage);
    let column = Page(page.slab, page.at + quad, page.tokens);
    let groups = QUERY_SLICES / group_slices(grid.bits);
    var next = first.codes;
    var products = Products();
    for (var g = part.index; g < groups; g += part.count) {
        var group = next;
        let has_more = g + part.count < groups;
        let coming = select(g, g + part.count, has_more);
        if !reloads_by_rows(grid.bits) && has_more {
            next = key_group(column, stage, coming);
        }
        add_key_quarter(&products, &group, query, stage, g, 0u);
        reload_key_row(&next, column, stage, coming, 0u);
        add_key_quarter(&products, &group, query, stage, g, 1u);
        reload_key_row(&next, column, stage, coming, 1u);
        add_key_quarter(&products, &group, query, stage, g, 2u);
        reload_key_row(&next, column, stage, coming, 2u);
        add_key_quarter(&products, &group, query, stage, g, 3u);
        reload_key_row(&next, column, stage, coming, 3u);
    }
    let scores = unscaled_scores(products, grid, part, query_step_and_sum(query, stage));
    return scale_columns(scores, unpack_scales(first.scale_words, quad));
}

fn key_scores(page: Page, quad: u32, query: u32, part: Part, first: FirstKeys) -> mat4x4f {
    var scores = key_stage_scores(page, quad, query, part, 0u, first);
    if KEY_STAGES == 2u {
        var second = FirstKeys();
        if load_now(quad) {
            second = first_of_stage(page, quad, part, 1u);
        }
        scores += key_stage_scores(page, quad, query, part, 1u, second);
    }
    return scores;
}
