// `core::choose_gains`, from the variances that key_survey.wgsl leaves in `work`.

// Sums over channels count in this unit, so that they can be atomic.
const SUM_UNIT = 0x1p-12f;
// Makes every index of a gain positive.
const INDEX_BIAS = 60u;

struct GainTallies {
    // As bits. Each least is held as the largest of the complements, so that all tallies start from zero.
    largest_variance: atomic<u32>,
    least_variance: atomic<u32>,
    largest_index: atomic<u32>,
    least_index: atomic<u32>,
    // Of the ratios, as the spread counts them.
    ratios: atomic<u32>,
    inverses: atomic<u32>,
}

var<workgroup> gain_tallies: GainTallies;
// Of the near keys' variances, and of those of all keys.
var<workgroup> medians: array<f32, 2>;
var<workgroup> upper_quartiles: array<f32, 2>;

fn clear_gain_tallies() {
    atomicStore(&gain_tallies.largest_variance, 0u);
    atomicStore(&gain_tallies.least_variance, 0u);
    atomicStore(&gain_tallies.largest_index, 0u);
    atomicStore(&gain_tallies.least_index, 0u);
    atomicStore(&gain_tallies.ratios, 0u);
    atomicStore(&gain_tallies.inverses, 0u);
}

fn in_units(term: f32) -> u32 {
    return u32(term / SUM_UNIT + 0.5);
}

fn mean_of(sum: u32) -> f32 {
    return f32(sum) * (SUM_UNIT / f32(DIM));
}

// Returns false, and finds none, if the variances are so even that no channel can have a gain.
fn find_medians(thread: u32) -> bool {
    for (var j = thread; j < DIM; j += THREADS) {
        let own = bitcast<vec2u>(work(j).yz);
        atomicMax(&gain_tallies.largest_variance, max(own.x, own.y));
        atomicMax(&gain_tallies.least_variance, ~min(own.x, own.y));
    }
    workgroupBarrier();
    let is_uneven = bitcast<f32>(atomicLoad(&gain_tallies.largest_variance))
        > LARGE_RATIO * bitcast<f32>(~atomicLoad(&gain_tallies.least_variance));
    for (var j = thread; is_uneven && j < DIM; j += THREADS) {
        // As bits, they have an order whatever they are.
        let own = bitcast<vec2u>(work(j).yz);
        var ranks = vec2u();
        for (var other = 0u; other < DIM; other++) {
            ranks += vec2u(bitcast<vec2u>(work(other).yz) < own + u32(other < j));
        }
        if ranks.x == DIM / 2u - 1u {
            medians[0] = bitcast<f32>(own.x);
        }
        if ranks.y == DIM / 2u - 1u {
            medians[1] = bitcast<f32>(own.y);
        }
        if ranks.x == RANK_OF_LEVEL {
            upper_quartiles[0] = bitcast<f32>(own.x);
        }
        if ranks.y == RANK_OF_LEVEL {
            upper_quartiles[1] = bitcast<f32>(own.y);
        }
    }
    workgroupBarrier();
    return is_uneven;
}

fn ratio_to(median: f32, variance: f32) -> f32 {
    if median < 0x1p-126f || variance < 0x1p-126f {
        return 1.0;
    }
    return max(variance / max(median, variance * 0x1p-60f), 0x1p-60f);
}

// The one that counts, and that over all keys.
fn ratios_of(j: u32) -> vec2f {
    let near = ratio_to(medians[0], work(j).y);
    let of_all = ratio_to(medians[1], work(j).z);
    return vec2(clamp(1.0, min(near, of_all), max(near, of_all)), of_all);
}

// Leaves each channel's index plus INDEX_BIAS in `channels`, before they move into the table.
fn find_indices(thread: u32, is_uneven: bool) {
    let end = select(0u, DIM, is_uneven);
    let level = min(ratio_to(medians[0], upper_quartiles[0]), ratio_to(medians[1], upper_quartiles[1]));
    for (var j = thread; j < end; j += THREADS) {
        let ratio = ratios_of(j).x;
        let counted = select(clamp(ratio, SMALL_RATIO, MOST_COUNTED_RATIO), 1.0, ratio > LARGE_RATIO * level);
        atomicAdd(&gain_tallies.ratios, in_units(counted));
        atomicAdd(&gain_tallies.inverses, in_units(1.0 / counted));
    }
    workgroupBarrier();
    let inverse = max(mean_of(atomicLoad(&gain_tallies.inverses)), 1.0);
    let serves_all = mean_of(atomicLoad(&gain_tallies.ratios)) * inverse * inverse * inverse > WIDEST_SPREAD;
    for (var j = thread; j < end; j += THREADS) {
        let ratios = ratios_of(j);
        var excess = ratios.x;
        if !serves_all && excess >= SMALL_RATIO {
            excess = select(1.0, excess / level, excess > LEAST_EXCESS * level);
        }
        let wanted = vec2(excess, ratios.y / (OUTLIER_RATIO * level));
        let octaves = (bitcast<vec2u>(wanted) >> vec2(23u)) + vec2(1u, 2u) * GAIN_STEP;
        let index = (max(octaves.x, octaves.y) + 2u * GAIN_STEP * INDEX_BIAS - 127u) / (2u * GAIN_STEP);
        channels[j] = index;
        atomicMax(&gain_tallies.largest_index, index);
        atomicMax(&gain_tallies.least_index, ~index);
    }
    workgroupBarrier();
}

// Writes the codes to the page, and the exponent fields of the inverse gains to `channels`.
fn choose_gains(thread: u32, job: Job, is_huge: bool) {
    let is_uneven = find_medians(thread);
    find_indices(thread, is_uneven);
    let mask = (1u << GAIN_BITS) - 1u;
    let lowest = select(-i32(GAINS_BELOW_ONE), 0i, is_huge);
    let shift = max(i32(atomicLoad(&gain_tallies.largest_index)) - i32(mask - GAINS_BELOW_ONE),
                    min(i32(~atomicLoad(&gain_tallies.least_index)) - lowest, i32(INDEX_BIAS)));
    for (var word = thread; word < (DIM * GAIN_BITS + 127u) / 128u * 4u; word += THREADS) {
        var codes = 0u;
        for (var bit = 0u; bit < 32u && 32u * word + bit < DIM * GAIN_BITS; bit += GAIN_BITS) {
            let j = (32u * word + bit) / GAIN_BITS;
            var index = 0i;
            if is_uneven {
                index = max(i32(channels[j]) - shift, lowest);
            }
            codes |= (bitcast<u32>(index) & mask) << bit;
            channels[j] = u32(127i - i32(GAIN_STEP) * index);
        }
        set_page_word(job.page_slab, job.page + GAINS + word, codes);
    }
    workgroupBarrier();
}
