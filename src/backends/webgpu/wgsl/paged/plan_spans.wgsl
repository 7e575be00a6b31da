// Lists the spans of ops/attend.wgsl that a row's queries see: those in the quantized pool, and then those in the exact
// one, each in order. A workgroup takes one row, and a thread some consecutive columns of the block table.

struct Params {
    batch: Batch,
    // For each row: (cold spans, exact spans, whether it is bad, 0).
    summaries: u32,
    // `row_pages` places for each row.
    spans: u32,
    window: u32,
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup.y * THREADS + workgroup.x;
    if row >= params.batch.rows {
        return;
    }
    let fresh = new_tokens(row);
    let first_seen = (max(fresh.x + 1u, params.window) - params.window) / PAGE_TOKENS;
    let share = (pages_of(fresh.y) - first_seen + THREADS - 1u) / THREADS;
    let first = first_seen + thread * share;
    let end = min(first + share, pages_of(fresh.y));

    var counts = vec4(0u, 0u, u32(fresh.y == 0u), 0u);
    for (var column = first; column < end; column++) {
        let entry = entry_at(row, column);
        counts += vec4(u32(pool_of(entry) == COLD), u32(pool_of(entry) == EXACT), u32(!entry.is_sound), 0u);
    }
    let sums = prefix_sums(thread, counts);
    let is_bad = sums.total.z != 0u;
    if thread == 0u {
        plan[params.summaries + row] = select(sums.total, vec4(0u, 0u, 1u, 0u), is_bad);
    }

    var next = params.spans + row * params.batch.row_pages + sums.before.xy + vec2(0u, sums.total.x);
    for (var column = first; column < end && !is_bad; column++) {
        let entry = entry_at(row, column);
        let pool = pool_of(entry);
        let position = column * PAGE_TOKENS;
        plan[next[pool]] = vec4(places_in(pool, entry), position, min(fresh.y - position, PAGE_TOKENS));
        next += vec2(1u - pool, pool);
    }
}
