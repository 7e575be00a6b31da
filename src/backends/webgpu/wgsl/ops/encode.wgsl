// Quantizes one head of one side of a page into `core::QuadLayout`. A workgroup takes QUADS quads of four tokens at a
// time, with a quad in each vec4. A bad token is encoded like any other, which spoils only its own lane, and its scale
// is replaced at the end.

const THREADS = 128u;
const PAGE_QUADS = PAGE_TOKENS / 4u;
const TOKENS = 4u * QUADS;
const QUAD_THREADS = THREADS / QUADS;

// Elements other than f16 may be as large as f32's. They are multiplied by HEADROOM, so that no rotation overflows.
const IS_WIDE = DTYPE != F16;
const HEADROOM = select(1.0f, 0x1p-12f, IS_WIDE);
const LARGEST_BF16 = 0x1.fep127f;

alias WorkItem = vec4f;
alias WorkBits = vec4f;
var<workgroup> exchange: array<WorkBits, QUADS * DIM>;
// For keys. The low half of word j is the exponent field of channel j's inverse gain, and the high half element j of
// the rotated mean.
var<workgroup> channels: array<u32, DIM>;
// Eight rows of a number for each thread. One more keeps a column in different memory banks.
const SCRATCH_ROW = THREADS + 1u;
var<workgroup> scratch: array<f32, 8u * SCRATCH_ROW>;

fn share_four(thread: u32, first_row: u32, numbers: vec4f) {
    let at = first_row * SCRATCH_ROW + thread;
    scratch[at] = numbers.x;
    scratch[at + SCRATCH_ROW] = numbers.y;
    scratch[at + 2u * SCRATCH_ROW] = numbers.z;
    scratch[at + 3u * SCRATCH_ROW] = numbers.w;
}

fn inverse_gain(j: u32) -> f32 {
    return bitcast<f32>(channels[j] << 23u);
}

fn rounded(pair: vec2u) -> vec2f {
    let x = unpack_source(pair);
    if SOURCE_DTYPE == DTYPE {
        return x;
    }
    return vec2(round_to(DTYPE, x.x), round_to(DTYPE, x.y));
}

// Two dimensions of four tokens.
struct SourceQuad {
    elements: mat2x4f,
    magnitudes: vec4u,
}

fn source_quad(job: Job, quad: u32, pair: u32) -> SourceQuad {
    let a = source_pair(job, 4u * quad, pair);
    let b = source_pair(job, 4u * quad + 1u, pair);
    let c = source_pair(job, 4u * quad + 2u, pair);
    let d = source_pair(job, 4u * quad + 3u, pair);
    return SourceQuad(transpose(mat4x2(rounded(a), rounded(b), rounded(c), rounded(d))),
                      vec4(larger_magnitude(a), larger_magnitude(b), larger_magnitude(c), larger_magnitude(d)));
}

// A job has all 64 tokens or none.
fn missing_tokens(job: Job) -> vec2u {
    return vec2(select(0u, NONE, job.tokens == 0u));
}

// Keys have been checked by now, and an exact page has no bad values.
const CHECKS_AS_IT_LOADS = !IS_KEYS && !SOURCE_IS_PAGES;

fn load_tokens(thread: u32, job: Job, first_quad: u32) {
    // With a constant count, the loop unrolls and its loads are in flight together.
    for (var n = 0u; n < (QUADS * PAIRS + THREADS - 1u) / THREADS; n++) {
        let i = n * THREADS + thread;
        if QUADS * PAIRS % THREADS != 0u && i >= QUADS * PAIRS {
            break;
        }
        let pair = i % PAIRS;
        let loaded = source_quad(job, first_quad + i / PAIRS, pair);
        if CHECKS_AS_IT_LOADS {
            mark_quad(first_quad + i / PAIRS, loaded.magnitudes > vec4(params.range));
        }
        var factors = vec2(HEADROOM);
        if IS_KEYS {
            factors *= vec2(inverse_gain(2u * pair), inverse_gain(2u * pair + 1u));
        }
        set_work(2u * i, loaded.elements[0] * factors.x);
        set_work(2u * i + 1u, loaded.elements[1] * factors.y);
    }
}

struct Plane {
    slab: u32,
    at: u32,
    width: u32,
    first_bit: u32,
}

fn codes_of(stage: u32, y: vec4f, inverse_step: vec4f) -> vec4u {
    let half = vec4(1u << (BITS[stage] - 1u));
    let index = vec4u(nearest(stage, abs(y) * inverse_step)[0]);
    return select(half + index, half - 1u - index, y < vec4f());
}

fn field_of(plane: Plane, codes: vec4u) -> vec4u {
    return (codes >> vec4(plane.first_bit)) & vec4((1u << plane.width) - 1u);
}

