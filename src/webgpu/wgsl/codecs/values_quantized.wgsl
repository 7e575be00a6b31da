// Sums of quantized values, in each stage's rotated space. A token's scale goes into its weight, and the grid's
// centre comes off once, at the end.

fn value_grid(stage: u32) -> Grid {
    return Grid(VALUE_BITS[stage], VALUE_UNIFORM[stage], 16u);
}

fn load_value_levels(thread: u32) {
    if !VALUE_UNIFORM[0] && thread < 16u {
        var levels = VALUE_LEVELS;
        level_table[16u + thread] = levels[thread] ^ 0x80u;
    }
}

// Both stages' weights share one range of digits. A Lloyd-Max grid has far larger levels than a stage of signs, and
// so far smaller scales; this evens them out.
fn level_size(stage: u32) -> f32 {
    return select(128.0, 1.0, VALUE_UNIFORM[stage]);
}

fn stage_scales(page: Page, quad: u32, stage: u32) -> vec4f {
    return unpack_scales(value_piece(page.slab, page.at + VALUE_SCALES[stage] + quad / 2u), quad) * level_size(stage);
}

fn value_scales(page: Page, quad: u32) -> mat2x4f {
    return mat2x4(stage_scales(page, quad, 0u), stage_scales(page, quad, VALUE_STAGES - 1u));
}

// The weights are at most one. Returns what these tokens add to every dimension through the grid's centre.
fn publish_weights(thread: u32, stage: u32, weights: mat4x4f) -> vec4f {
    let digits = to_digits(weights * DIGIT_RANGE);
    exchange[thread + 2u * stage * THREADS] = digits.high;
    exchange[thread + (2u * stage + 1u) * THREADS] = digits.low;
    return sum_of(digits) * (signed_centre(value_grid(stage)) / (DIGIT_RANGE * level_size(stage)));
}

// Row i of the group that is the first or second half of a page.
fn value_row(column: Page, stage: u32, group: u32, i: u32) -> vec4u {
    let bits = VALUE_BITS[stage];
    if i >= bits {
        return vec4u();
    }
    if bits == 3u && i == 2u {
        return value_piece(column.slab, column.at + VALUE_HIGH[stage] + group * VALUE_COLUMNS);
    }
    let row = group * select(bits, 2u, bits == 3u) + i;
    return value_piece(column.slab, column.at + VALUE_LOW[stage] + row * VALUE_COLUMNS);
}

fn value_group(share: ValueShare, half_page: u32, column: u32, stage: u32) -> Group {
    var top = value_page(tables[share.spans + half_page / 2u], share.head);
    top.at += column;
    let g = half_page % 2u;
    return Group(value_row(top, stage, g, 0u), value_row(top, stage, g, 1u), value_row(top, stage, g, 2u),
                 value_row(top, stage, g, 3u), value_row(top, stage, g, 4u), value_row(top, stage, g, 5u),
                 value_row(top, stage, g, 6u), value_row(top, stage, g, 7u));
}

fn weight_digits(at: u32) -> Digits {
    return Digits(exchange[at], exchange[at + THREADS]);
}

fn sum_values(share: ValueShare, column: u32, stage: u32) -> mat4x4f {
    let grid = value_grid(stage);
    var products = Products();
    for (var half_page = share.first_half_page; half_page < share.end_half_page; half_page++) {
        var group = value_group(share, half_page, column, stage);
        let at = 2u * stage * THREADS + share.first_owner + 8u * half_page;
        add_products(&products, weight_digits(at), slice_levels(grid, &group, 0u));
        add_products(&products, weight_digits(at + 1u), slice_levels(grid, &group, 1u));
        add_products(&products, weight_digits(at + 2u), slice_levels(grid, &group, 2u));
        add_products(&products, weight_digits(at + 3u), slice_levels(grid, &group, 3u));
        add_products(&products, weight_digits(at + 4u), slice_levels(grid, &group, 4u));
        add_products(&products, weight_digits(at + 5u), slice_levels(grid, &group, 5u));
        add_products(&products, weight_digits(at + 6u), slice_levels(grid, &group, 6u));
        add_products(&products, weight_digits(at + 7u), slice_levels(grid, &group, 7u));
    }
    return to_floats(products, PAGES * PAGE_TOKENS) * (1.0 / (DIGIT_RANGE * level_size(stage)));
}
