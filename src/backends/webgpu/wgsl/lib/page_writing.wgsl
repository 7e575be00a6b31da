// What `store` and `encode` share: their jobs and their source.

struct Params {
    // Of a source tensor, in elements: between tokens, heads and dimensions.
    strides: vec3u,
    // The bits of the largest magnitude that the format takes.
    range: u32,
    jobs: u32,
    flips: u32,
    hartley: u32,
}

@group(0) @binding(2) var<storage, read_write> fault_flag: atomic<u32>;

struct Job {
    // The first head's place in words, and the source's in elements.
    page: u32,
    source: u32,
    page_slab: u32,
    source_slab: u32,
    slot: u32,
    tokens: u32,
}

fn read_job(index: u32) -> Job {
    let entry = tables[params.jobs + index];
    return Job(entry.x, entry.y, entry.z & 0xffu, entry.z >> 8u, entry.w & 0xffu, entry.w >> 8u);
}

fn exact_place(head: u32, token: u32, j: u32) -> u32 {
    return head * PAGE_TOKENS * DIM + exact_index(ExactPage(DTYPE, IS_KEYS, DIM), token, j);
}

// The bits of a magnitude. It is checked once, at the end: a branch after each load would keep the loads apart.
var<private> largest_read = 0u;

fn report_fault() {
    if largest_read > params.range {
        atomicStore(&fault_flag, 1u);
    }
}

// The source is exact pages, or a tensor.
fn source_element(job: Job, head: u32, token: u32, j: u32) -> f32 {
    var index = job.source + dot(vec3(token, head, j), params.strides);
    if SOURCE_IS_PAGES {
        index = job.source + exact_place(head, token, j);
    }
    let given = unpack_element(SOURCE_DTYPE, source_word(job.source_slab, index / elements_per_word(SOURCE_DTYPE)), index);
    let magnitude = bitcast<u32>(given) & 0x7fffffffu;
    largest_read = max(largest_read, magnitude);
    let x = select(given, 0.0, magnitude > params.range);
    if SOURCE_DTYPE == DTYPE {
        return x;
    }
    return round_to(DTYPE, x);
}
