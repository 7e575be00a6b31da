// The caller's `longfold::PagedBatch`, from which the shaders of this folder make the lists that the host makes for a
// cache. Only they read its tables, and only entries that they have found in range reach those lists.

struct Batch {
    // For the quantized pool and the exact one, in vec4: where it begins, the stride of its pages, and from a head's
    // keys to its values.
    pools: array<vec4u, 2>,
    // Where each table begins. `exact_slots` may be NONE.
    block_table: u32,
    lengths: u32,
    query_starts: u32,
    exact_slots: u32,
    table_stride: u32,
    rows: u32,
    row_pages: u32,
    pages: u32,
    slots: u32,
    // If not, there is only the exact pool, and a page is its own slot.
    is_quantized: u32,
    // Of the call's tensors.
    tokens: u32,
    // The plan begins with a copy of `count` entries of `tables`, from `first` on.
    plan_start: u32,
    first_copied: u32,
    copied_count: u32,
    unused: vec2u,
}

const THREADS = 256u;
const COLD = 0u;
const EXACT = 1u;

@group(0) @binding(2) var<storage, read> block_table: array<i32>;
@group(0) @binding(3) var<storage, read> lengths: array<i32>;
@group(0) @binding(4) var<storage, read> query_starts: array<i32>;
@group(0) @binding(5) var<storage, read> exact_slots: array<i32>;
// Later dispatches bind it as their `tables`.
@group(0) @binding(7) var<storage, read_write> plan: array<vec4u>;

var<workgroup> running_sums: array<vec4u, THREADS>;

struct Sums {
    before: vec4u,
    total: vec4u,
}

// Over the threads before this one, and over all. The whole workgroup must call it.
fn prefix_sums(thread: u32, own: vec4u) -> Sums {
    var sum = own;
    for (var reach = 1u; reach <= THREADS; reach *= 2u) {
        workgroupBarrier();
        running_sums[thread] = sum;
        workgroupBarrier();
        if thread >= reach {
            sum += running_sums[thread - reach];
        }
    }
    return Sums(sum - own, running_sums[THREADS - 1u]);
}

fn copy_lists(thread: u32) {
    for (var i = thread; i < params.batch.copied_count; i += THREADS) {
        plan[params.batch.plan_start + i] = tables[params.batch.first_copied + i];
    }
}

// As an unsigned number, a negative one is beyond every limit.
fn start_of(row: u32) -> u32 {
    return bitcast<u32>(query_starts[params.batch.query_starts + row]);
}

// The whole workgroup must call it.
fn starts_are_sound(thread: u32) -> bool {
    var faults = u32(start_of(0u) != 0u);
    for (var row = thread; row < params.batch.rows; row += THREADS) {
        faults |= u32(start_of(row + 1u) < start_of(row) || start_of(row + 1u) > params.batch.tokens);
    }
    return prefix_sums(thread, vec4(faults)).total.x == 0u;
}

// The positions of a row's new tokens. There are none if its length is out of range.
fn new_tokens(row: u32) -> vec2u {
    let count = start_of(row + 1u) - start_of(row);
    let length = bitcast<u32>(lengths[params.batch.lengths + row]);
    let fits = count > 0u && count <= length && length <= params.batch.row_pages * PAGE_TOKENS;
    return select(vec2u(), vec2(length - count, length), fits);
}

fn pages_of(tokens: u32) -> u32 {
    return (tokens + PAGE_TOKENS - 1u) / PAGE_TOKENS;
}

struct Entry {
    is_sound: bool,
    page: u32,
    // NONE if the page has no exact copy.
    slot: u32,
}

fn entry_at(row: u32, column: u32) -> Entry {
    let page = bitcast<u32>(block_table[params.batch.block_table + row * params.batch.table_stride + column]);
    if page >= params.batch.pages || params.batch.is_quantized == 0u {
        return Entry(page < params.batch.pages, page, page);
    }
    var slot = NONE;
    if params.batch.exact_slots != NONE {
        slot = bitcast<u32>(exact_slots[params.batch.exact_slots + page]);
    }
    return Entry(slot == NONE || slot < params.batch.slots, page, slot);
}

// The one that attention reads.
fn pool_of(entry: Entry) -> u32 {
    return select(EXACT, COLD, entry.slot == NONE);
}

// Of the first head's keys and values, in vec4.
fn places_in(pool: u32, entry: Entry) -> vec2u {
    let own = params.batch.pools[pool];
    return own.x + select(entry.slot, entry.page, pool == COLD) * own.y + vec2(0u, own.z);
}
