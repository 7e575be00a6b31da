// Copies tokens into an exact page. A workgroup takes one head of one job, and a thread two dimensions at a time.

const THREADS = 128u;

// Neighbouring threads take 2^`tile_bits` tokens, since an exact page keeps those together.
fn token_and_pair(i: u32, tile_bits: u32) -> vec2u {
    let rest = i >> tile_bits;
    return vec2(((rest / PAIRS) << tile_bits) + i - (rest << tile_bits), rest % PAIRS);
}

// Only f32 takes both words.
fn set_pair(job: Job, place: vec2u, words: vec2u) {
    for (var i = 0u; i < 2u / elements_per_word(DTYPE); i++) {
        let at = exact_place(job.slot + place.x, 2u * place.y + i) / elements_per_word(DTYPE);
        set_page_word(job.page_slab, job.page + at, select(words.x, words.y, i == 1u));
    }
}

fn converted(bits: vec2u) -> vec2u {
    if DTYPE == F32 {
        return bitcast<vec2u>(unpack_source(bits));
    }
    if DTYPE == SOURCE_DTYPE {
        return vec2(bits.x | (bits.y << 16u));
    }
    return vec2(pack_pair(DTYPE, unpack_source(bits)));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {
    let job = read_job(workgroup.y, workgroup.x);
    if job.slots == 0u {
        return;
    }
    let tile_bits = min(firstLeadingBit(max(job.tokens, 1u)), select(1u, 3u, IS_KEYS));
    let rest_of_tile = (1u << tile_bits) - 1u;
    for (var i = thread; i < (((job.tokens + rest_of_tile) & ~rest_of_tile) * PAIRS); i += THREADS) {
        let place = token_and_pair(i, tile_bits);
        if place.x < job.tokens {
            let bits = source_pair(job, place.x, place.y);
            own_bad_tokens |= token_set(place.x, u32(larger_magnitude(bits) > params.range));
            set_pair(job, place, converted(bits));
        }
    }
    let bad_tokens = share_bad_tokens(thread, job);
    if all(bad_tokens == vec2u()) && job.slots == job.tokens {
        return;
    }
    // A thread has the same words as above, so its second write is the one that stays.
    for (var i = thread; i < (((job.slots + rest_of_tile) & ~rest_of_tile) * PAIRS); i += THREADS) {
        let place = token_and_pair(i, tile_bits);
        if place.x < job.slots && (place.x >= job.tokens || (bits_from(bad_tokens, place.x) & 1u) != 0u) {
            set_pair(job, place, vec2(select(0u, NAN_WORD, IS_KEYS)));
        }
    }
}
