// Quantizes one head of one side of a page into `core::QuadLayout`. A workgroup takes QUADS * 4 tokens at a time, with
// four tokens in each vec4. In the search, a thread tries one step size on one quad and a share of the dimensions.

const THREADS = 128u;
const QUAD_THREADS = THREADS / QUADS;
const CANDIDATES = 8u;
const SHARES = QUAD_THREADS / CANDIDATES;

// As `core::Fit`.
const KEEP_NORM = 0u;
const UNBIASED = 2u;

alias WorkItem = vec4f;
alias WorkBits = vec4f;
var<workgroup> exchange: array<WorkBits, QUADS * DIM>;
var<workgroup> mean: array<f32, DIM>;
var<workgroup> pairs: array<mat2x4f, THREADS>;
// For each quad: the inverse of the chosen step, and the scale.
var<workgroup> choices: array<mat2x4f, QUADS>;

// The k of the nearest `Grid::magnitude(k)`, and that magnitude. Only a first stage can have a Lloyd-Max grid.
fn nearest(stage: u32, steps: vec4f) -> mat2x4f {
    let half = 1u << (BITS[stage] - 1u);
    if UNIFORM[stage] {
        // From 256 up, the last 15 bits are the fraction. Setting it to a half takes less time than `floor`.
        let shifted = bitcast<vec4u>(min(steps, vec4(f32(half) - 0.5)) + 256.0);
        let magnitude = bitcast<vec4f>((shifted & vec4(0xffff8000u)) | vec4(0x4000u)) - 256.0;
        return mat2x4(magnitude - 0.5, magnitude);
    }
    var index = vec4f();
    var magnitude = vec4(f32(LEVELS[half]) - 127.5);
    for (var k = 1u; k < half; k++) {
        // Zero or one. A saturating multiply-add runs at twice the rate of a comparison.
        let border = f32(LEVELS[half + k - 1u] + LEVELS[half + k]) / 2.0 - 127.5;
        let above = saturate(fma(steps, vec4(0x1p24f), vec4(-0x1p24f * border)));
        index += above;
        magnitude += above * f32(LEVELS[half + k] - LEVELS[half + k - 1u]);
    }
    return mat2x4(index, magnitude);
}

fn codes_of(stage: u32, quad: u32, j: u32) -> vec4u {
    let y = work(quad * DIM + j);
    let half = vec4(1u << (BITS[stage] - 1u));
    let index = vec4u(nearest(stage, abs(y) * choices[quad][0])[0]);
    return select(half + index, half - 1u - index, y < vec4f());
}

fn divide_or_zero(a: vec4f, b: vec4f) -> vec4f {
    return select(vec4f(), a / b, b > vec4f());
}

// The only bad number in an exact page is a key that is all NaN.
fn find_bad_tokens(thread: u32, job: Job) {
    if SOURCE_IS_PAGES && IS_KEYS && thread < PAGE_TOKENS {
        mark(thread, source_magnitude(job, thread, 0u) > params.range);
    }
    for (var i = 8u * thread; !SOURCE_IS_PAGES && i < job.tokens * DIM; i += 8u * THREADS) {
        var largest = 0u;
        for (var k = 0u; k < 8u; k++) {
            largest = max(largest, source_magnitude(job, i / DIM, i % DIM + k));
        }
        mark(i / DIM, largest > params.range);
    }
    if IS_KEYS || !SOURCE_IS_PAGES {
        share_bad_tokens(thread, job);
    }
}

// A bad token reads as zeros. A job has all 64 tokens or none, and then its source has at least one.
fn source_element(job: Job, token: u32, j: u32) -> f32 {
    let bits = source_bits(job, select(token, 0u, !SOURCE_IS_PAGES && job.tokens == 0u), j);
    let x = unpack_element(SOURCE_DTYPE, select(bits, 0u, is_bad_token(job, token)), 0u);
    if SOURCE_DTYPE == DTYPE {
        return x;
    }
    return round_to(DTYPE, x);
}

