// Finds each token's step and scale in one stage. A thread tries one step on one quad and a share of the dimensions.

const CANDIDATES = 8u;
const SHARES = QUAD_THREADS / CANDIDATES;
// A token below this is stored as zeros, since its step would have no inverse.
const SMALLEST_SIZE = 0x1p-118f;

// As `core::Fit`.
const KEEP_NORM = 0u;
const UNBIASED = 2u;

// For each token in `work`: what its candidates are multiples of, the inverse of the chosen step, and the scale.
var<workgroup> sizes: array<f32, TOKENS>;
var<workgroup> inverse_steps: array<f32, TOKENS>;
var<workgroup> scales: array<f32, TOKENS>;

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

fn inverse_steps_of(quad: u32) -> vec4f {
    let at = 4u * quad;
    return vec4(inverse_steps[at], inverse_steps[at + 1u], inverse_steps[at + 2u], inverse_steps[at + 3u]);
}

fn scales_of(quad: u32) -> vec4f {
    return vec4(scales[4u * quad], scales[4u * quad + 1u], scales[4u * quad + 2u], scales[4u * quad + 3u]);
}

fn divide_or_zero(a: f32, b: f32) -> f32 {
    return select(0.0, a / b, b > 0.0);
}

// The largest power of two within a magnitude, and its inverse.
fn power_within(x: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) & 0x7f800000u);
}

fn inverse_power(x: f32) -> f32 {
    return bitcast<f32>(0x7f000000u - (bitcast<u32>(x) & 0x7f800000u));
}

// Where the first thread of a token's quad has shared its first number for that token.
fn shared_for(token: u32) -> u32 {
    return token % 4u * SCRATCH_ROW + token / 4u * QUAD_THREADS;
}

// Takes off the mean and fills `sizes`. Thread t gets the root mean square of token t. In the wide range, squares are
// in units of the peak beside them, so that they neither overflow nor vanish.
fn measure(thread: u32, stage: u32) -> f32 {
    let start = thread / QUAD_THREADS * DIM;
    var energy = vec4f();
    var peak = vec4f();
    for (var j = thread % QUAD_THREADS; j < DIM; j += QUAD_THREADS) {
        var y = work(start + j);
        if CENTRED && stage == 0u {
            y -= HEADROOM * unpack_pair(BF16, channels[j]).y;
            set_work(start + j, y);
        }
        energy += select(y * y, vec4f(), IS_WIDE);
        peak = max(peak, abs(y));
    }
    let units = vec4(inverse_power(peak.x), inverse_power(peak.y), inverse_power(peak.z), inverse_power(peak.w));
    for (var j = thread % QUAD_THREADS; IS_WIDE && j < DIM; j += QUAD_THREADS) {
        let y = work(start + j) * units;
        energy += y * y;
    }
    share_four(thread, 0u, energy);
    if IS_WIDE || NEVER_CLIPS[stage] {
        share_four(thread, 4u, peak);
    }
    workgroupBarrier();

    var rms = 0.0;
    if thread < TOKENS {
        let at = shared_for(thread);
        var top = 0.0;
        for (var i = 0u; (IS_WIDE || NEVER_CLIPS[stage]) && i < QUAD_THREADS; i++) {
            top = max(top, scratch[at + 4u * SCRATCH_ROW + i]);
        }
        var total = 0.0;
        for (var i = 0u; i < QUAD_THREADS; i++) {
            let unit = select(1.0, power_within(scratch[at + 4u * SCRATCH_ROW + i]) * inverse_power(top), IS_WIDE);
            total += scratch[at + i] * unit * unit;
        }
        rms = sqrt(total / f32(DIM)) * select(1.0, power_within(top), IS_WIDE);
        rms = select(0.0, rms, rms >= SMALLEST_SIZE);
        sizes[thread] = select(rms, top, NEVER_CLIPS[stage] && rms > 0.0);
    }
    workgroupBarrier();
    return rms;
}

// Of the steps, the one whose grid point makes the smallest angle with the token.
fn choose_step(token: u32, stage: u32, rms: f32) {
    var steps = STEPS;
    var best = vec3f();
    var best_projection = 0.0;
    for (var k = 0u; k < STEP_COUNT[stage]; k++) {
        let at = shared_for(token) + k * SHARES;
        let candidate = vec3(steps[k], scratch[at], scratch[at + 4u * SCRATCH_ROW]);
        let projection = (candidate.x * candidate.y) * (candidate.x * candidate.y) / candidate.z;
        best = select(best, candidate, k == 0u || projection > best_projection);
        best_projection = max(best_projection, projection);
    }
    let step = sizes[token] * best.x;
    let inverse_step = divide_or_zero(1.0, step);
    var scale = step * (best.y / best.z);
    if FIT[stage] == KEEP_NORM {
        scale = rms * sqrt(f32(DIM) / best.z);
    } else if FIT[stage] == UNBIASED {
        scale = rms * divide_or_zero(rms * inverse_step * f32(DIM), best.y);
    }
    inverse_steps[token] = inverse_step;
    scales[token] = round_to(BF16, min(scale, HEADROOM * LARGEST_BF16));
}

// Fills `inverse_steps` and `scales`.
fn search(thread: u32, stage: u32) {
    let rms = measure(thread, stage);
    let quad = thread / QUAD_THREADS;
    let candidate = thread % QUAD_THREADS / SHARES;
    var steps = STEPS;
    let step = steps[candidate] * vec4(sizes[4u * quad], sizes[4u * quad + 1u], sizes[4u * quad + 2u], sizes[4u * quad + 3u]);
    let inverse_step = select(vec4f(), 1.0 / step, step > vec4f());
    // With y counted in steps, and c its grid point: y . c and c . c.
    var sums = mat2x4f();
    for (var i = 0u; i < (DIM + SHARES - 1u) / SHARES && candidate < STEP_COUNT[stage]; i++) {
        let j = i * SHARES + thread % SHARES;
        if DIM % SHARES != 0u && j >= DIM {
            break;
        }
        let y = abs(exchange[quad * DIM + j]) * inverse_step;  // In any order.
        let c = nearest(stage, y)[1];
        sums += mat2x4(y * c, c * c);
    }
    share_four(thread, 0u, sums[0]);
    share_four(thread, 4u, sums[1]);
    workgroupBarrier();

    // A thread adds up the shares of one token and candidate, in the place of the first.
    if thread < TOKENS * CANDIDATES {
        let at = shared_for(thread / CANDIDATES) + thread % CANDIDATES * SHARES;
        var total = vec2f();
        for (var i = at; i < at + SHARES; i++) {
            total += vec2(scratch[i], scratch[i + 4u * SCRATCH_ROW]);
        }
        scratch[at] = total.x;
        scratch[at + 4u * SCRATCH_ROW] = total.y;
    }
    workgroupBarrier();
    if thread < TOKENS {
        choose_step(thread, stage, rms);
    }
    workgroupBarrier();
}
