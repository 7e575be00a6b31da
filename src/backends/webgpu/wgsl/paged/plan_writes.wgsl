// Makes one round's jobs of lib/page_writing.wgsl, in a list for each pool and side. One workgroup does it, and a thread
// takes a row at a time. The number of a job needs no sum over the rows, so some jobs stay empty.

struct Params {
    batch: Batch,
    // For the keys and for the values: where their tensor begins and its stride between tokens, or if `encodes` the
    // elements in a vec4 of an exact page.
    starts: vec2u,
    strides: vec2u,
    encodes: u32,
    lists: u32,
    first_job: u32,
    job_count: u32,
}

fn job_place(pool: u32, side: u32, job: u32) -> u32 {
    return params.lists + 2u * ((2u * pool + side) * params.job_count + job);
}

// `counts` are the job's slot, tokens and slots.
fn add_job(number: u32, pool: u32, entry: Entry, sources: vec2u, counts: vec3u) {
    let job = number - params.first_job;
    let targets = 4u * places_in(pool, entry);
    for (var side = 0u; side < 2u && job < params.job_count; side++) {
        plan[job_place(pool, side, job)] = vec4(targets[side], sources[side], sources.y, 0u);
        plan[job_place(pool, side, job) + 1u] = vec4(counts, 0u);
    }
}

// `own` are the positions of the new tokens in one page.
fn plan_page(row: u32, fresh: vec2u, own: vec2u, entry: Entry) {
    if params.encodes != 0u {
        if entry.slot != NONE && own.y % PAGE_TOKENS == 0u {
            add_job(entry.slot, COLD, entry, places_in(EXACT, entry) * params.strides, vec3(0u, PAGE_TOKENS, PAGE_TOKENS));
        }
        return;
    }
    // A row's new tokens lie in at most two pages more than they fill.
    let number = start_of(row) / PAGE_TOKENS + 2u * row + own.x / PAGE_TOKENS - fresh.x / PAGE_TOKENS;
    let sources = params.starts + (start_of(row) + own.x - fresh.x) * params.strides;
    let slot = own.x % PAGE_TOKENS;
    let tokens = own.y - own.x;
    // Attention needs finite values in the unused slots of an exact page, so its first job fills them.
    var counts = vec3(slot, tokens, select(tokens, PAGE_TOKENS, slot == 0u));
    if entry.slot == NONE && tokens < PAGE_TOKENS {
        counts = vec3(0u, 0u, PAGE_TOKENS);
    }
    add_job(number, pool_of(entry), entry, sources, counts);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    copy_lists(thread);
    for (var job = thread; job < 4u * params.job_count; job += THREADS) {
        plan[params.lists + 2u * job + 1u] = vec4u();
    }
    storageBarrier();
    if !starts_are_sound(thread) {
        return;
    }
    for (var row = thread; row < params.batch.rows; row += THREADS) {
        let fresh = new_tokens(row);
        for (var column = fresh.x / PAGE_TOKENS; column < pages_of(fresh.y); column++) {
            let entry = entry_at(row, column);
            if entry.is_sound {
                plan_page(row, fresh, clamp((column + vec2(0u, 1u)) * PAGE_TOKENS, fresh.xx, fresh.yy), entry);
            }
        }
    }
}