// A thread makes one row's words of four tokens.
fn write_key_plane(thread: u32, stage: u32, plane: Plane, first_quad: u32) {
    for (var i = thread; i < QUADS * ((DIM * plane.width + 31u) / 32u); i += THREADS) {
        let quad = i % QUADS;
        let row = i / QUADS;
        let first = row * 32u / plane.width;
        let inverse_step = inverse_steps_of(quad);
        var words = vec4u();
        for (var k = 0u; k < 32u / plane.width && first + k < DIM; k++) {
            let codes = codes_of(stage, work(quad * DIM + first + k), inverse_step);
            words |= field_of(plane, codes) << vec4(k % 4u * 8u + k / 4u * plane.width);
        }
        for (var token = 0u; token < 4u; token++) {
            set_page_word(plane.slab, plane.at + row * PAGE_TOKENS + 4u * (first_quad + quad) + token, pick(words, token));
        }
    }
}

// A thread has its dimensions throughout, and builds each word here until it is full. Reading a word back from the
// page is not safe: through a binding array, NVIDIA's driver gave wrong results for that.
const DIMS_PER_THREAD = (DIM + THREADS - 1u) / THREADS;
var<private> unfinished_words: array<array<u32, DIMS_PER_THREAD>, 3>;

fn write_value_plane(thread: u32, stage: u32, plane: Plane, first_quad: u32) {
    let list = select(stage, 2u, plane.first_bit != 0u);
    for (var i = 0u; i < DIMS_PER_THREAD && thread + i * THREADS < DIM; i++) {
        let j = thread + i * THREADS;
        var word = unfinished_words[list][i];
        for (var quad = 0u; quad < QUADS; quad++) {
            let bit = (first_quad + quad) * plane.width;
            let codes = codes_of(stage, work(quad * DIM + j), inverse_steps_of(quad));
            let fields = field_of(plane, codes) << (vec4(0u, 8u, 16u, 24u) + bit % 8u);
            word = select(word, 0u, bit % 8u == 0u) | fields.x | fields.y | fields.z | fields.w;
            if (bit + plane.width) % 8u == 0u {
                set_page_word(plane.slab, plane.at + bit / 8u * DIM + j, word);
            }
        }
        unfinished_words[list][i] = word;
    }
}

fn write_plane(thread: u32, stage: u32, plane: Plane, first_quad: u32) {
    if IS_KEYS {
        write_key_plane(thread, stage, plane, first_quad);
    } else {
        write_value_plane(thread, stage, plane, first_quad);
    }
}

// A thread writes the word of two tokens. The scale of a bad key is NaN, and that of a bad value zero.
fn write_scales(thread: u32, stage: u32, job: Job, first_quad: u32) {
    if thread < TOKENS / 2u {
        let bits = bits_from(reported_bad_tokens() | missing_tokens(job), 4u * first_quad + 2u * thread);
        let bad = select(0u, 0xffffu, (bits & 1u) != 0u) | select(0u, 0xffff0000u, (bits & 2u) != 0u);
        let word = pack_pair(BF16, vec2(scales[2u * thread], scales[2u * thread + 1u]) / HEADROOM);
        set_page_word(job.page_slab, job.page + SCALES[stage] + 2u * first_quad + thread,
                      (word & ~bad) | select(0u, NAN_WORD & bad, IS_KEYS));
    }
}

// Leaves the residual in `work` if a stage follows.
fn encode_stage(thread: u32, stage: u32, job: Job, first_quad: u32) {
    let slab = job.page_slab;
    let page = job.page;
    rotate(thread, QUADS, stage);
    if CHECKS_AS_IT_LOADS && stage == 0u {
        report_bad_tokens();
    }
    search(thread, stage);
    let bits = BITS[stage];
    write_plane(thread, stage, Plane(slab, page + LOW[stage], select(bits, 2u, bits == 3u), 0u), first_quad);
    if bits == 3u {
        write_plane(thread, stage, Plane(slab, page + HIGH[stage], 1u, 2u), first_quad);
    }
    write_scales(thread, stage, job, first_quad);
    workgroupBarrier();
    for (var i = thread; i < QUADS * DIM && stage + 1u < STAGES; i += THREADS) {
        let decoded = scales_of(i / DIM) * nearest(stage, abs(work(i)) * inverse_steps_of(i / DIM))[1];
        set_work(i, work(i) - select(decoded, -decoded, work(i) < vec4f()));
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = read_job(workgroup.y, workgroup.x);
    if job.slots == 0u {
        return;
    }
    load_flips(thread);
    if IS_KEYS {
        survey_keys(thread, job);
    } else {
        clear_reports(thread);
    }
    for (var first_quad = 0u; first_quad < PAGE_QUADS; first_quad += QUADS) {
        load_tokens(thread, job, first_quad);
        encode_stage(thread, 0u, job, first_quad);
        if STAGES == 2u {
            encode_stage(thread, 1u, job, first_quad);
        }
    }
}
