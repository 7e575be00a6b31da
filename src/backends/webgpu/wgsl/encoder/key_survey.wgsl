// What the encoder learns from a whole page of keys first: its bad tokens, its gains and its mean. Meanwhile `work(j)`
// holds channel j's mean and variance over the near keys, and its variance over all. These are of keys times `unit`, a
// power of two that keeps their squares within f32.

// In a pass over tokens, LANES threads share each quad. In one over channels, TEAMS threads share each pair.
const LANES = THREADS / PAGE_QUADS;
const TEAM_THREADS = min(PAIRS, THREADS);
const TEAMS = min(THREADS / TEAM_THREADS, PAGE_QUADS);

struct Tallies {
    // As bits of the source's type.
    largest_element: atomic<u32>,
    outliers: array<atomic<u32>, 2>,
}

var<workgroup> tallies: Tallies;

fn members_of(tokens: vec2u, quad: u32) -> vec4<bool> {
    return (vec4(bits_from(tokens, 4u * quad)) & vec4(1u, 2u, 4u, 8u)) != vec4u();
}

fn count_others(tokens: vec2u) -> u32 {
    return PAGE_TOKENS - countOneBits(tokens.x) - countOneBits(tokens.y);
}

// Takes the largest element of the good tokens to about 2^52. `largest` is over this thread's part of its quad.
fn find_unit(thread: u32, largest: vec4u, bad_tokens: vec2u) -> f32 {
    if !IS_WIDE {
        return 1.0;
    }
    let good = select(largest, vec4u(), members_of(bad_tokens, thread / LANES));
    atomicMax(&tallies.largest_element, max(max(good.x, good.y), max(good.z, good.w)));
    workgroupBarrier();
    let top = unpack_element(SOURCE_DTYPE, atomicLoad(&tallies.largest_element), 0u);
    return bitcast<f32>(((254u + 52u) - max(bitcast<u32>(top) >> 23u, 127u - 60u)) << 23u);
}

// Fills `work` from the tokens that are not `left_out`, if that `is_needed`. The first are all the good ones.
// Sums are of differences from the first token, so that a large mean takes no digits from the variance.
fn find_moments(thread: u32, job: Job, unit: f32, left_out: vec2u, is_first: bool, is_needed: bool) {
    let count = count_others(left_out);
    let team = thread / TEAM_THREADS;
    for (var first = 0u; first < PAIRS; first += THREADS) {
        let pair = first + thread % TEAM_THREADS;
        let takes_part = is_needed && pair < PAIRS && team < TEAMS;
        var origin = vec2f();
        if CENTRED && takes_part && count > 0u {
            let token = select(firstTrailingBit(~left_out.x), 32u + firstTrailingBit(~left_out.y), left_out.x == NONE);
            origin = unit * rounded(source_pair(job, token, pair));
        }
        // Of both channels, and then of their squares.
        var sums = vec4f();
        for (var quad = team; takes_part && quad < PAGE_QUADS; quad += TEAMS) {
            let x = source_quad(job, quad, pair).elements;
            let a = select(unit * x[0] - origin.x, vec4f(), members_of(left_out, quad));
            let b = select(unit * x[1] - origin.y, vec4f(), members_of(left_out, quad));
            sums += vec4(dot(a, vec4(1.0)), dot(b, vec4(1.0)), dot(a, a), dot(b, b));
        }
        if TEAMS > 1u {
            share_four(thread, 0u, sums);
            workgroupBarrier();
        }
        if takes_part && team == 0u {
            for (var other = 1u; other < TEAMS; other++) {
                let at = thread + other * TEAM_THREADS;
                sums += vec4(scratch[at], scratch[at + SCRATCH_ROW], scratch[at + 2u * SCRATCH_ROW],
                             scratch[at + 3u * SCRATCH_ROW]);
            }
            sums /= f32(max(count, 1u));
            let shift = select(vec2f(), sums.xy, CENTRED);
            let mean = origin + shift;
            let variance = max(sums.zw - shift * shift, vec2f()) + MEAN_ROUNDING * mean * mean;
            let of_all = select(vec2(work(2u * pair).z, work(2u * pair + 1u).z), variance, is_first);
            set_work(2u * pair, vec4(mean.x, variance.x, of_all.x, 0.0));
            set_work(2u * pair + 1u, vec4(mean.y, variance.y, of_all.y, 0.0));
        }
    }
    workgroupBarrier();
}