// The word of two tokens' scales. That of a bad key is NaN.
fn scale_word(job: Job, token: u32, scales: vec2f) -> u32 {
    let bad = select(0u, 0xffffu, is_bad_token(job, token)) | select(0u, 0xffff0000u, is_bad_token(job, token + 1u));
    return (pack_pair(BF16, scales) & ~bad) | select(0u, NAN_WORD & bad, IS_KEYS);
}

// `pairs[token][1].x` is the token's weight.
fn average_tokens(thread: u32, job: Job) {
    workgroupBarrier();
    for (var j = thread; j < DIM; j += THREADS) {
        var sum = 0.0;
        var count = 0.0;
        // A job is always a whole page; unrolled that far, this loop would take half of the registers.
        for (var token = 0u; token < job.slots; token++) {
            sum += pairs[token][1].x * source_element(job, token, j);
            count += pairs[token][1].x;
        }
        set_work(j, vec4(sum / max(count, 1.0)));
    }
    workgroupBarrier();
}

// Leaves the rotated mean of the keys that are neither bad nor outliers in `mean` and in the page.
fn find_mean(thread: u32, job: Job) {
    let is_good = !is_bad_token(job, thread % PAGE_TOKENS);
    pairs[thread][1] = vec4(f32(is_good));
    average_tokens(thread, job);
    var distance = 0.0;
    for (var j = thread % 2u; j < DIM; j += 2u) {
        let difference = source_element(job, thread / 2u, j) - work(j).x;
        distance += difference * difference;
    }
    pairs[thread][0] = vec4(select(distance, 0.0, is_bad_token(job, thread / 2u)));
    workgroupBarrier();
    if thread < PAGE_TOKENS {
        let good_keys = max(PAGE_TOKENS - countOneBits(bad_tokens.x) - countOneBits(bad_tokens.y), 1u);
        var limit = 0.0;
        for (var i = 0u; i < THREADS; i++) {
            limit += pairs[i][0].x * (OUTLIER_DISTANCE / f32(good_keys));
        }
        pairs[thread][1] = vec4(f32(is_good && pairs[2u * thread][0].x + pairs[2u * thread + 1u][0].x <= limit));
    }
    average_tokens(thread, job);
    rotate(thread, 1u, 0u);
    for (var i = thread; i < DIM / 2u; i += THREADS) {
        let word = pack_pair(BF16, vec2(work(2u * i).x, work(2u * i + 1u).x));
        set_page_word(job.page_slab, job.page + TAIL + i, word);
        mean[2u * i] = unpack_pair(BF16, word).x;
        mean[2u * i + 1u] = unpack_pair(BF16, word).y;
    }
    workgroupBarrier();
}

// Fills `choices` with the step whose grid point makes the smallest angle with each token.
fn search(thread: u32, stage: u32) {
    let quad = thread / QUAD_THREADS;
    let first = quad * QUAD_THREADS;
    var energy = vec4f();
    var peak = vec4f();
    for (var j = thread % QUAD_THREADS; j < DIM; j += QUAD_THREADS) {
        if CENTRED && stage == 0u {
            set_work(quad * DIM + j, work(quad * DIM + j) - mean[j]);
        }
        let y = work(quad * DIM + j);
        energy += y * y;
        peak = max(peak, abs(y));
    }
    pairs[thread] = mat2x4(energy, peak);
    workgroupBarrier();
    energy = vec4f();
    for (var i = first; i < first + QUAD_THREADS; i++) {
        energy += pairs[i][0];
        peak = max(peak, pairs[i][1]);
    }
    workgroupBarrier();

    let size = select(vec4f(), select(sqrt(energy / f32(DIM)), peak, NEVER_CLIPS[stage]), energy > vec4f());
    var steps = STEPS;
    let candidate = thread % QUAD_THREADS / SHARES;
    let inverse_step = divide_or_zero(vec4(1.0), size * steps[candidate]);
    var sums = mat2x4f();
    for (var i = 0u; i < (DIM + SHARES - 1u) / SHARES && candidate < STEP_COUNT[stage]; i++) {
        let j = i * SHARES + thread % SHARES;
        if DIM % SHARES != 0u && j >= DIM {
            break;
        }
        let y = abs(exchange[quad * DIM + j]);  // In any order.
        let c = nearest(stage, y * inverse_step)[1];
        sums += mat2x4(y * c, c * c);
    }
    pairs[thread] = sums;
    workgroupBarrier();

    // The first thread of each candidate now holds its sums, and that of the quad then compares them.
    for (var i = 1u; i < SHARES && thread % SHARES == 0u; i++) {
        sums += pairs[thread + i];
    }
    if thread % SHARES == 0u {
        var scale = sums[0] / sums[1];
        let projection = sums[0] * scale;
        if FIT[stage] == KEEP_NORM {
            scale = sqrt(energy / sums[1]);
        } else if FIT[stage] == UNBIASED {
            scale = divide_or_zero(energy, sums[0]);
        }
        pairs[thread] = mat2x4(inverse_step, scale);
        pairs[thread + 1u][0] = projection;
    }
    workgroupBarrier();
    if thread == first {
        var best = pairs[first];
        var best_projection = pairs[first + 1u][0];
        for (var k = 1u; k < STEP_COUNT[stage]; k++) {
            let choice = pairs[first + k * SHARES];
            let projection = pairs[first + k * SHARES + 1u][0];
            let better = projection > best_projection;
            best = mat2x4(select(best[0], choice[0], better), select(best[1], choice[1], better));
            best_projection = max(best_projection, projection);
        }
        let scales = vec4(round_to(BF16, best[1].x), round_to(BF16, best[1].y), round_to(BF16, best[1].z),
                          round_to(BF16, best[1].w));
        choices[quad] = mat2x4(best[0], scales);
    }
    workgroupBarrier();
}

