// What `store` and `encode` share: their jobs, their source, and which of its tokens cannot be stored.

struct Params {
    // In elements: between tokens, heads and dimensions. Exact pages have only the second.
    strides: vec3u,
    // The largest magnitude that the format takes, as bits of the source's type.
    range: u32,
    // The same for the values that belong to a source of keys. Their size is zero if they need no check.
    value_strides: vec3u,
    value_range: u32,
    value_dtype: u32,
    value_dim: u32,
    // Between the heads of a target.
    head_words: u32,
    jobs: u32,
    flips: u32,
    hartley: u32,
}

@group(0) @binding(2) var<storage, read> checked_values: array<u32>;
@group(0) @binding(3) var<storage, read_write> fault_flag: atomic<u32>;

struct Job {
    // The head's place in words, and those of the first token in elements.
    page: u32,
    source: u32,
    values: u32,
    page_slab: u32,
    source_slab: u32,
    // The job fills `slots` slots from `slot` on: `tokens` from the source, and the rest as bad tokens.
    slot: u32,
    tokens: u32,
    slots: u32,
}

// A job is (page, source, values, page's slab + 2^8 * source's slab), (slot, tokens, slots, 0).
fn read_job(index: u32, head: u32) -> Job {
    let places = tables[params.jobs + 2u * index];
    let counts = tables[params.jobs + 2u * index + 1u];
    return Job(places.x + head * params.head_words, places.y + head * params.strides.y,
               places.z + head * params.value_strides.y, places.w & 0xffu, places.w >> 8u, counts.x, counts.y, counts.z);
}

fn exact_place(token: u32, j: u32) -> u32 {
    return exact_index(ExactPage(DTYPE, IS_KEYS, DIM), token, j);
}

// An element of an array, in the low bits.
fn element_bits(dtype: u32, word: u32, index: u32) -> u32 {
    return word >> (16u * (index % elements_per_word(dtype)));
}

// Magnitudes order as their bits do, with inf and NaN last. So no float is compared that a compiler may assume away.
fn magnitude_of(dtype: u32, bits: u32) -> u32 {
    return bits & select(0x7fffu, 0x7fffffffu, dtype == F32);
}

// The source is exact pages, or a tensor.
fn source_bits(job: Job, token: u32, j: u32) -> u32 {
    var index = job.source + token * params.strides.x + j * params.strides.z;
    if SOURCE_IS_PAGES {
        index = job.source + exact_place(token, j);
    }
    return element_bits(SOURCE_DTYPE, source_word(job.source_slab, index / elements_per_word(SOURCE_DTYPE)), index);
}

fn source_magnitude(job: Job, token: u32, j: u32) -> u32 {
    return magnitude_of(SOURCE_DTYPE, source_bits(job, token, j));
}

fn value_magnitude(job: Job, token: u32, j: u32) -> u32 {
    let index = job.values + token * params.value_strides.x + j * params.value_strides.z;
    let word = checked_values[index / elements_per_word(params.value_dtype)];
    return magnitude_of(params.value_dtype, element_bits(params.value_dtype, word, index));
}

// A bit for each token: those that this thread has found bad, and after `share_bad_tokens` those that any has.
var<private> bad_tokens = vec2u();
var<workgroup> shared_bad_tokens: array<atomic<u32>, 2>;

// Without a branch, which would keep the loads apart.
fn mark(token: u32, is_bad: bool) {
    bad_tokens |= select(vec2u(), vec2(u32(is_bad) << (token % 32u)), vec2(token / 32u) == vec2(0u, 1u));
}

// Also looks at the values, and reports a fault.
fn share_bad_tokens(thread: u32, job: Job) {
    for (var i = 4u * thread; IS_KEYS && !SOURCE_IS_PAGES && i < job.tokens * params.value_dim; i += 4u * THREADS) {
        let token = i / params.value_dim;
        let j = i % params.value_dim;
        let first = max(value_magnitude(job, token, j), value_magnitude(job, token, j + 1u));
        let second = max(value_magnitude(job, token, j + 2u), value_magnitude(job, token, j + 3u));
        mark(token, max(first, second) > params.value_range);
    }
    if thread < 2u {
        atomicStore(&shared_bad_tokens[thread], 0u);
    }
    workgroupBarrier();
    if any(bad_tokens != vec2u()) {
        atomicOr(&shared_bad_tokens[0], bad_tokens.x);
        atomicOr(&shared_bad_tokens[1], bad_tokens.y);
        atomicStore(&fault_flag, 1u);
    }
    workgroupBarrier();
    bad_tokens = vec2(atomicLoad(&shared_bad_tokens[0]), atomicLoad(&shared_bad_tokens[1]));
}

fn is_bad_token(job: Job, token: u32) -> bool {
    return (((select(bad_tokens.x, bad_tokens.y, token >= 32u) >> (token % 32u)) & 1u) | u32(token >= job.tokens)) != 0u;
}
