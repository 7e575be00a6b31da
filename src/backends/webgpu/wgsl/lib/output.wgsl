// The last step of attention, for four dimensions of one row: sink logit, bias and scale, division and rounding.

struct Output {
    // A tile is two entries, of which the second is (output of its first query, its log-sum-exp, its first slots
    // for ops/merge.wgsl, zero or a BLANK).
    tiles: u32,
    // Tables of words: for each query head in base 2, and for each KV head and dimension. Each may be NONE.
    sink_logits: u32,
    value_scale: u32,
    value_bias: u32,
    // In elements, between queries and between heads. The second pair is NONE if no log-sum-exp is wanted.
    strides: vec2u,
    lse_strides: vec2u,
    group: u32,
    // The head size before it was padded.
    dim: u32,
    unused: vec2u,
}

@group(0) @binding(OUTPUT_BINDING) var<storage, read_write> output: array<u32>;
@group(0) @binding(OUTPUT_BINDING + 1u) var<storage, read_write> lse: array<u32>;

// The softmax of one row so far: with weights 2^(score - top), their total and four dimensions of their sum.
struct RowSum {
    top: f32,
    total: f32,
    values: vec4f,
}

fn four_channels(table: u32, kv_head: u32, column: u32, otherwise: f32) -> vec4f {
    let at = kv_head * params.output.dim + min(4u * column + vec4(0u, 1u, 2u, 3u), vec4(params.output.dim - 1u));
    return vec4(table_float(table, at.x, otherwise), table_float(table, at.y, otherwise),
                table_float(table, at.z, otherwise), table_float(table, at.w, otherwise));
}

fn write_output(tile_index: u32, kv_head: u32, row: u32, column: u32, sum: RowSum) {
    let o = params.output;
    let tile = tables[o.tiles + 2u * tile_index];
    let places = tables[o.tiles + 2u * tile_index + 1u];
    if row >= tile.z {
        return;
    }
    let query_and_head = vec2((tile.y + row) / o.group, kv_head * o.group + (tile.y + row) % o.group);

    let sink = max(table_float(o.sink_logits, query_and_head.y, LOWEST), LOWEST);
    let top = max(sum.top, sink);
    let keep = exp2(sum.top - top);
    let total = sum.total * keep + select(0.0, exp2(sink - top), sink > LOWEST);
    // By its bits, since a NaN may compare either way.
    let sees_nothing = bitcast<u32>(total) == 0u;
    let values = sum.values * four_channels(o.value_scale, kv_head, column, 1.0)
        + sum.total * four_channels(o.value_bias, kv_head, column, 0.0);
    let result = values * select(keep / total, 0.0, sees_nothing);

    let n = elements_per_word(OUTPUT_DTYPE);
    let at = (places.x + dot(query_and_head, o.strides) + 4u * column) / n;
    let is_blank = places.w != 0u;
    let words = select(pack_four(OUTPUT_DTYPE, result), vec4(select(0u, NAN_WORD, places.w == BLANK_NAN)), is_blank);
    for (var i = 0u; i < 4u / n; i++) {
        if 4u * column + i * n < o.dim {
            output[at + i] = pick(words, i);
        }
    }
    if column == 0u && o.lse_strides.x != NONE {
        let value = select(bitcast<u32>((top + log2(total)) / LOG2_E), NEGATIVE_INFINITY, sees_nothing || is_blank);
        lse[places.y + dot(query_and_head, o.lse_strides)] = select(value, NAN_WORD, places.w == BLANK_NAN);
    }
}
