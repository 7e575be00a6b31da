// `attend` leaves a partial result in its item's slot, for `merge`. If an earlier dispatch has used the slot for other
// pages, that result joins in, so the number of slots does not grow with the number of dispatches.

struct Output {
    unused: array<vec4u, 3>,
}

// [slot][kv head][row]: (top, total, 0, 0), and then each of the sums of values, under weights 2^(score - top).
@group(0) @binding(PARTIALS_BINDING) var<storage, read_write> partials: array<vec4f>;

const PARTIAL_STRIDE = 1u + VALUE_SUMS * VALUE_COLUMNS;

fn partial_at(item: Item, row: u32) -> u32 {
    return ((item.slot * params.kv_heads + item.head) * 4u * ROW_BLOCKS + row) * PARTIAL_STRIDE;
}

// The tops and the totals of four rows.
fn earlier_result(item: Item, row: u32) -> mat2x4f {
    if !item.continues {
        return mat2x4(vec4(LOWEST), vec4f());
    }
    return transpose(mat4x2(partials[partial_at(item, row)].xy, partials[partial_at(item, row + 1u)].xy,
                            partials[partial_at(item, row + 2u)].xy, partials[partial_at(item, row + 3u)].xy));
}

// The columns of a second sum follow those of the first.
fn write_result(item: Item, row: u32, column: u32, top: f32, total: f32, values: vec4f, earlier_gain: f32) {
    let at = partial_at(item, row);
    var sum = values;
    if item.continues {
        sum += partials[at + 1u + column] * earlier_gain;
    }
    partials[at + 1u + column] = sum;
    if column == 0u {
        partials[at] = vec4(top, total, 0.0, 0.0);
    }
}