struct Plane {
    slab: u32,
    at: u32,
    width: u32,
    first_bit: u32,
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
        var words = vec4u();
        for (var k = 0u; k < 32u / plane.width && first + k < DIM; k++) {
            words |= field_of(plane, codes_of(stage, quad, first + k)) << vec4(k % 4u * 8u + k / 4u * plane.width);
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
            let fields = field_of(plane, codes_of(stage, quad, j)) << (vec4(0u, 8u, 16u, 24u) + bit % 8u);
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

// Leaves the residual in `work` if a stage follows.
fn encode_stage(thread: u32, stage: u32, job: Job, first_quad: u32) {
    let slab = job.page_slab;
    let page = job.page;
    rotate(thread, QUADS, stage);
    search(thread, stage);
    let bits = BITS[stage];
    write_plane(thread, stage, Plane(slab, page + LOW[stage], select(bits, 2u, bits == 3u), 0u), first_quad);
    if bits == 3u {
        write_plane(thread, stage, Plane(slab, page + HIGH[stage], 1u, 2u), first_quad);
    }
    if thread < QUADS {
        let at = page + SCALES[stage] + 2u * (first_quad + thread);
        set_page_word(slab, at, scale_word(job, 4u * (first_quad + thread), choices[thread][1].xy));
        set_page_word(slab, at + 1u, scale_word(job, 4u * (first_quad + thread) + 2u, choices[thread][1].zw));
    }
    workgroupBarrier();
    for (var i = thread; i < QUADS * DIM && stage + 1u < STAGES; i += THREADS) {
        let decoded = choices[i / DIM][1] * nearest(stage, abs(work(i)) * choices[i / DIM][0])[1];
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
    find_bad_tokens(thread, job);
    if CENTRED {
        find_mean(thread, job);
    }
    for (var first_quad = 0u; first_quad < PAGE_TOKENS / 4u; first_quad += QUADS) {
        // With a constant count, the loop unrolls and its loads are in flight together.
        for (var n = 0u; n < (QUADS * DIM + THREADS - 1u) / THREADS; n++) {
            let i = n * THREADS + thread;
            if QUADS * DIM % THREADS != 0u && i >= QUADS * DIM {
                break;
            }
            let token = 4u * (first_quad + i / DIM);
            let j = i % DIM;
            set_work(i, vec4(source_element(job, token, j), source_element(job, token + 1u, j),
                           source_element(job, token + 2u, j), source_element(job, token + 3u, j)));
        }
        encode_stage(thread, 0u, job, first_quad);
        if STAGES == 2u {
            encode_stage(thread, 1u, job, first_quad);
        }
    }
}
