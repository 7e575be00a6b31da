// Sums of quantized values, in each stage's rotated space. A token's scale goes into its weight, and the grid's
// centre comes off once, at the end.

fn value_grid(stage: u32) -> Grid {
    return Grid(VALUE_BITS[stage], VALUE_UNIFORM[stage], KEY_LEVEL_PAIRS);
}

fn load_value_levels(thread: u32) {
    load_level_pairs(thread, value_grid(0u), VALUE_LEVELS);
}

// Both stages' weights share one range of digits. A Lloyd-Max grid has far larger levels than a stage of signs, and
// so far smaller scales; this evens them out. With VALUE_HEADROOM, the weight of a value at the top of bf16's range
// is still far from vanishing, and its scale from overflowing.
fn level_size(stage: u32) -> f32 {
    return VALUE_HEADROOM * select(128.0f, 1.0f, VALUE_UNIFORM[stage]);
}

fn stage_scales(page: Page, quad: u32, stage: u32) -> vec4f {
    return unpack_scales(value_piece(page.slab, page.at + VALUE_SCALES[stage] + quad / 2u), quad) * level_size(stage);
}

fn value_scales(page: Page, quad: u32) -> mat2x4f {
    return mat2x4(stage_scales(page, quad, 0u), stage_scales(page, quad, VALUE_STAGES - 1u));
}

// What `sum_values` counts in.
fn value_unit(stage: u32) -> f32 {
    return 1.0 / (DIGIT_RANGE * level_size(stage));
}

// Weights times scales are at most one. Returns what these tokens add to every dimension through the grid's centre.
fn publish_weights(thread: u32, stage: u32, weights: mat4x4f, scales: vec4f) -> vec4f {
    let digits = to_digits(scale_columns(weights, scales * DIGIT_RANGE));
    exchange[thread + 2u * stage * THREADS] = digits.high;
    exchange[thread + (2u * stage + 1u) * THREADS] = digits.low;
    return sum_of(digits) * (signed_centre(value_grid(stage)) * value_unit(stage));
}

// Row i of a page's group.
fn value_row(column: Page, stage: u32, group: u32, i: u32) -> vec4u {
    let bits = VALUE_BITS[stage];
    if i >= bits {
        return vec4u();
    }
    if bits == 3u && i == 2u {
        return value_piece(column.slab, column.at + VALUE_HIGH[stage] + group * VALUE_COLUMNS);
    }
    let row = group * group_rows(bits) + i;
    return value_piece(column.slab, column.at + VALUE_LOW[stage] + row * VALUE_COLUMNS);
}

fn groups_of_half_page(stage: u32) -> u32 {
    return 8u / group_slices(VALUE_BITS[stage]);
}

// `index` counts the groups of the step's pages.
fn value_group(share: ValueShare, index: u32, column: u32, stage: u32) -> Group {
    let groups = 2u * groups_of_half_page(stage);
    var top = value_page(tables[share.spans + index / groups], share.head);
    top.at += column;
    let g = index % groups;
    return Group(value_row(top, stage, g, 0u), value_row(top, stage, g, 1u), value_row(top, stage, g, 2u),
                 value_row(top, stage, g, 3u));
}

fn weight_digits(at: u32) -> Digits {
    return Digits(exchange[at], exchange[at + THREADS]);
}

alias FirstValues = Group;

fn first_values(share: ValueShare, column: u32, stage: u32) -> FirstValues {
    let half_page = min(share.first_half_page, share.end_half_page - 1u);
    return value_group(share, half_page * groups_of_half_page(stage), column, stage);
}

fn sum_values(share: ValueShare, column: u32, stage: u32, first: FirstValues) -> mat4x4f {
    let grid = value_grid(stage);
    let slices = group_slices(grid.bits);
    let end = share.end_half_page * groups_of_half_page(stage);
    var next = first;
    var products = Products();
    for (var g = share.first_half_page * groups_of_half_page(stage); g < end; g++) {
        var group = next;
        if g + 1u < end {
            next = value_group(share, g + 1u, column, stage);
        }
        let at = 2u * stage * THREADS + share.first_owner + slices * g;
        if after_loads(g) {
            add_products(&products, weight_digits(at), slice_levels(grid, &group, 0u));
            add_products(&products, weight_digits(at + 1u), slice_levels(grid, &group, 1u));
            add_products(&products, weight_digits(at + 2u), slice_levels(grid, &group, 2u));
            add_products(&products, weight_digits(at + 3u), slice_levels(grid, &group, 3u));
            if slices == 8u {
                add_products(&products, weight_digits(at + 4u), slice_levels(grid, &group, 4u));
                add_products(&products, weight_digits(at + 5u), slice_levels(grid, &group, 5u));
                add_products(&products, weight_digits(at + 6u), slice_levels(grid, &group, 6u));
                add_products(&products, weight_digits(at + 7u), slice_levels(grid, &group, 7u));
            }
        }
    }
    return to_floats(products, PAGES * PAGE_TOKENS);
}
