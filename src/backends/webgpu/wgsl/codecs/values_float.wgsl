// Sums of values that are not quantized. `value_tokens` comes from values_exact.wgsl or dense.wgsl.

fn load_value_levels(thread: u32) {}

alias ScaleWords = bool;

fn load_value_scales(page: Page, quad: u32) -> ScaleWords {
    return false;
}

fn value_scales(unused: ScaleWords, quad: u32) -> mat2x4f {
    return mat2x4(vec4(1.0), vec4(1.0));
}

fn value_unit(stage: u32) -> f32 {
    return 1.0;
}

fn publish_weights(thread: u32, stage: u32, weights: mat4x4f, scales: vec4f) -> vec4f {
    share_columns(thread, weights);
    return vec4f();
}

// Zero times NaN is NaN, so such a value must be left out of the rows that do not see it.
fn add_visible(sums: ptr<function, mat4x4f>, rows: vec4u, dimensions: vec4f) {
    var terms = mat4x4f();
    add_outer_product(&terms, rows, dimensions);
    let sees = rows != vec4u();
    *sums += mat4x4(select(vec4f(), terms[0], sees), select(vec4f(), terms[1], sees), select(vec4f(), terms[2], sees),
                    select(vec4f(), terms[3], sees));
}

fn add_tokens(sums: ptr<function, mat4x4f>, owner: u32, tokens: mat4x4f) {
    let all_four = tokens[0] + tokens[1] + tokens[2] + tokens[3];
    if !VALUES_ARE_FINITE && !is_finite(all_four.x + all_four.y + all_four.z + all_four.w) {
        add_visible(sums, exchange[owner], tokens[0]);
        add_visible(sums, exchange[owner + THREADS], tokens[1]);
        add_visible(sums, exchange[owner + 2u * THREADS], tokens[2]);
        add_visible(sums, exchange[owner + 3u * THREADS], tokens[3]);
        return;
    }
    add_outer_product(sums, exchange[owner], tokens[0]);
    add_outer_product(sums, exchange[owner + THREADS], tokens[1]);
    add_outer_product(sums, exchange[owner + 2u * THREADS], tokens[2]);
    add_outer_product(sums, exchange[owner + 3u * THREADS], tokens[3]);
}

alias FirstValues = bool;

fn first_values(share: ValueShare, column: u32, stage: u32) -> FirstValues {
    return false;
}

fn sum_values(share: ValueShare, column: u32, stage: u32, unused: FirstValues) -> mat4x4f {
    var sums = mat4x4f();
    for (var half_page = share.first_half_page; half_page < share.end_half_page; half_page++) {
        let page = value_page(tables[share.spans + half_page / 2u], share.head);
        let first = half_page % 2u * 8u;
        let owner = share.first_owner + half_page / 2u * 16u;
        for (var quad = first; quad < min(first + 8u, (page.tokens + 3u) / 4u); quad += VALUE_QUADS) {
            let tokens = array(value_tokens(page, quad, column), value_tokens(page, quad + 1u, column));
            if VALUE_QUADS == 4u {
                let more = array(value_tokens(page, quad + 2u, column), value_tokens(page, quad + 3u, column));
                add_tokens(&sums, owner + quad + 2u, more[0]);
                add_tokens(&sums, owner + quad + 3u, more[1]);
            }
            add_tokens(&sums, owner + quad, tokens[0]);
            add_tokens(&sums, owner + quad + 1u, tokens[1]);
        }
    }
    return sums;
}
