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

// Of the first stage and of the last.
alias ScaleWords = array<vec4u, 2>;

fn load_value_scales(page: Page, quad: u32) -> ScaleWords {
    let at = page.at + quad / 2u;
    return array(value_piece(page.slab, at + VALUE_SCALES[0]), value_piece(page.slab, at + VALUE_SCALES[1]));
}

fn value_scales(words: ScaleWords, quad: u32) -> mat2x4f {
    return mat2x4(unpack_scales(words[0], quad) * level_size(0u), unpack_scales(words[1], quad) * level_size(1u));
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

struct GroupPlace {
    column: Page,
    group: u32,
}

// `index` counts the groups of the step's pages.
fn place_of_values(share: ValueShare, index: u32, column: u32, stage: u32) -> GroupPlace {
    let groups = 2u * groups_of_half_page(stage);
    let page = value_page(tables[share.spans + index / groups], share.head);
    return GroupPlace(Page(page.slab, page.at + column, page.tokens), index % groups);
}

fn value_group(place: GroupPlace, stage: u32) -> Group {
    return Group(value_row(place.column, stage, place.group, 0u), value_row(place.column, stage, place.group, 1u),
                 value_row(place.column, stage, place.group, 2u), value_row(place.column, stage, place.group, 3u));
}

fn reload_value_row(next: ptr<function, Group>, place: GroupPlace, stage: u32, i: u32) {
    if reloads_by_rows(VALUE_BITS[stage]) {
        (*next)[i] = value_row(place.column, stage, place.group, i);
    }
}

fn weight_digits(at: u32) -> Digits {
    return Digits(exchange[at], exchange[at + THREADS]);
}

alias FirstValues = Group;

fn first_values(share: ValueShare, column: u32, stage: u32) -> FirstValues {
    let half_page = min(share.first_half_page, share.end_half_page - 1u);
    return value_group(place_of_values(share, half_page * groups_of_half_page(stage), column, stage), stage);
}

// `at` is the place in `exchange` of the group's first weights.
fn add_value_quarter(products: ptr<function, Products>, group: ptr<function, Group>, at: u32, stage: u32,
                     quarter: u32) {
    let grid = value_grid(stage);
    let slices = group_slices(grid.bits);
    let slice = quarter * slices / 4u;
    add_products(products, weight_digits(at + slice), slice_levels(grid, group, slice));
    if slices == 8u {
        add_products(products, weight_digits(at + slice + 1u), slice_levels(grid, group, slice + 1u));
    }
}

fn sum_values(share: ValueShare, column: u32, stage: u32, first: FirstValues) -> mat4x4f {
    let grid = value_grid(stage);
    let slices = group_slices(grid.bits);
    let end = share.end_half_page * groups_of_half_page(stage);
    var next = first;
    var products = Products();
    for (var g = share.first_half_page * groups_of_half_page(stage); g < end; g++) {
        var group = next;
        let has_more = g + 1u < end;
        let coming = place_of_values(share, select(g, g + 1u, has_more), column, stage);
        if !reloads_by_rows(grid.bits) && has_more {
            next = value_group(coming, stage);
        }
        let at = 2u * stage * THREADS + share.first_owner + slices * g;
        add_value_quarter(&products, &group, at, stage, 0u);
        reload_value_row(&next, coming, stage, 0u);
        add_value_quarter(&products, &group, at, stage, 1u);
        reload_value_row(&next, coming, stage, 1u);
        add_value_quarter(&products, &group, at, stage, 2u);
        reload_value_row(&next, coming, stage, 2u);
        add_value_quarter(&products, &group, at, stage, 3u);
        reload_value_row(&next, coming, stage, 3u);
    }
    return to_floats(products, PAGES * PAGE_TOKENS);
}
