// What the rows of a basis add: q . RoPE(row) to a score, and the weighted rows to a sum of values of their own, since
// they are not in the rotated space of the codes. Either binding may be unused.

@group(0) @binding(4) var<storage, read> key_basis: array<vec4u>;
@group(0) @binding(5) var<storage, read> value_basis: array<vec2u>;

// `words` are one pair of the rows of four tokens.
fn add_basis_pair(scores: ptr<function, mat4x4f>, query: u32, position: u32, pair: u32, words: vec4u) {
    // The tokens are neighbours, so each angle after the first takes one more turn.
    let entry = tables[params.rotary.table + pair];
    let step = bitcast<vec2f>(entry.zw);
    let first = direction_at(entry, position);
    let second = turn(first, step);
    let third = turn(second, step);
    let directions = transpose(mat4x2(first, second, third, turn(third, step)));

    let x = bitcast<vec4f>(words << vec4(16u));
    let y = bitcast<vec4f>(words & vec4(0xffff0000u));
    let j = pair_dimensions(params.rotary, pair);
    add_outer_product(scores, query_item(query, j.x), x * directions[0] - y * directions[1]);
    add_outer_product(scores, query_item(query, j.y), x * directions[1] + y * directions[0]);
}

// `position` is that of the quad's first token.
fn add_basis_scores(scores: ptr<function, mat4x4f>, page: Page, quad: u32, query: u32, part: Part, head: u32,
                    position: u32) {
    let rows = unpack4xU8(pick(key_piece(page.slab, page.at + KEY_TAIL + quad / 4u), quad % 4u));
    let starts = (head * params.key_rows + rows) * (KEY_DIM / 8u);
    for (var piece = part.index; piece < KEY_DIM / 8u; piece += part.count) {
        let a = key_basis[starts.x + piece];
        let b = key_basis[starts.y + piece];
        let c = key_basis[starts.z + piece];
        let d = key_basis[starts.w + piece];
        add_basis_pair(scores, query, position, 4u * piece, vec4(a.x, b.x, c.x, d.x));
        add_basis_pair(scores, query, position, 4u * piece + 1u, vec4(a.y, b.y, c.y, d.y));
        add_basis_pair(scores, query, position, 4u * piece + 2u, vec4(a.z, b.z, c.z, d.z));
        add_basis_pair(scores, query, position, 4u * piece + 3u, vec4(a.w, b.w, c.w, d.w));
    }
}

// `start` is the column's place in the head's first row.
fn add_basis_rows(sums: ptr<function, mat4x4f>, owner: u32, start: u32, four_rows: u32) {
    let at = start + unpack4xU8(four_rows) * VALUE_COLUMNS;
    add_outer_product(sums, exchange[owner], unpack_four(BF16, value_basis[at.x]));
    add_outer_product(sums, exchange[owner + THREADS], unpack_four(BF16, value_basis[at.y]));
    add_outer_product(sums, exchange[owner + 2u * THREADS], unpack_four(BF16, value_basis[at.z]));
    add_outer_product(sums, exchange[owner + 3u * THREADS], unpack_four(BF16, value_basis[at.w]));
}

// Under the weights of `share_columns`.
fn sum_basis_rows(share: ValueShare, column: u32) -> mat4x4f {
    let start = share.head * params.value_rows * VALUE_COLUMNS + column;
    var sums = mat4x4f();
    for (var sixteen = 2u * share.first_half_page; sixteen < 2u * share.end_half_page; sixteen++) {
        let page = value_page(tables[share.spans + sixteen / 4u], share.head);
        let rows = value_piece(page.slab, page.at + VALUE_TAIL + sixteen % 4u);
        let owner = share.first_owner + 4u * sixteen;
        add_basis_rows(&sums, owner, start, rows.x);
        add_basis_rows(&sums, owner + 1u, start, rows.y);
        add_basis_rows(&sums, owner + 2u, start, rows.z);
        add_basis_rows(&sums, owner + 3u, start, rows.w);
    }
    return sums;
}