// By their distances from the mean.
fn find_outliers(thread: u32, job: Job, unit: f32, bad_tokens: vec2u) -> vec2u {
    var squares = vec4f();
    for (var pair = thread % LANES; pair < PAIRS; pair += LANES) {
        let x = source_quad(job, thread / LANES, pair).elements;
        let a = unit * x[0] - work(2u * pair).x;
        let b = unit * x[1] - work(2u * pair + 1u).x;
        squares += a * a + b * b;
    }
    share_four(thread, 0u, select(squares, vec4f(), members_of(bad_tokens, thread / LANES)));
    workgroupBarrier();
    var distance = 0.0;
    if thread < PAGE_TOKENS {
        for (var lane = 0u; lane < LANES; lane++) {
            distance += scratch[thread % 4u * SCRATCH_ROW + thread / 4u * LANES + lane];
        }
        scratch[4u * SCRATCH_ROW + thread] = distance;
    }
    workgroupBarrier();
    if thread < PAGE_TOKENS {
        var total = 0.0;
        for (var token = 0u; token < PAGE_TOKENS; token++) {
            total += scratch[4u * SCRATCH_ROW + token];
        }
        if distance > OUTLIER_DISTANCE * total / f32(max(count_others(bad_tokens), 1u)) {
            atomicOr(&tallies.outliers[thread / 32u], 1u << (thread % 32u));
        }
    }
    workgroupBarrier();
    return vec2(atomicLoad(&tallies.outliers[0]), atomicLoad(&tallies.outliers[1]));
}

// Rotates the mean, and leaves it in `channels` and in the page.
fn write_mean(thread: u32, job: Job, unit: f32) {
    for (var j = thread; j < DIM; j += THREADS) {
        set_work(j, vec4(work(j).x * inverse_gain(j) * (HEADROOM / unit)));
    }
    rotate(thread, 1u, 0u);
    for (var pair = thread; pair < PAIRS; pair += THREADS) {
        let limit = vec2(HEADROOM * LARGEST_BF16);
        let word = pack_pair(BF16, clamp(vec2(work(2u * pair).x, work(2u * pair + 1u).x), -limit, limit) / HEADROOM);
        set_page_word(job.page_slab, job.page + TAIL + pair, word);
        channels[2u * pair] |= word << 16u;
        channels[2u * pair + 1u] |= word & 0xffff0000u;
    }
    workgroupBarrier();
}

// Fills `channels` and the page's tail, and reports the bad tokens.
fn survey_keys(thread: u32, job: Job) {
    if thread == 0u {
        atomicStore(&tallies.largest_element, 0u);
        clear_gain_tallies();
        atomicStore(&tallies.outliers[0], 0u);
        atomicStore(&tallies.outliers[1], 0u);
    }
    var largest = vec4u();
    for (var pair = thread % LANES; pair < PAIRS; pair += LANES) {
        largest = max(largest, source_quad(job, thread / LANES, pair).magnitudes);
    }
    mark_quad(thread / LANES, largest > vec4(params.range));
    let bad_tokens = share_bad_tokens(thread, job) | missing_tokens(job);
    let unit = find_unit(thread, largest, bad_tokens);

    var outliers = vec2u();
    for (var time = 0u; time < 2u; time++) {
        find_moments(thread, job, unit, bad_tokens | outliers, time == 0u, time == 0u || any(outliers != vec2u()));
        if time == 0u {
            outliers = find_outliers(thread, job, unit, bad_tokens);
        }
    }
    choose_gains(thread, job, unit <= 0x1p52f / HUGE_ELEMENT);
    if CENTRED {
        write_mean(thread, job, unit);
    }
}
