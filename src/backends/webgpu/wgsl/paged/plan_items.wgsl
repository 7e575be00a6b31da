// Makes one round's tiles, and for each pool the items of ops/attend.wgsl. One workgroup does it, with a thread for each
// tile. A tile's spans are split in proportion to its part of the round's steps, so that long rows and short ones
// fill the device together.

struct Params {
    batch: Batch,
    // For each pool: where its items go, how many it has room for, the pages of a step, and the splits to hand out.
    pools: array<vec4u, 2>,
    // For each: where it begins, and its stride between queries.
    queries: vec2u,
    output: vec2u,
    lse: vec2u,
    // Where the caller's begin, or NONE, and where they go.
    sinks: vec2u,
    sink_dtype: u32,
    heads: u32,
    // As plan_spans.wgsl has left them.
    summaries: u32,
    spans: u32,
    window: u32,
    group: u32,
    tile_rows: u32,
    // The most rows that the last tile of a row of the batch can leave unused.
    slack: u32,
    tiles: u32,
    first_tile: u32,
    tile_count: u32,
}

@group(0) @binding(6) var<storage, read> sinks: array<u32>;

struct Tile {
    query: u32,
    first_head: u32,
    rows: u32,
    position: u32,
    blank: u32,
    // By pool.
    first_span: vec2u,
    spans: vec2u,
}

fn sink_logit(head: u32) -> u32 {
    let index = params.sinks.x + min(head, params.heads - 1u);
    let logit = unpack_element(params.sink_dtype, sinks[index / elements_per_word(params.sink_dtype)], index);
    return bitcast<u32>(select(logit * LOG2_E, LOWEST, bitcast<u32>(logit) == NEGATIVE_INFINITY));
}

// This leaves room for the tiles of every earlier row, without a sum over them. Some tiles stay empty.
fn first_tile_of(row: u32) -> u32 {
    return (start_of(row) * params.group + row * params.slack) / params.tile_rows;
}

// The padding counts as one more row.
fn row_of_tile(index: u32) -> u32 {
    var row = 0u;
    for (var step = 1u << firstLeadingBit(params.batch.rows); step > 0u; step /= 2u) {
        if row + step <= params.batch.rows && first_tile_of(row + step) <= index {
            row += step;
        }
    }
    return row;
}

// How many of `count` spans begin before `position`.
fn spans_before(first: u32, count: u32, position: u32) -> u32 {
    var found = 0u;
    for (var step = 1u << firstLeadingBit(count | 1u); step > 0u; step /= 2u) {
        if found + step <= count && plan[params.spans + first + found + step - 1u].z < position {
            found += step;
        }
    }
    return found;
}

// Tile `index` of the queries [begin, end).
fn cut_tile(begin: u32, end: u32, index: u32, blank: u32) -> Tile {
    let first = index * params.tile_rows;
    let rows = min(max((end - begin) * params.group, first) - first, params.tile_rows);
    return Tile(begin + first / params.group, first % params.group, rows, 0u, blank, vec2u(), vec2u());
}

fn find_tile(index: u32) -> Tile {
    let row = row_of_tile(index);
    if row == params.batch.rows {
        return cut_tile(start_of(row), params.batch.tokens, index - first_tile_of(row), BLANK_ZEROS);
    }
    let summary = plan[params.summaries + row];
    var tile = cut_tile(start_of(row), start_of(row + 1u), index - first_tile_of(row), summary.z * BLANK_NAN);
    if tile.rows == 0u {
        return tile;
    }
    tile.position = new_tokens(row).x + tile.query - start_of(row);
    let begin = (max(tile.position + 1u, params.window) - params.window) / PAGE_TOKENS * PAGE_TOKENS;
    let end = tile.position + (tile.first_head + tile.rows - 1u) / params.group + 1u;
    let first = row * params.batch.row_pages + vec2(0u, summary.x);
    let skipped = vec2(spans_before(first.x, summary.x, begin), spans_before(first.y, summary.y, begin));
    tile.first_span = first + skipped;
    tile.spans = vec2(spans_before(first.x, summary.x, end), spans_before(first.y, summary.y, end)) - skipped;
    return tile;
}

// The last tiles see the most under a causal mask, so their items come first.
fn item_place(pool: u32, slot: u32) -> u32 {
    return params.pools[pool].x + 2u * (params.pools[pool].y - 1u - slot);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    copy_lists(thread);
    for (var head = 4u * thread; head < params.heads && params.sinks.x != NONE; head += 4u * THREADS) {
        plan[params.sinks.y + head / 4u] =
            vec4(sink_logit(head), sink_logit(head + 1u), sink_logit(head + 2u), sink_logit(head + 3u));
    }
    let is_sound = starts_are_sound(thread);
    var tile = Tile();
    if thread < params.tile_count && is_sound {
        tile = find_tile(params.first_tile + thread);
    } else if thread < params.tile_count {
        tile = cut_tile(0u, params.batch.tokens, params.first_tile + thread, BLANK_NAN);
    }

    let pages = vec2(params.pools[COLD].z, params.pools[EXACT].z);
    let steps = (tile.spans + pages - 1u) / pages;
    let all_steps = max(prefix_sums(thread, vec4(steps, 0u, 0u)).total.xy, vec2(1u));
    let splits = min(max(steps * vec2(params.pools[COLD].w, params.pools[EXACT].w) / all_steps, vec2(1u)), steps);
    let slots = prefix_sums(thread, vec4(splits, 0u, 0u));

    let source = params.queries.x + tile.query * params.queries.y;
    if thread < params.tile_count {
        plan[params.tiles + 2u * thread] = vec4(source, tile.first_head, tile.rows, splits.x | (splits.y << 16u));
        plan[params.tiles + 2u * thread + 1u] =
            vec4(params.output.x + tile.query * params.output.y, params.lse.x + tile.query * params.lse.y,
                 slots.before.x | (slots.before.y << 16u), tile.blank);
    }
    for (var pool = COLD; pool <= EXACT; pool++) {
        for (var split = 0u; split < splits[pool]; split++) {
            let ends = min(steps[pool] * (split + vec2(0u, 1u)) / splits[pool] * pages[pool], vec2(tile.spans[pool]));
            let slot = slots.before[pool] + split;
            plan[item_place(pool, slot)] = vec4(tile.first_span[pool] + ends.x, ends.y - ends.x, thread, slot);
            plan[item_place(pool, slot) + 1u] = vec4(tile.position, source, 0u, tile.first_head | (tile.rows << 16u));
        }
        for (var slot = slots.total[pool] + thread; slot < params.pools[pool].y; slot += THREADS) {
            plan[item_place(pool, slot)] = vec4u();
        }
    }
}
