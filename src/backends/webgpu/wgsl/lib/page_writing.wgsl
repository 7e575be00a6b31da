// What `store` and `encode` share: their jobs, their source, and which of its tokens cannot be stored.

// How to check the values that belong to a source of keys, a piece at a time. A piece is an element, or a word of two.
struct ValueCheck {
    // In elements: between tokens, heads and pieces.
    strides: vec3u,
    // Of a token. Zero if there is nothing to check.
    pieces: u32,
    // One for 16-bit elements, and zero for f32.
    word_shift: u32,
    // The bits of a piece's magnitudes, and what carries into the sign if it is added to one that is out of range.
    mask: u32,
    margin: u32,
}

struct Params {
    // In elements: between tokens, heads and dimensions. Exact pages have only the second.
    strides: vec3u,
    // The largest magnitude that the format takes, as bits of the source's type.
    range: u32,
    values: ValueCheck,
    // Between the heads of a target.
    head_words: u32,
    jobs: u32,
    flips: u32,
    hartley: u32,
}

@group(0) @binding(2) var<storage, read> checked_values: array<u32>;
@group(0) @binding(3) var<storage, read_write> fault_flag: atomic<u32>;

// Dimensions are read two at a time.
const PAIRS = DIM / 2u;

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
               places.z + head * params.values.strides.y, places.w & 0xffu, places.w >> 8u, counts.x, counts.y, counts.z);
}

fn exact_place(token: u32, j: u32) -> u32 {
    return exact_index(ExactPage(DTYPE, IS_KEYS, DIM), token, j);
}

// The bits of two elements. The source is exact pages, or a tensor. A job without tokens reads the first one's.
fn source_pair(job: Job, token: u32, pair: u32) -> vec2u {
    var gap = select(params.strides.z, 1u, SOURCE_IS_PAIRED);
    var index = job.source + token * select(params.strides.x, 0u, job.tokens == 0u) + 2u * pair * gap;
    if SOURCE_IS_PAGES {
        index = job.source + exact_place(token, 2u * pair);
        gap = exact_place(0u, 1u);
    }
    if SOURCE_IS_PAIRED {
        let word = source_word(job.source_slab, index / 2u);
        return vec2(word & 0xffffu, word >> 16u);
    }
    let indices = vec2(index, index + gap);
    let at = indices / elements_per_word(SOURCE_DTYPE);
    let words = vec2(source_word(job.source_slab, at.x), source_word(job.source_slab, at.y));
    return select((words >> (16u * (indices % 2u))) & vec2(0xffffu), words, SOURCE_DTYPE == F32);
}

// Magnitudes order as their bits do, with inf and NaN last. So no float is compared that a compiler may assume away.
fn larger_magnitude(pair: vec2u) -> u32 {
    let mask = select(0x7fffu, 0x7fffffffu, SOURCE_DTYPE == F32);
    return max(pair.x & mask, pair.y & mask);
}

fn unpack_source(pair: vec2u) -> vec2f {
    return vec2(unpack_element(SOURCE_DTYPE, pair.x, 0u), unpack_element(SOURCE_DTYPE, pair.y, 0u));
}

// Sets of a page's tokens have a bit for each. These are the bad ones that this thread has found, and that any has.
var<private> own_bad_tokens = vec2u();
var<workgroup> reported_tokens: array<atomic<u32>, 2>;

// `bits` are those of the tokens from `first` on. Without a branch, which would keep the loads apart.
fn token_set(first: u32, bits: u32) -> vec2u {
    return select(vec2u(), vec2(bits << (first % 32u)), vec2(first / 32u) == vec2(0u, 1u));
}

fn bits_from(tokens: vec2u, first: u32) -> u32 {
    return select(tokens.x, tokens.y, first >= 32u) >> (first % 32u);
}

fn mark_quad(quad: u32, is_bad: vec4<bool>) {
    let bits = select(vec4u(), vec4(1u, 2u, 4u, 8u), is_bad);
    own_bad_tokens |= token_set(4u * quad, bits.x | bits.y | bits.z | bits.w);
}

// A barrier must lie between each of these three and the next.
fn clear_reports(thread: u32) {
    if thread < 2u {
        atomicStore(&reported_tokens[thread], 0u);
    }
}

fn report_bad_tokens() {
    if any(own_bad_tokens != vec2u()) {
        atomicOr(&reported_tokens[0], own_bad_tokens.x);
        atomicOr(&reported_tokens[1], own_bad_tokens.y);
        atomicStore(&fault_flag, 1u);
    }
}

fn reported_bad_tokens() -> vec2u {
    return vec2(atomicLoad(&reported_tokens[0]), atomicLoad(&reported_tokens[1]));
}

// A thread takes four tokens, whose loads are in flight together. The fewer tokens, the more threads share them.
fn check_values(thread: u32, job: Job) {
    let check = params.values;
    let lane_bits = 7u - firstLeadingBit((max(job.tokens, 1u) + 3u) / 4u * 2u - 1u);
    const_assert THREADS == 1u << 7u;
    let quad = thread >> lane_bits;
    let starts = job.values + min(4u * quad + vec4(0u, 1u, 2u, 3u), vec4(job.tokens - 1u)) * check.strides.x;
    let end = select(0u, check.pieces, 4u * quad < job.tokens);
    var carries = vec4u();
    for (var piece = thread - (quad << lane_bits); piece < end; piece += 1u << lane_bits) {
        let indices = starts + piece * check.strides.z;
        let at = indices >> vec4(check.word_shift);
        let words = vec4(checked_values[at.x], checked_values[at.y], checked_values[at.z], checked_values[at.w]);
        carries |= ((words >> (16u * (indices & vec4(check.word_shift)))) & vec4(check.mask)) + check.margin;
    }
    mark_quad(quad, (carries & vec4(~check.mask)) != vec4u());
}

// Returns the tokens that any thread has found bad, and those whose values are.
fn share_bad_tokens(thread: u32, job: Job) -> vec2u {
    if IS_KEYS && !SOURCE_IS_PAGES {
        check_values(thread, job);
    }
    clear_reports(thread);
    workgroupBarrier();
    report_bad_tokens();
    workgroupBarrier();
    return reported_bad_tokens();
}
